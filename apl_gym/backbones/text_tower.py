"""A frozen text transformer that is differentiable in the context vectors placed among its tokens.

One implementation serves CLIP and SigLIP from either library: each loader describes its model as `TextWeights`.

A prompt is a sequence of *symbols*: a token's id, or `~i` (negative) for context vector i. Prompts are packed into
rows so that no row is computed that cannot change the result. In a causal tower a position depends only on what
comes before it, so prompts with a common prefix share its rows, and none is padded.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from apl_gym.backbones.transformer import Affine, AttentionGroups, BlockWeights, Transformer, take

Prompt = Sequence[int]

_GROUP_ROWS = 48  # attention is quadratic in a group's rows, and repeats a shared prefix in every group
_CHUNK_ROWS = {"cpu": 1024, "cuda": 16_384}
_KEPT_BYTES = 3 << 30  # of activations; chunks beyond this are computed again in the backward pass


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
class Chunk:
    """Consecutive prompts that go through the tower together."""

    symbols: Tensor  # (rows,)
    positions: Tensor  # (rows,)
    pooled: Tensor  # (prompts,) the row that gives each prompt's embedding
    groups: AttentionGroups | None  # None: the prompts are of one length, one after another, and unmasked


class TextTower:
    """Embeds prompts that mix tokens with context vectors. Gradients reach the context and no weight."""

    def __init__(self, weights: TextWeights, dtype: torch.dtype = torch.float32) -> None:
        self.vocabulary = weights.vocabulary
        self.tokens = weights.tokens
        self.positions = weights.positions
        self.causal = weights.causal
        self.length, self.width = weights.positions.shape
        self.transformer = Transformer(weights.blocks, weights.heads, weights.activation, dtype)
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
        needs_gradient = context is not None and context.requires_grad and torch.is_grad_enabled()
        kept, pooled = 0, []
        for chunk in chunks:
            kept += len(chunk.symbols) * self.transformer.row_bytes
            rows = self._embed(chunk, context)
            if needs_gradient and kept > _KEPT_BYTES:
                pooled.append(checkpoint(self.transformer, rows, chunk.pooled, chunk.groups, use_reentrant=False))
            else:
                pooled.append(self.transformer(rows, chunk.pooled, chunk.groups))
        return functional.linear(self.final_norm(torch.cat(pooled)), self.projection.weight, self.projection.bias)

    def _embed(self, chunk: Chunk, context: Tensor | None) -> Tensor:
        rows = self.tokens[chunk.symbols.clamp(min=0)]
        if context is not None:
            rows = torch.where(chunk.symbols[:, None] < 0, take(context, (~chunk.symbols).clamp(min=0)), rows)
        return rows + self.positions[chunk.positions]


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
