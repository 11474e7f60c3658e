"""A frozen linear map: it passes gradients to its input and takes none itself."""

from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear

from apl_gym.backbones.weights import Affine
from apl_gym.hardware import ONEDNN, onednn_linear

_TYPICAL_ROWS = 512  # oneDNN lays a weight out for about this many rows; any number works


class FrozenLinear:
    def __init__(self, affine: Affine, dtype: torch.dtype) -> None:
        self.dtype = dtype
        self.bias = affine.bias.to(dtype).contiguous()
        self.weight = affine.weight.to(dtype).contiguous()
        self.is_packed = (
            ONEDNN and self.weight.is_cpu and (dtype == torch.float32 or torch.ops.mkldnn._is_mkldnn_bf16_supported())
        )
        if self.is_packed:
            self.weight = _pack(self.weight)

    @cached_property
    def transposed(self) -> Tensor:
        return _pack(self.weight.to_dense().T.contiguous())

    def __call__(self, rows: Tensor) -> Tensor:
        rows = rows.to(self.dtype)
        return _PackedProduct.apply(rows, self) if self.is_packed else linear(rows, self.weight, self.bias)


def _pack(weight: Tensor) -> Tensor:
    return torch.ops.mkldnn._reorder_linear_weight(weight, _TYPICAL_ROWS)


class _PackedProduct(torch.autograd.Function):
    """oneDNN's product with a weight laid out once. Torch has no gradient for it."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, layer: FrozenLinear) -> Tensor:
        ctx.layer = layer
        return onednn_linear(rows, layer.weight, layer.bias)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return onednn_linear(gradient, ctx.layer.transposed), None
