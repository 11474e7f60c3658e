"""How much the mixture, ridge regression and the zero-shot classifier count, before any label is held out."""

import torch
from torch import Tensor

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
