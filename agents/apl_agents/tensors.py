"""The state's arrays on the task's device, and two products that torch's own kernels are slow at."""

import numpy as np
import torch
from torch import Tensor

from apl_gym.hardware import ONEDNN


def as_tensor(array: np.ndarray, device: str) -> Tensor:
    """A float32 tensor that shares the array's memory where it can: treat it as read-only."""
    return torch.from_numpy(np.require(array, requirements="CW")).to(device, torch.float32)


def dot_with_row(matrix: Tensor, row: int) -> Tensor:
    """Every row's product with one of them. On AMD processors torch's `mv` takes twenty times as long as NumPy."""
    if matrix.is_cpu:
        array = matrix.numpy()
        return torch.from_numpy(np.vecdot(array, array[row]))
    return matrix @ matrix[row]


def dot_columns(left: Tensor, right: Tensor) -> Tensor:
    """`left.T @ right`, without a gradient. `dot_rows` would spend longer transposing `right` than multiplying."""
    if ONEDNN and left.is_cpu and left.dtype == torch.float32 and left.numel() * right.shape[1] >= 1 << 22:
        return torch.ops.mkldnn._linear_pointwise(left.T.contiguous(), right.contiguous().T, None, "none", [], "")
    return left.T @ right
