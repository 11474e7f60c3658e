"""The interface of a vision-language model, whichever library it comes from."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, NamedTuple, Self

import torch
from PIL.Image import Image
from torch import Tensor, nn
from torch.nn.functional import normalize

from apl_gym.backbones.text_tower import TextTower, TextWeights
from apl_gym.utils.devices import choose_dtype

_TEXT_BATCH = 64


class ModelSource(NamedTuple):
    """Which model a backbone is, and how to load it again. A backbone is pickled as this, without its weights."""

    name: str
    device: str
    precision: str
    load: Callable[[str, str, str], "Backbone"]  # takes the three fields above


class Backbone(ABC):
    """A frozen image encoder and text encoder.

    Attributes:
        model: The library's own model.
        dim: The width D of the embeddings.
        image_size: The side of the model's input, in pixels.
        logit_scale: The factor that turns cosines into logits.
    """

    dim: int
    image_size: int

    def __init__(self, source: ModelSource, model: Any) -> None:
        self._source = source
        self.name = source.name
        self.device = torch.device(source.device)
        self.precision = source.precision
        self.dtype = choose_dtype(source.precision, self.device)
        self.model: Any = nn.Module.requires_grad_(model, False).eval().to(self.device)
        self.logit_scale = float(model.logit_scale.exp())

    @abstractmethod
    def preprocess(self, image: Image) -> Tensor:
        """Turn an RGB image into the model's input."""

    @abstractmethod
    def image_features(self, images: Tensor) -> Tensor:
        """Return the library's own image embeddings `(n, D)`, not normalised."""

    @abstractmethod
    def text_features(self, texts: Sequence[str]) -> Tensor:
        """Return the library's own text embeddings `(n, D)`, not normalised."""

    @abstractmethod
    def text_weights(self) -> TextWeights:
        """Describe the text encoder for `TextTower`, or raise `BackboneError` if it is of another kind."""

    def cased(self, text: str) -> str:
        """Put a text in the letter case that the model was trained on, where its tokenizer does not."""
        return text

    @torch.no_grad()
    def encode_images(self, images: Tensor) -> Tensor:
        """Embed a batch of preprocessed images, as unit fp32 vectors `(n, D)` on the CPU."""
        with torch.autocast(self.device.type, torch.bfloat16, enabled=self.dtype == torch.bfloat16):
            features = self.image_features(images.to(self.device))
        return normalize(features.float(), dim=-1).cpu()

    @torch.no_grad()
    def encode_text(self, texts: Sequence[str], *, as_written: bool = False) -> Tensor:
        """Embed texts as unit fp32 vectors `(n, D)` on the CPU. Unless `as_written`, they are first `cased`."""
        texts = texts if as_written else list(map(self.cased, texts))
        batches = [texts[start : start + _TEXT_BATCH] for start in range(0, len(texts), _TEXT_BATCH)]
        return normalize(torch.cat([self.text_features(batch) for batch in batches]), dim=-1).cpu()

    @cached_property
    def text_tower(self) -> TextTower:
        """The text encoder that takes context vectors, built on first use."""
        return TextTower(self.text_weights(), self.dtype)

    def __reduce__(self) -> tuple[Any, ...]:
        return self._source.load, (self.name, str(self.device), self.precision)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self
