"""How much the mixture, ridge regression and the zero-shot classifier count, before any label is held out.

A small change to a linear classifier that makes it agree with the labels that it was given.
"""

import torch
from torch import Tensor
from torch.nn.functional import one_hot

# Chosen on validation data: see docs/transductive.md.
_MIXTURE, _RIDGE, _ZERO_SHOT, _GUESS = 0.175, 2.5, 0.25, 0.5
_LONE_RIDGE, _LONE_GUESS = 15.0, 0.3
_ENOUGH_ROWS = 9  # a class, for the mixture to count in full


def usual_blend(rows: int, targets: Tensor, trust: float) -> tuple[Tensor, float]:
    """The scales (3,) of the three classifiers' scores, and the share of the zero-shot probabilities in the ridge's.

    A pool of one image a class has no clusters to find. Ridge regression then takes over, as classes get labels.

    Args:
        rows: the size of the pool.
        targets: (m, K), the paid labels.
        trust: in the class names, from 0 to 1.
    """
    clustered = min(1.0, max(0.0, (rows / targets.shape[1] - 1) / (_ENOUGH_ROWS - 1)))
    lone = (1 - clustered) * float(targets.sum(dim=0).clamp(max=1).mean())
    scales = [clustered * _MIXTURE, _RIDGE + lone * (_LONE_RIDGE - _RIDGE), trust * (1 - lone) * _ZERO_SHOT]
    return torch.tensor(scales, device=targets.device), trust * (_GUESS + lone * (_LONE_GUESS - _GUESS))


_MARGIN = 0.2  # in logits; a wider one moves unlabelled images too, and costs accuracy
_MOST_PASSES = 50
_DAMPING = 0.05  # keeps the step finite where two rows are copies


def correction(rows: Tensor, logits: Tensor, labels: Tensor) -> Tensor:
    """(K, d) weights to add, so that each of `rows` (m, d), now scored `logits` (m, K), gets its label.

    Each pass takes the shortest step that lifts the contradicted labels over their strongest rivals, as a
    passive-aggressive classifier does. Where no linear classifier fits all the labels, the best pass is kept.
    """
    n_classes = logits.shape[1]
    own = one_hot(labels, n_classes).to(logits.dtype)
    change = best = rows.new_zeros(n_classes, rows.shape[1])
    fewest = len(rows) + 1
    for _ in range(_MOST_PASSES):
        scores = logits + rows @ change.T
        rival_scores, rivals = scores.masked_fill(own > 0, -torch.inf).max(dim=1)
        leads = (scores * own).sum(dim=1) - rival_scores
        short = leads < _MARGIN / 2
        if (count := int(short.sum())) < fewest:
            best, fewest = change, count
        if not count:
            break
        wanted = (_MARGIN - leads[short, None]) / 2 * (own[short] - one_hot(rivals[short], n_classes))
        gram = rows[short] @ rows[short].T
        gram.diagonal().add_(_DAMPING * gram.diagonal().mean() + 1e-6)
        change = change + torch.cholesky_solve(wanted, torch.linalg.cholesky(gram)).T @ rows[short]
    return best
