"""The state's arrays on the task's device, and two products that torch's own kernels are slow at."""

import numpy as np
import torch
from torch import Tensor

from apl_gym.hardware import ONEDNN, dot_rows, onednn_linear


def as_tensor(array: np.ndarray, device: str) -> Tensor:
    """A float32 tensor that shares the array's memory where it can: treat it as read-only."""
    return torch.from_numpy(np.require(array, requirements=["C", "W"])).to(device, torch.float32)


def dot_few_rows(left: Tensor, right: Tensor) -> Tensor:
    """`dot_rows`, where `right` may be one row. On AMD processors torch then takes twenty times as long as NumPy."""
    if left.is_cpu and len(right) == 1:
        return torch.from_numpy(np.vecdot(left.numpy(), right.numpy()))[:, None]
    return dot_rows(left, right)


def dot_columns(left: Tensor, right: Tensor) -> Tensor:
    """`left.T @ right`, without a gradient. `dot_rows` would spend longer transposing `right` than multiplying."""
    if ONEDNN and left.is_cpu and left.dtype == torch.float32 and left.numel() * right.shape[1] >= 1 << 22:
        return onednn_linear(left.T, right.contiguous().T)
    return left.T @ right
