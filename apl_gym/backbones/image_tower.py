"""CLIP's frozen vision transformer, differentiable in extra tokens that join an image's patches."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from apl_gym.backbones.transformer import BlockWeights, Transformer

_CHUNK_ROWS = {"cpu": 2048, "cuda": 32_768}


@dataclass(frozen=True, kw_only=True)
class ImageWeights:
    """A vision transformer's parts, named by their roles and not as its library names them."""

    patches: Tensor  # (width, 3, side, side), the convolution that has no bias
    class_token: Tensor  # (width,)
    positions: Tensor  # (1 + patches, width)
    first_norm: nn.Module
    blocks: list[BlockWeights]
    heads: int
    activation: str
    final_norm: nn.Module
    projection: Tensor  # (D, width)


class ImageTower:
    """Embeds images with visual tokens. Gradients reach the tokens and no weight."""

    def __init__(self, weights: ImageWeights, dtype: torch.dtype = torch.float32) -> None:
        self._weights = weights
        self._transformer = Transformer(weights.blocks, weights.heads, weights.activation, dtype)
        self.width = len(weights.class_token)

    @property
    def chunk_images(self) -> int:
        """The number of images that should go through together, which bounds the memory of a backward pass."""
        positions = self._weights.positions
        return max(1, _CHUNK_ROWS.get(positions.device.type, _CHUNK_ROWS["cpu"]) // len(positions))

    def __call__(self, images: Tensor, tokens: Tensor) -> Tensor:
        """Return raw embeddings `(n, D)` of preprocessed images.

        The `tokens` `(count, width)` follow each image's patches, before the first norm and with no position.
        """
        weights, count, side = self._weights, len(images), self._weights.patches.shape[-1]
        patches = images.unfold(2, side, side).unfold(3, side, side).permute(0, 2, 3, 1, 4, 5).flatten(3).flatten(1, 2)
        own = torch.cat([weights.class_token.expand(count, 1, -1), linear(patches, weights.patches.flatten(1))], dim=1)
        rows = weights.first_norm(torch.cat([own + weights.positions, tokens.expand(count, -1, -1)], dim=1))
        class_rows = torch.arange(count, device=rows.device) * rows.shape[1]
        return linear(weights.final_norm(self._transformer(rows.flatten(0, 1), class_rows)), weights.projection)
