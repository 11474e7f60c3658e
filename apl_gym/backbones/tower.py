"""The one text tower: frozen, and differentiable in the context vectors that stand among its tokens."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from apl_gym.backbones.linear import FrozenLinear
from apl_gym.backbones.packing import Chunk, Prompt, pack_causal, pack_padded
from apl_gym.backbones.weights import Affine, BlockWeights, TextWeights

_CHUNK_ROWS = {"cpu": 1024, "cuda": 16_384}
_KEPT_BYTES = 3 << 30  # of activations; chunks beyond this are computed again in the backward pass

# QuickGELU is silu(1.702 x) / 1.702. With the factor folded into the weights it is one fused kernel.
_ACTIVATIONS: dict[str, tuple[Callable[[Tensor], Tensor], float]] = {
    "quick_gelu": (functional.silu, 1.702),
    "gelu": (functional.gelu, 1.0),
    "gelu_tanh": (partial(functional.gelu, approximate="tanh"), 1.0),
}


class TextTower:
    """Matrix products run in `dtype`; the residual stream and the norms stay in fp32."""

    def __init__(self, weights: TextWeights, dtype: torch.dtype = torch.float32) -> None:
        self.vocabulary = weights.vocabulary
        self.tokens = weights.tokens
        self.positions = weights.positions
        self.causal = weights.causal
        self.length, self.width = weights.positions.shape
        self.dtype = dtype
        self.blocks = [_Block(block, weights, dtype) for block in weights.blocks]
        self.final_norm = weights.final_norm
        self.projection = weights.projection

    @property
    def room(self) -> int:
        """How many tokens and context vectors a prompt may have."""
        return self.length - len(self.vocabulary.start) - len(self.vocabulary.end)

    @property
    def chunk_rows(self) -> int:
        """How many rows go through the blocks together."""
        return _CHUNK_ROWS.get(self.tokens.device.type, _CHUNK_ROWS["cpu"])

    def prepare(self, prompts: Sequence[Prompt]) -> list[Chunk]:
        """Lay out prompts of at most `room` symbols. The result serves for any values of the context."""
        framed = [(*self.vocabulary.start, *prompt, *self.vocabulary.end) for prompt in prompts]
        device, rows = self.tokens.device, self.chunk_rows
        if self.causal:
            return pack_causal(framed, rows, device)
        return pack_padded(framed, self.length, self.vocabulary.pad, rows, device)

    def __call__(self, chunks: Sequence[Chunk], context: Tensor | None = None) -> Tensor:
        """The prompts' embeddings (prompts, D), not normalised, for a context of shape (vectors, width)."""
        row_bytes = len(self.blocks) * self.width * (2 * 4 + 8 * self.dtype.itemsize)
        needs_gradient = context is not None and context.requires_grad and torch.is_grad_enabled()
        kept, pooled = 0, []
        for chunk in chunks:
            kept += len(chunk.symbols) * row_bytes
            rows = self._embed(chunk, context)
            if needs_gradient and kept > _KEPT_BYTES:
                pooled.append(checkpoint(self._transform, rows, chunk, use_reentrant=False))
            else:
                pooled.append(self._transform(rows, chunk))
        return functional.linear(self.final_norm(torch.cat(pooled)), self.projection.weight, self.projection.bias)

    def _embed(self, chunk: Chunk, context: Tensor | None) -> Tensor:
        rows = self.tokens[chunk.symbols.clamp(min=0)]
        if context is not None:
            rows = torch.where(chunk.symbols[:, None] < 0, _take(context, (~chunk.symbols).clamp(min=0)), rows)
        return rows + self.positions[chunk.positions]

    def _transform(self, rows: Tensor, chunk: Chunk) -> Tensor:
        for block in self.blocks:
            rows = block(rows, chunk, pooled_only=block is self.blocks[-1])
        return rows


class _Block:
    def __init__(self, block: BlockWeights, weights: TextWeights, dtype: torch.dtype) -> None:
        self.activation, factor = _ACTIVATIONS[weights.activation]
        self.heads = weights.heads
        self.eps = block.attention_norm.eps
        self.qkv = FrozenLinear(block.qkv.after(block.attention_norm), dtype)
        self.merge = FrozenLinear(block.merge, dtype)
        self.widen = FrozenLinear(block.widen.after(block.mlp_norm).scaled(factor), dtype)
        self.narrow = FrozenLinear(Affine(block.narrow.weight / factor, block.narrow.bias), dtype)

    def __call__(self, rows: Tensor, chunk: Chunk, *, pooled_only: bool) -> Tensor:
        mixed = self._attend(self.qkv(self._normalise(rows)), chunk)
        if pooled_only:
            rows, mixed = _take(rows, chunk.pooled), _take(mixed, chunk.pooled)
        rows = rows + self.merge(mixed)
        return rows + self.narrow(self.activation(self.widen(self._normalise(rows))))

    def _normalise(self, rows: Tensor) -> Tensor:
        return functional.layer_norm(rows, rows.shape[-1:], eps=self.eps)

    def _attend(self, qkv: Tensor, chunk: Chunk) -> Tensor:
        width = qkv.shape[1] // 3
        groups = chunk.groups
        count = len(chunk.pooled) if groups is None else len(groups.visible)
        grouped = qkv if groups is None else _take(qkv, groups.rows)
        query, key, value = (
            part.transpose(1, 2) for part in grouped.view(count, -1, 3, self.heads, width // self.heads).unbind(2)
        )
        mixed = _attention(query, key, value, None if groups is None else groups.visible)
        mixed = mixed.transpose(1, 2).reshape(-1, width)
        return mixed if groups is None else _take(mixed, groups.places)


def _attention(query: Tensor, key: Tensor, value: Tensor, visible: Tensor | None) -> Tensor:
    if not query.is_cpu or query.dtype == torch.float32:
        return functional.scaled_dot_product_attention(query, key, value, visible)
    # On a CPU in bf16, the fused kernel's backward pass would take a third of a whole step.
    scores = (query.contiguous() @ key.contiguous().mT).float() * query.shape[-1] ** -0.5
    if visible is not None:
        scores = scores.masked_fill(~visible, -torch.inf)
    return scores.softmax(dim=-1).to(value.dtype) @ value.contiguous()


def _take(rows: Tensor, index: Tensor) -> Tensor:
    # Each form sums repeated rows' gradients in a fixed order on its own device only.
    return rows.index_select(0, index) if rows.is_cpu else rows[index]
