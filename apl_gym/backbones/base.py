"""The interface of a vision-language model, whichever library it comes from."""

import hashlib
import math
import string
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Self

import torch
from PIL.Image import Image, new
from torch import Tensor, nn
from torch.nn.functional import adaptive_avg_pool2d, normalize

from apl_gym.backbones.identity import Identity, Revision, short_digest, weight_digests
from apl_gym.backbones.image_tower import ImageTower, ImageWeights
from apl_gym.backbones.text_tower import TextTower, TextWeights
from apl_gym.errors import BackboneError
from apl_gym.utils.determinism import deterministic_cuda
from apl_gym.utils.devices import choose_dtype

LOCAL_GRID = 7
"""The most local features along an image's side. It is RN50's number, and bounds the size of a bank."""
_TEXT_BATCH = 64


class ModelSource(NamedTuple):
    """Which model a backbone is, and how to load it again. A backbone is pickled as this, without its weights."""

    name: str
    device: str
    precision: str
    load: Callable[[str, str, str], "Backbone"]  # takes the three fields above


class ModelFiles(NamedTuple):
    """The files from which a model is loaded: their state, and those that configure it, if they exist."""

    revision: Revision
    configs: Sequence[Path]


class Backbone(ABC):
    """A frozen image encoder and text encoder.

    Attributes:
        model: The library's own model.
        dim: The width D of the embeddings.
        image_size: The side of the model's input, in pixels.
        logit_scale: The factor that turns cosines into logits.
        revision: The state of the files from which it was loaded.
    """

    library: ClassVar[str]
    dim: int
    image_size: int

    def __init__(self, source: ModelSource, files: ModelFiles, model: Any) -> None:
        self._source = source
        self.revision = files.revision
        self._configs = [hashlib.sha256(path.read_bytes()).hexdigest() for path in files.configs if path.is_file()]
        self._weights = weight_digests(source.name, files.revision, lambda: _tensor_digests(model))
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
    def tokenize(self, texts: Sequence[str]) -> Tensor:
        """Return the token ids `(n, length)` that the library's own text encoder takes."""

    @abstractmethod
    def text_features(self, texts: Sequence[str]) -> Tensor:
        """Return the library's own text embeddings `(n, D)`, not normalised."""

    @abstractmethod
    def text_weights(self) -> TextWeights:
        """Describe the text encoder for `TextTower`, or raise `BackboneError` if it is of another kind."""

    @abstractmethod
    def local_features(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """Return `image_features`, and from the same pass those of each place in a square grid, `(n, places, D)`.

        Raises:
            BackboneError: If the image encoder is of a kind that has none.
        """

    @abstractmethod
    def image_weights(self) -> ImageWeights:
        """Describe the image encoder for `ImageTower`, or raise `BackboneError` if it is of another kind."""

    def cased(self, text: str) -> str:
        """Put a text in the letter case that the model was trained on, where its tokenizer does not."""
        return text

    @torch.no_grad()
    @deterministic_cuda()
    def encode_images(self, images: Tensor) -> Tensor:
        """Embed a batch of preprocessed images, as unit fp32 vectors `(n, D)` on the CPU."""
        with torch.autocast(self.device.type, torch.bfloat16, enabled=self.dtype == torch.bfloat16):
            features = self.image_features(images.to(self.device))
        return normalize(features.float(), dim=-1).cpu()

    @torch.no_grad()
    @deterministic_cuda()
    def encode_local(self, images: Tensor) -> Tensor:
        """Embed preprocessed images as unit fp32 vectors `(n, 1 + M, D)` on the CPU: the whole, then M places."""
        with torch.autocast(self.device.type, torch.bfloat16, enabled=self.dtype == torch.bfloat16):
            whole, places = (part.float().cpu() for part in self.local_features(images.to(self.device)))
        if (side := math.isqrt(places.shape[1])) > LOCAL_GRID:
            places = adaptive_avg_pool2d(places.mT.unflatten(2, (side, side)), LOCAL_GRID).flatten(2).mT
        return normalize(torch.cat([whole[:, None], places], dim=1), dim=-1)

    @torch.no_grad()
    @deterministic_cuda()
    def encode_text(self, texts: Sequence[str], *, as_written: bool = False) -> Tensor:
        """Embed texts as unit fp32 vectors `(n, D)` on the CPU. Unless `as_written`, they are first `cased`."""
        texts = texts if as_written else list(map(self.cased, texts))
        batches = [texts[start : start + _TEXT_BATCH] for start in range(0, len(texts), _TEXT_BATCH)]
        return normalize(torch.cat([self.text_features(batch) for batch in batches]), dim=-1).cpu()

    @cached_property
    def identity(self) -> Identity:
        """What tells this model from another of the same name."""
        # A corner shows the scaling of pixels, and whether images are cropped. Flat colours resize exactly anywhere.
        probe = new("RGB", (512, 128), (200, 90, 30))
        probe.paste((20, 120, 240), (128, 0, 384, 128))
        pixels = self.preprocess(probe)
        corner = [round(100 * value) for value in pixels[..., 0, 0].flatten().tolist()]
        return Identity(
            f"{self.library}:{short_digest([self._weights, list(pixels.shape), corner])}",
            short_digest([self._configs, self.tokenize(["A photo", string.ascii_letters[::3]]).tolist()]),
        )

    @cached_property
    def text_tower(self) -> TextTower:
        """The text encoder that takes context vectors, built on first use."""
        return TextTower(self.text_weights(), self.dtype)

    @cached_property
    def image_tower(self) -> ImageTower:
        """The image encoder that takes visual tokens, built on first use."""
        return ImageTower(self.image_weights(), self.dtype)

    def _features_and_output(self, images: Tensor, layer: nn.Module) -> tuple[Tensor, Tensor]:
        """Return `image_features`, and what one of the model's layers gave on the way."""
        outputs: list[Tensor] = []
        with layer.register_forward_hook(lambda _layer, _inputs, output: outputs.append(output)):
            return self.image_features(images), outputs[0]

    def _no_visual_tokens(self) -> BackboneError:
        return BackboneError(
            f"Visual prompts need CLIP's kind of vision transformer, such as ViT-B/32, and {self.name!r} has another "
            "image encoder."
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return self._source.load, (self.name, str(self.device), self.precision)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self


def _tensor_digests(model: nn.Module) -> list[str]:
    """Digest each weight. Their names and their order are left out, since a library's versions differ in those."""
    weights = (tensor for tensor in model.state_dict().values() if tensor.is_floating_point())
    return sorted(
        {hashlib.sha256(tensor.float().flatten().contiguous().numpy().data).hexdigest() for tensor in weights}
    )
