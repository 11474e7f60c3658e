"""Eq. 8's W, which pairs the n Q-values with the fewer targets of the next state."""

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from apl_agents.psp.settings import PSPSettings
from apl_agents.psp.soft_dtw import soft_dtw_path


def align(values: Tensor, targets: Tensor, settings: PSPSettings) -> tuple[Tensor, Tensor]:
    """Both vectors, gathered along Soft-DTW's path. The path itself has no gradient."""
    banded = settings.full_table_rows is not None and len(values) > settings.full_table_rows
    first, second = (vector.detach().cpu().numpy() for vector in (values, targets))
    path = torch.from_numpy(soft_dtw_path(first, second, settings.dtw_smoothing, banded)).to(values.device)
    return values.index_select(0, path[:, 0]), targets.index_select(0, path[:, 1])


def padded(values: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """Both vectors, with zeros after the shorter."""
    length = max(len(values), len(targets))
    return pad(values, (0, length - len(values))), pad(targets, (0, length - len(targets)))


def targets_by_id(ids: np.ndarray, next_ids: np.ndarray, targets: Tensor) -> Tensor:
    """For each of `ids`, the same sample's target. One that the next state does not show gets the mean target."""
    places = np.where(np.isin(ids, next_ids), np.searchsorted(next_ids, ids), len(next_ids))
    return torch.cat([targets, targets.mean()[None]]).index_select(0, torch.from_numpy(places).to(targets.device))
