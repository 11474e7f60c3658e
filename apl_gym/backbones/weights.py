"""A text transformer's parts by their roles: what each library's loader hands to the one tower."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Self

from torch import Tensor, nn


@dataclass(frozen=True)
class Affine:
    weight: Tensor  # (out, in)
    bias: Tensor

    @classmethod
    def of(cls, weight: Tensor, bias: Tensor | None = None) -> Self:
        return cls(weight, weight.new_zeros(len(weight)) if bias is None else bias)

    def after(self, norm: nn.LayerNorm) -> "Affine":
        """This map with the norm's gain and shift folded in, so that the norm can do without them."""
        return Affine(self.weight * norm.weight, self.bias + self.weight @ norm.bias)

    def scaled(self, factor: Tensor | float) -> "Affine":
        return Affine((self.weight.T * factor).T, self.bias * factor)


@dataclass(frozen=True, kw_only=True)
class BlockWeights:
    attention_norm: nn.LayerNorm
    qkv: Affine
    merge: Affine
    mlp_norm: nn.LayerNorm
    widen: Affine
    narrow: Affine


@dataclass(frozen=True)
class Vocabulary:
    encode: Callable[[str], list[int]]  # without the start and end tokens
    start: tuple[int, ...]
    end: tuple[int, ...]
    pad: int

    @classmethod
    def of(cls, encode: Callable[..., list[int]], pad: int | None) -> Self:
        """From a tokenizer's `encode`, which shows what it puts around a word."""
        bare = partial(encode, add_special_tokens=False)
        word, framed = bare("a"), encode("a", add_special_tokens=True)
        at = framed.index(word[0])
        return cls(bare, tuple(framed[:at]), tuple(framed[at + len(word) :]), pad or 0)


@dataclass(frozen=True, kw_only=True)
class TextWeights:
    vocabulary: Vocabulary
    tokens: Tensor  # (vocabulary, width)
    positions: Tensor  # (context length, width)
    blocks: list[BlockWeights]
    heads: int
    activation: str  # "quick_gelu", "gelu" or "gelu_tanh"
    final_norm: nn.LayerNorm
    projection: Affine
    causal: bool
    """CLIP's kind looks back only and pools at the end token. SigLIP's sees every position and pools the last."""
