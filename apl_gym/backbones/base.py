"""What the rest of the project needs of a backbone, whichever library it comes from."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cached_property
from typing import Any, Self

import torch
from PIL.Image import Image
from torch import Tensor, nn
from torch.nn.functional import normalize

from apl_gym.backbones.loading import load_backbone
from apl_gym.backbones.text_tower import TextTower, TextWeights
from apl_gym.utils.devices import choose_dtype

_TEXT_BATCH = 64


class Backbone(ABC):
    """A frozen pair of towers. `model` is the library's own, and `text_tower` the one that takes prompts."""

    dim: int
    image_size: int

    def __init__(self, name: str, model: Any, device: str, precision: str) -> None:
        self.name = name
        self.device = torch.device(device)
        self.precision = precision
        self.dtype = choose_dtype(precision, self.device)
        self.model: Any = nn.Module.requires_grad_(model, False).eval().to(self.device)
        self.logit_scale = float(model.logit_scale.exp())

    @abstractmethod
    def preprocess(self, image: Image) -> Tensor:
        """An RGB image as the model's input."""

    @abstractmethod
    def image_features(self, images: Tensor) -> Tensor:
        """The library's own image embeddings, not normalised."""

    @abstractmethod
    def text_features(self, texts: Sequence[str]) -> Tensor:
        """The library's own text embeddings, not normalised."""

    @abstractmethod
    def text_weights(self) -> TextWeights:
        """The library's text layers, by their roles."""

    def cased(self, text: str) -> str:
        """In the letter case that the model was trained on, where its tokenizer does not see to that."""
        return text

    @torch.no_grad()
    def encode_images(self, images: Tensor) -> Tensor:
        """Unit fp32 embeddings, on the CPU, of a batch of preprocessed images."""
        with torch.autocast(self.device.type, torch.bfloat16, enabled=self.dtype == torch.bfloat16):
            features = self.image_features(images.to(self.device))
        return normalize(features.float(), dim=-1).cpu()

    @torch.no_grad()
    def encode_text(self, texts: Sequence[str], *, as_written: bool = False) -> Tensor:
        """Unit fp32 embeddings, on the CPU. Unless `as_written`, the texts are first `cased`."""
        texts = texts if as_written else list(map(self.cased, texts))
        batches = [texts[start : start + _TEXT_BATCH] for start in range(0, len(texts), _TEXT_BATCH)]
        return normalize(torch.cat([self.text_features(batch) for batch in batches]), dim=-1).cpu()

    @cached_property
    def text_tower(self) -> TextTower:
        return TextTower(self.text_weights(), self.dtype)

    def __reduce__(self) -> tuple[Any, ...]:
        return load_backbone, (self.name, str(self.device), self.precision)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self
