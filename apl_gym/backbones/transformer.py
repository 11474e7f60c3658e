"""A frozen transformer that passes gradients to its input, as the text and the image encoder share it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.functional import linear

from apl_gym.utils.devices import ONEDNN, onednn_linear

_TYPICAL_ROWS = 512  # oneDNN lays a weight out for about this many rows; any number works

# QuickGELU is silu(1.702 x) / 1.702. With the factor folded into the weights it is one fused kernel.
_ACTIVATIONS: dict[str, tuple[Callable[[Tensor], Tensor], float]] = {
    "quick_gelu": (functional.silu, 1.702),
    "gelu": (functional.gelu, 1.0),
    "gelu_tanh": (partial(functional.gelu, approximate="tanh"), 1.0),
}


@dataclass(frozen=True)
class Affine:
    """The weight and bias of a linear layer."""

    weight: Tensor  # (out, in)
    bias: Tensor

    @classmethod
    def of(cls, weight: Tensor, bias: Tensor | None = None) -> Self:
        """Make one, with a bias of zeros if the layer has none."""
        return cls(weight, weight.new_zeros(len(weight)) if bias is None else bias)

    def after(self, norm: nn.LayerNorm) -> "Affine":
        """Fold a preceding norm's gain and shift into this map, so that the norm can run without them."""
        return Affine(self.weight * norm.weight, self.bias + self.weight @ norm.bias)

    def scaled(self, factor: Tensor | float) -> "Affine":
        """Multiply the outputs by a number, or by one for each output."""
        return Affine((self.weight.T * factor).T, self.bias * factor)


@dataclass(frozen=True, kw_only=True)
class BlockWeights:
    """The layers of one pre-norm transformer block."""

    attention_norm: nn.LayerNorm
    qkv: Affine
    attention_out: Affine
    mlp_norm: nn.LayerNorm
    mlp_in: Affine
    mlp_out: Affine


@dataclass(frozen=True)
class AttentionGroups:
    """The rows of a chunk, gathered for attention into G groups of S places. A group holds whole prompts."""

    rows: Tensor  # (G·S,) the row at each place
    visible: Tensor  # (G, 1, S, S) whether a place may attend to another
    places: Tensor  # (rows,) a place where each row is


class Transformer:
    """Frozen blocks. Matrix products run in `dtype`; the residual stream and the norms stay in fp32.

    Attributes:
        row_bytes: About the memory that a row's activations take until the backward pass.
    """

    def __init__(self, blocks: Sequence[BlockWeights], heads: int, activation: str, dtype: torch.dtype) -> None:
        self.blocks = [_Block(block, heads, activation, dtype) for block in blocks]
        self.row_bytes = len(blocks) * blocks[0].qkv.weight.shape[1] * (2 * 4 + 8 * dtype.itemsize)

    def __call__(self, rows: Tensor, pooled: Tensor, groups: AttentionGroups | None = None) -> Tensor:
        """Transform the `rows` of some sequences, and return the one of each that `pooled` names.

        Without `groups`, the sequences are of one length, one after another, and unmasked.
        """
        for block in self.blocks:
            rows = block(rows, pooled, groups, pooled_only=block is self.blocks[-1])
        return rows


class _Block:
    def __init__(self, block: BlockWeights, heads: int, activation: str, dtype: torch.dtype) -> None:
        self.activation, factor = _ACTIVATIONS[activation]
        self.heads = heads
        self.eps = block.attention_norm.eps
        self.qkv = _FrozenLinear(block.qkv.after(block.attention_norm), dtype)
        self.attention_out = _FrozenLinear(block.attention_out, dtype)
        self.mlp_in = _FrozenLinear(block.mlp_in.after(block.mlp_norm).scaled(factor), dtype)
        self.mlp_out = _FrozenLinear(Affine(block.mlp_out.weight / factor, block.mlp_out.bias), dtype)

    def __call__(self, rows: Tensor, pooled: Tensor, groups: AttentionGroups | None, *, pooled_only: bool) -> Tensor:
        mixed = self._attend(self.qkv(self._normalise(rows)), len(pooled), groups)
        if pooled_only:
            rows, mixed = take(rows, pooled), take(mixed, pooled)
        rows = rows + self.attention_out(mixed)
        return rows + self.mlp_out(self.activation(self.mlp_in(self._normalise(rows))))

    def _normalise(self, rows: Tensor) -> Tensor:
        return functional.layer_norm(rows, rows.shape[-1:], eps=self.eps)

    def _attend(self, qkv: Tensor, sequences: int, groups: AttentionGroups | None) -> Tensor:
        width = qkv.shape[1] // 3
        count = sequences if groups is None else len(groups.visible)
        grouped = qkv if groups is None else take(qkv, groups.rows)
        query, key, value = (
            part.transpose(1, 2) for part in grouped.view(count, -1, 3, self.heads, width // self.heads).unbind(2)
        )
        mixed = _attention(query, key, value, None if groups is None else groups.visible)
        mixed = mixed.transpose(1, 2).reshape(-1, width)
        return mixed if groups is None else take(mixed, groups.places)


def _attention(query: Tensor, key: Tensor, value: Tensor, visible: Tensor | None) -> Tensor:
    if query.is_cpu and query.dtype == torch.float32:
        return functional.scaled_dot_product_attention(query, key, value, visible)
    # The fused kernel's backward pass takes a third of a whole step on a CPU in bf16, and does not repeat on CUDA.
    scores = (query.contiguous() @ key.contiguous().mT).float() * query.shape[-1] ** -0.5
    if visible is not None:
        scores = scores.masked_fill(~visible, -torch.inf)
    return scores.softmax(dim=-1).to(value.dtype) @ value.contiguous()


def take(rows: Tensor, index: Tensor) -> Tensor:
    """Return `rows[index]`."""
    # Each form sums repeated rows' gradients in a fixed order on its own device only.
    return rows.index_select(0, index) if rows.is_cpu else rows[index]


class _FrozenLinear:
    """A linear layer that passes gradients to its input and takes none itself."""

    def __init__(self, affine: Affine, dtype: torch.dtype) -> None:
        self.dtype = dtype
        self.bias = affine.bias.to(dtype).contiguous()
        self.weight = affine.weight.to(dtype).contiguous()
        self.is_packed = (
            ONEDNN and self.weight.is_cpu and (dtype == torch.float32 or torch.ops.mkldnn._is_mkldnn_bf16_supported())
        )
        if self.is_packed:
            self.weight = _onednn_layout(self.weight)

    @cached_property
    def transposed(self) -> Tensor:
        return _onednn_layout(self.weight.to_dense().T.contiguous())

    def __call__(self, rows: Tensor) -> Tensor:
        rows = rows.to(self.dtype)
        return _PackedProduct.apply(rows, self) if self.is_packed else linear(rows, self.weight, self.bias)


def _onednn_layout(weight: Tensor) -> Tensor:
    return torch.ops.mkldnn._reorder_linear_weight(weight, _TYPICAL_ROWS)


class _PackedProduct(torch.autograd.Function):
    """oneDNN's product with a weight laid out once. Torch has no gradient for it."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, layer: _FrozenLinear) -> Tensor:
        ctx.layer = layer
        return onednn_linear(rows, layer.weight, layer.bias)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return onednn_linear(gradient, ctx.layer.transposed), None
