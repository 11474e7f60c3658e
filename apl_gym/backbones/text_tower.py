"""A frozen text transformer that is differentiable in the context vectors placed among its tokens.

One implementation serves CLIP and SigLIP from either library: each loader describes its model as `TextWeights`.

A prompt is a sequence of *symbols*: a token's id, or `~i` (negative) for context vector i. Prompts are packed into
rows so that no row is computed that cannot change the result. In a causal tower a position depends only on what
comes before it, so prompts with a common prefix share its rows, and none is padded.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.functional import linear
from torch.utils.checkpoint import checkpoint

from apl_gym.utils.devices import ONEDNN, onednn_linear

Prompt = Sequence[int]

_TYPICAL_ROWS = 512  # oneDNN lays a weight out for about this many rows; any number works
_GROUP_ROWS = 48  # attention is quadratic in a group's rows, and repeats a shared prefix in every group
_CHUNK_ROWS = {"cpu": 1024, "cuda": 16_384}
_KEPT_BYTES = 3 << 30  # of activations; chunks beyond this are computed again in the backward pass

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
class Vocabulary:
    """A tokenizer, with the special tokens that it puts at the start and end of a text, and pads with."""

    encode: Callable[[str], list[int]]  # without the start and end tokens
    decode: Callable[[list[int]], str]
    start: tuple[int, ...]
    end: tuple[int, ...]
    pad: int

    @classmethod
    def of(cls, encode: Callable[..., list[int]], decode: Callable[[list[int]], str], pad: int | None) -> Self:
        """Make one from a library's tokenizer, whose special tokens are found by encoding a word."""
        bare = partial(encode, add_special_tokens=False)
        word, framed = bare("a"), encode("a", add_special_tokens=True)
        at = framed.index(word[0])
        return cls(bare, decode, tuple(framed[:at]), tuple(framed[at + len(word) :]), pad or 0)

    def word(self, token: int) -> str:
        """Return a token's text, which may be a piece of a word. A blank or unassigned token is shown by its id."""
        try:
            text = self.decode([token]).strip()
        except LookupError:  # a model's table of embeddings can be longer than its tokenizer's vocabulary
            text = ""
        return text or f"<token {token}>"


@dataclass(frozen=True, kw_only=True)
class TextWeights:
    """A text transformer's parts, named by their roles and not as its library names them."""

    vocabulary: Vocabulary
    tokens: Tensor  # (vocabulary, width)
    positions: Tensor  # (context length, width)
    blocks: list[BlockWeights]
    heads: int
    activation: str  # "quick_gelu", "gelu" or "gelu_tanh"
    final_norm: nn.LayerNorm
    projection: Affine
    causal: bool
    """CLIP is causal and pools at the end token. SigLIP attends to every position and pools the last."""


@dataclass(frozen=True)
class AttentionGroups:
    """The rows of a chunk, gathered for attention into G groups of S places. A group holds whole prompts."""

    rows: Tensor  # (G·S,) the row at each place
    visible: Tensor  # (G, 1, S, S) whether a place may attend to another
    places: Tensor  # (rows,) a place where each row is


@dataclass(frozen=True)
class Chunk:
    """Consecutive prompts that go through the tower together."""

    symbols: Tensor  # (rows,)
    positions: Tensor  # (rows,)
    pooled: Tensor  # (prompts,) the row that gives each prompt's embedding
    groups: AttentionGroups | None  # None: the prompts are of one length, one after another, and unmasked


class TextTower:
    """Embeds prompts that mix tokens with context vectors. Gradients reach the context and no weight.

    Matrix products run in `dtype`; the residual stream and the norms stay in fp32.
    """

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
    def max_symbols(self) -> int:
        """The most tokens and context vectors that a prompt may have."""
        return self.length - len(self.vocabulary.start) - len(self.vocabulary.end)

    @property
    def chunk_rows(self) -> int:
        """The number of rows that go through the blocks together."""
        return _CHUNK_ROWS.get(self.tokens.device.type, _CHUNK_ROWS["cpu"])

    def prepare(self, prompts: Sequence[Prompt]) -> list[Chunk]:
        """Pack prompts of at most `max_symbols` symbols. The result can be reused with any values of the context."""
        framed = [(*self.vocabulary.start, *prompt, *self.vocabulary.end) for prompt in prompts]
        device, rows = self.tokens.device, self.chunk_rows
        if self.causal:
            return _pack_causal(framed, rows, device)
        return _pack_padded(framed, self.length, self.vocabulary.pad, rows, device)

    def __call__(self, chunks: Sequence[Chunk], context: Tensor | None = None) -> Tensor:
        """Return raw embeddings `(prompts, D)`, for a context of shape `(vectors, width)`."""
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


def _pack_padded(prompts: Sequence[Prompt], length: int, pad: int, rows: int, device: torch.device) -> list[Chunk]:
    """Pack prompts for a tower that attends to its padding, which therefore cannot be dropped."""
    table = torch.tensor([[*prompt, *[pad] * (length - len(prompt))] for prompt in prompts], device=device)
    positions = torch.arange(length, device=device)
    return [
        Chunk(
            part.flatten(),
            positions.repeat(len(part)),
            torch.arange(1, len(part) + 1, device=device) * length - 1,
            None,
        )
        for part in table.tensor_split(-(-table.numel() // max(rows, length)))
    ]


def _pack_causal(prompts: Sequence[Prompt], rows: int, device: torch.device) -> list[Chunk]:
    """Pack prompts for a causal tower, in chunks of at most `rows` rows."""
    _, paths = _share_prefixes(prompts)
    return [_causal_chunk([prompts[index] for index in run], device) for run in _runs(paths, rows)]


def _share_prefixes(prompts: Sequence[Prompt]) -> tuple[list[tuple[int, int]], list[list[int]]]:
    """Return the last symbol and position of each distinct prefix, and each prompt as a path through them."""
    row_of: dict[tuple[int, int, int], int] = {}
    paths = []
    for prompt in prompts:
        path = [-1]
        for position, symbol in enumerate(prompt):
            path.append(row_of.setdefault((path[-1], symbol, position), len(row_of)))
        paths.append(path[1:])
    return [(symbol, position) for _, symbol, position in row_of], paths


def _runs(paths: list[list[int]], limit: int) -> Iterator[range]:
    """Yield runs of consecutive paths with at most `limit` distinct rows. A longer path is a run by itself."""
    start, rows = 0, set[int]()
    for index, path in enumerate(paths):
        if rows and len(rows) + sum(row not in rows for row in path) > limit:
            yield range(start, index)
            start, rows = index, set()
        rows.update(path)
    yield range(start, len(paths))


def _causal_chunk(prompts: Sequence[Prompt], device: torch.device) -> Chunk:
    rows, paths = _share_prefixes(prompts)
    runs = list(_runs(paths, _GROUP_ROWS))
    members = [np.unique(np.concatenate([paths[index] for index in run])) for run in runs]
    size = max(map(len, members))
    table = np.zeros((len(runs), size), np.int64)
    visible = np.tile(np.eye(size, dtype=bool), (len(runs), 1, 1))  # a spare place sees itself, and is never read
    places = np.zeros(len(rows), np.int64)
    for group, (run, member) in enumerate(zip(runs, members, strict=True)):
        table[group, : len(member)] = member
        places[member] = group * size + np.arange(len(member))
        for index in run:
            path = np.searchsorted(member, paths[index])
            visible[group][np.ix_(path, path)] = np.tri(len(path), dtype=bool)
    symbols, positions = torch.tensor(rows, device=device).T
    groups = AttentionGroups(
        *(torch.as_tensor(array, device=device) for array in (table.ravel(), visible[:, None], places))
    )
    return Chunk(symbols, positions, torch.tensor([path[-1] for path in paths], device=device), groups)


class _Block:
    def __init__(self, block: BlockWeights, weights: TextWeights, dtype: torch.dtype) -> None:
        self.activation, factor = _ACTIVATIONS[weights.activation]
        self.heads = weights.heads
        self.eps = block.attention_norm.eps
        self.qkv = _FrozenLinear(block.qkv.after(block.attention_norm), dtype)
        self.attention_out = _FrozenLinear(block.attention_out, dtype)
        self.mlp_in = _FrozenLinear(block.mlp_in.after(block.mlp_norm).scaled(factor), dtype)
        self.mlp_out = _FrozenLinear(Affine(block.mlp_out.weight / factor, block.mlp_out.bias), dtype)

    def __call__(self, rows: Tensor, chunk: Chunk, *, pooled_only: bool) -> Tensor:
        mixed = self._attend(self.qkv(self._normalise(rows)), chunk)
        if pooled_only:
            rows, mixed = _take(rows, chunk.pooled), _take(mixed, chunk.pooled)
        rows = rows + self.attention_out(mixed)
        return rows + self.mlp_out(self.activation(self.mlp_in(self._normalise(rows))))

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
    if query.is_cpu and query.dtype == torch.float32:
        return functional.scaled_dot_product_attention(query, key, value, visible)
    # The fused kernel's backward pass takes a third of a whole step on a CPU in bf16, and does not repeat on CUDA.
    scores = (query.contiguous() @ key.contiguous().mT).float() * query.shape[-1] ** -0.5
    if visible is not None:
        scores = scores.masked_fill(~visible, -torch.inf)
    return scores.softmax(dim=-1).to(value.dtype) @ value.contiguous()


def _take(rows: Tensor, index: Tensor) -> Tensor:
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
