"""How large the classes are, which neither the paid labels nor the mixture can tell alone."""

import torch
from torch import Tensor
from torch.nn.functional import normalize

from apl_gym.hardware import dot_rows
from apl_gym.mixture.space import Space

_DISPERSION, _ABSENT_LABELS = 1.5, 0.1
_BLOCK_ROWS = 512


def reach(space: Space, labelled: Tensor) -> Tensor:
    """(m,): how many rows of the pool lie nearest to each labelled one."""
    anchors = normalize(labelled * space.spread, dim=1) * space.spread  # undoes the whitening, on both sides
    blocks = space.sample.whitened.split(_BLOCK_ROWS)
    return torch.bincount(torch.cat([dot_rows(rows, anchors).argmax(1) for rows in blocks]), minlength=len(labelled))


def expected_shares(counts: Tensor, reached: Tensor) -> Tensor:
    """Equal sizes, moved toward what each class's labels reach, as far as that is beyond chance (James–Stein).

    Agents ask most about the hard classes, so uneven `counts` are evidence only where `reached` agrees.
    """
    even = counts.mean().clamp(min=1e-6)
    reached = reached * counts.sum() / reached.sum().clamp(min=1e-6)
    chi_square = ((counts - even) @ (reached - even) / even).clamp(min=1e-6)
    evidence = (1 - _DISPERSION * (len(counts) - 1) / chi_square).clamp(min=0)
    sizes = even.lerp(reached, evidence) + _ABSENT_LABELS
    return sizes / sizes.sum()


def balanced(scores: Tensor, bias: Tensor, unseen_variance: float) -> tuple[Tensor, Tensor]:
    """Each row's share in each class, and the class bias to go on from.

    Two damped Sinkhorn steps even out the class sizes, but only as far as their spread could be error of estimation.
    """
    free = scores.softmax(dim=1)
    variance = (free.sum(dim=0) + 1).log().var(correction=0)
    strength = unseen_variance**2 / (unseen_variance**2 + variance**2 + 1e-12)
    even = len(scores) / scores.shape[1] + 1
    for _ in range(2):
        odds = bias.exp()
        sizes = odds * ((free @ odds).reciprocal() @ free)
        bias = strength * (bias - ((sizes + 1) / even).log())
    shares = free.mul_(bias.exp())
    return shares.div_(shares.sum(dim=1, keepdim=True)), bias
