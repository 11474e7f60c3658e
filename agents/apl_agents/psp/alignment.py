"""Eq. 8's W, which pairs the n Q-values with the fewer targets of the next state."""

import torch
from torch import Tensor

from apl_agents.psp.settings import PSPSettings
from apl_agents.psp.soft_dtw import soft_dtw_path


def align(values: Tensor, targets: Tensor, settings: PSPSettings) -> tuple[Tensor, Tensor]:
    """Both vectors, gathered along Soft-DTW's path. The path itself has no gradient."""
    banded = settings.full_table_rows is not None and len(values) > settings.full_table_rows
    first, second = (vector.detach().cpu().numpy() for vector in (values, targets))
    path = torch.from_numpy(soft_dtw_path(first, second, settings.dtw_smoothing, banded)).to(values.device)
    return values.index_select(0, path[:, 0]), targets.index_select(0, path[:, 1])
