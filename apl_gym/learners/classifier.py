"""The exported classifier: a learner's head with its class names and its backbone's name, in a safetensors file."""

import dataclasses
import json
import os
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self, cast

import gymnasium
import numpy as np
import torch
from numpy.typing import ArrayLike
from PIL import Image
from torch import Tensor
from torch.nn.functional import normalize

from apl_gym.backbones.base import Backbone
from apl_gym.bank.bank import Bank, backbone_name, unit_rows
from apl_gym.bank.scan import batched
from apl_gym.bank.unlabelled import Pictures, embed_pictures, read_pictures
from apl_gym.bank.vectors import CPU_BATCH, EmbeddingCache, open_embedding_cache
from apl_gym.config.env_settings import BankSettings
from apl_gym.config.overrides import override
from apl_gym.core.episode import Episode
from apl_gym.core.learner import Head, Learner, LinearHead, TextHead
from apl_gym.data.junk import NONE_OF_THESE
from apl_gym.data.pixel_scale import PixelScale
from apl_gym.errors import AplError, InputError
from apl_gym.learners.cocoop import ConditionalHead
from apl_gym.learners.junk_detector import JunkDetector
from apl_gym.learners.plot import TransportHead
from apl_gym.learners.xpl import VisualHead
from apl_gym.utils.determinism import deterministic_cuda
from apl_gym.utils.devices import choose_device
from apl_gym.utils.files import absolute
from apl_gym.utils.plugins import plugin_class
from apl_gym.utils.tensor_files import TensorFormat, load_tensors, save_tensors

FORMAT = TensorFormat("apl-gym classifier", 1, "a classifier from `apl export` or `Classifier.save`")
MODEL_NAME = "classifier.safetensors"  # in an export's folder
HEADS: dict[str, type[Head]] = {
    head.kind: head for head in (TextHead, LinearHead, ConditionalHead, TransportHead, VisualHead)
}
_BATCH = 4096
_CHECKED_IMAGES = 8
_TOLERANCE = 0.02  # as a share of the logits' range, which leaves room for bf16's rounding


@dataclass(frozen=True)
class Prediction:
    """The classifier's answer for one image.

    Attributes:
        path: The image's file, or None for an image in memory.
        label: The name of the most probable class, or "(none of these)" for an image like those that had that answer.
        confidence: The classifier's probability for that label.
    """

    path: str | None
    label: str
    confidence: float


class Classifier:
    """A trained classifier that needs neither its environment nor its pool. Make one with `of` or `load`.

    Attributes:
        class_names: The classes, in the order of the probabilities.
        backbone: The name of the model whose embeddings it takes, or None if they came without one.
    """

    def __init__(self, head: Head, origin: Bank, settings: BankSettings, junk: JunkDetector | None = None) -> None:
        self._head, self._junk = head, junk
        self._origin = origin  # a bank without images, by which the backbone is recognised
        self._settings = settings
        self._device = choose_device(settings.device)
        self.class_names = origin.class_names
        self.backbone = backbone_name(origin, settings.backbone)

    @classmethod
    @deterministic_cuda()
    def of(cls, source: Any, *, junk: JunkDetector | None = None) -> Self:
        """Export a classifier as it stands. Later training does not change it.

        Args:
            source: An environment, its episode, or its learner. An episode that has not fitted its learner yet gives
                the zero-shot classifier.
            junk: What answers "(none of these)". By default it is fitted to the episode's answers, if some are junk.

        Returns:
            The classifier.

        Raises:
            InputError: If the learner has not been reset, has no `head` method, or its head does not agree with it.
        """
        if isinstance(source, gymnasium.Env):
            source = cast(Any, source.unwrapped).episode
        if not isinstance(source, Episode | Learner):
            raise InputError(f"A classifier comes from an environment, an episode or a learner, not from {source!r}.")
        if source.pool is None:
            raise InputError(f"{type(source).__name__} has no classes yet. Reset its environment first.")
        classes = source.pool.classes
        if isinstance(source, Learner):
            head = _checked_head(source)
        else:
            head = _checked_head(source.learner) if source.is_fitted else TextHead.of(classes.zero_shot)
            junk = junk or JunkDetector.fit(source.pool, source.answers)
        text, name = classes.text.cpu().numpy(), classes.backbone_name
        origin = dataclasses.replace(classes.origin, text=text, backbone=name, weights_digest=classes.weights_digest)
        return cls(head, origin, BankSettings(device=str(source.pool.device), precision=classes.precision), junk)

    def predict(
        self,
        images: Pictures,
        *,
        path_column: str | int | None = None,
        sheet: str | None = None,
        pixel_range: tuple[float, float] | str | None = None,
    ) -> list[Prediction]:
        """Embed images with the backbone, and classify them.

        Args:
            images: A file, a PIL image, a folder or an archive of images, a table that lists some, or a list of these.
            path_column: A table's column of images, where that is unclear.
            sheet: The workbook's sheet that has the table.
            pixel_range: Black and white in 16-bit and float images. By default they are as in training.

        Returns:
            A prediction for each image, in the order given.

        Raises:
            InputError: If an image cannot be read, or the backbone is not the one that made the embeddings.
            BackboneError: If the backbone cannot be loaded.
        """
        settings = override(self._settings, {"path_column": path_column, "sheet": sheet, "pixel_range": pixel_range})
        scale = PixelScale.from_text(self._origin.pixel_scale)
        if self._head.reads != "embeddings":
            backbone = _own_backbone(self._origin, settings)
            paths, pictures = read_pictures(images, settings, scale)
            pixels = map(torch.stack, batched(map(backbone.preprocess, pictures), CPU_BATCH))
            best = (guess for batch in pixels for guess in self._guess_images(batch, backbone))
            return [Prediction(path, *guess) for path, guess in zip(paths, best, strict=True)]
        with _open_cache(self._origin, settings) as vectors:
            paths, features = embed_pictures(images, vectors, settings, scale)
        return self.predictions(paths, features) if paths else []

    def predictions(self, paths: Sequence[str | None], features: np.ndarray) -> list[Prediction]:
        """Classify images that are embedded already.

        Args:
            paths: Each image's file, or None.
            features: Their embeddings, shape `(n, D)`.

        Returns:
            A prediction for each image.
        """
        batches = (features[start : start + _BATCH] for start in range(0, len(paths), _BATCH))
        best = (guess for batch in batches for guess in self._best_guesses(self.probabilities(batch), batch))
        return [Prediction(path, *guess) for path, guess in zip(paths, best, strict=True)]

    def probabilities(self, features: ArrayLike) -> np.ndarray:
        """Return class probabilities for embeddings. Only a `cocoop` classifier needs the model for this.

        They hold for an image that has a class. `junk_probabilities` gives the chance that it has none.

        Args:
            features: Embeddings from the same backbone, shape `(n, D)`. They are scaled to unit length.

        Returns:
            Probabilities, shape `(n, K)`.

        Raises:
            InputError: If the shape is wrong, or a row is zero or not finite; or if the classifier reads more than
                embeddings, as those of `plot` and `xpl` do.
        """
        if (form := self._head.reads) != "embeddings":
            raise InputError(f"This classifier reads {form}, and not embeddings. Give the images to `predict`.")
        return self._softmax(self._unit(features))

    def junk_probabilities(self, features: ArrayLike) -> np.ndarray:
        """Return the chance that each image belongs to no class. It is 0 if no image was answered so.

        Args:
            features: Embeddings, as `probabilities` takes them.

        Returns:
            Probabilities, shape `(n,)`.
        """
        unit = self._unit(features)
        return self._junk.probabilities(unit) if self._junk else np.zeros(len(unit), np.float32)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the classifier to a safetensors file.

        Args:
            path: The file. An existing one is replaced only by a complete one.

        Raises:
            InputError: If the file cannot be written.
        """
        tensors, facts = self._head.to_tensors()
        named = {f"head.{name}": tensor for name, tensor in tensors.items()}
        if self._junk:
            named |= {f"junk.{name}": tensor for name, tensor in self._junk.to_tensors().items()}
        metadata = {
            "class_names": json.dumps(self.class_names),
            "backbone": self.backbone or "",
            "weights_digest": self._origin.weights_digest or "",
            "template": self._origin.template or "",
            "precision": self._settings.precision,
            **({"pixel_scale": self._origin.pixel_scale} if self._origin.pixel_scale else {}),
            "head": self._head.kind,
            "facts": json.dumps(facts),
        }
        save_tensors(path, FORMAT, {**named, "text": self._origin.text}, metadata)

    @classmethod
    def load(
        cls,
        path: str | os.PathLike[str],
        *,
        backbone: str | None = None,
        device: str = "auto",
        head: str | type[Head] | None = None,
    ) -> Self:
        """Read a classifier that `save` or `apl export` wrote.

        Args:
            path: The file, or an export's folder.
            backbone: The model, if its folder has moved or the embeddings came without its name.
            device: "auto", or a torch device.
            head: The class or `"module:Class"` of the head, if it is your own. A file never chooses code to import.

        Returns:
            The classifier.

        Raises:
            InputError: If the file cannot be read, is damaged, holds something else, or needs another `head`.
        """
        chosen, path = choose_device(device), absolute(path)
        if os.path.isdir(path):  # noqa: PTH112 (unlike Path.is_dir, it never raises)
            path /= MODEL_NAME
        tensors, metadata = load_tensors(path, FORMAT)
        heads = HEADS if head is None else HEADS | {(own := plugin_class(head, "head", Head)).kind: own}
        if (kind := metadata.get("head")) not in heads:
            raise InputError(
                f"{path} holds a classifier of the kind {kind!r}, which is not known here. If that is a head of your "
                "own, give its module:Class as `head` (--head)."
            )
        try:
            text, names = tensors.pop("text").numpy(), json.loads(metadata["class_names"])
            # A file without this entry gives the default template even where the embeddings came without one.
            is_vouched_for = "weights_digest" not in metadata and backbone and not Path(backbone).expanduser().is_dir()
            origin = Bank(
                pool=text[:0],
                text=text,
                class_names=tuple(names),
                backbone=metadata["backbone"] or None,
                weights_digest=metadata.get("weights_digest") or None,
                template=None if is_vouched_for else metadata["template"] or None,
                pixel_scale=PixelScale.from_text(metadata.get("pixel_scale")).text,
            )
            given = {"backbone": backbone, "device": device, "precision": metadata["precision"]}
            settings = override(BankSettings(), given)
            junk = {name[5:]: tensors.pop(name) for name in list(tensors) if name.startswith("junk.")}
            loaded = heads[metadata["head"]].from_tensors(
                {name.removeprefix("head."): tensor.to(chosen) for name, tensor in tensors.items()},
                json.loads(metadata["facts"]),
                lambda: _own_backbone(origin, settings),
            )
            classifier = cls(loaded, origin, settings, JunkDetector.from_tensors(junk) if junk else None)
            probe = classifier._softmax(classifier._any_input()) * classifier.junk_probabilities(text[:1])
        except AplError:
            raise
        except (LookupError, TypeError, ValueError, RuntimeError) as error:
            raise InputError(f"{path} is damaged: {error!r}.") from None
        if probe.shape != (1, len(names)) or not np.isfinite(probe).all():
            raise InputError(f"{path} is damaged: it does not give a probability for each of its classes.")
        return classifier

    def _unit(self, features: ArrayLike) -> Tensor:
        vectors, dim = np.asarray(features), self._origin.text.shape[1]
        if vectors.shape[1:] != (dim,):
            raise InputError(f"The classifier takes embeddings of shape (n, {dim}), not {vectors.shape}.")
        return normalize(torch.tensor(unit_rows(vectors, "features")).float(), dim=-1)

    @torch.no_grad()
    @deterministic_cuda()
    def _softmax(self, inputs: Tensor) -> np.ndarray:
        return self._head.logits(inputs.to(self._device)).softmax(dim=-1).cpu().numpy()

    def _any_input(self) -> Tensor:
        """Make up one image in the form that the head reads."""
        if self._head.reads == "images":
            backbone = _own_backbone(self._origin, self._settings)
            return backbone.preprocess(Image.new("RGB", (backbone.image_size,) * 2))[None]
        vector = self._unit(self._origin.text[:1])
        return vector if self._head.reads == "embeddings" else torch.stack([vector, vector], dim=1)

    def _guess_images(self, pixels: Tensor, backbone: Backbone) -> Iterator[tuple[str, float]]:
        if self._head.reads == "local_features":
            inputs = backbone.encode_local(pixels)
            return self._best_guesses(self._softmax(inputs), inputs[:, 0].numpy())
        return self._best_guesses(self._softmax(pixels), backbone.encode_images(pixels).numpy() if self._junk else None)

    def _best_guesses(self, probabilities: np.ndarray, features: np.ndarray | None) -> Iterator[tuple[str, float]]:
        """Pick each image's label. Only the junk detector needs the embeddings."""
        chances = np.zeros(len(probabilities)) if features is None else self.junk_probabilities(features)
        threshold = float(self._junk.threshold) if self._junk else 1.0
        for row, junk in zip(probabilities, chances.tolist(), strict=True):
            yield (
                (NONE_OF_THESE, junk)
                if junk > threshold
                else (self.class_names[row.argmax()], (1 - junk) * float(row.max()))
            )


@torch.no_grad()
def _checked_head(learner: Learner) -> Head:
    """Return the learner's head, after trying it on a few images, since a wrong export would go unnoticed."""
    head, pool = learner.head(), learner.pool
    ids = np.arange(min(pool.size, _CHECKED_IMAGES))
    logits = (each.logits(pool.inputs(ids, each.reads)) for each in (head, learner))
    exported, own = (torch.as_tensor(each).float().log_softmax(-1).cpu() for each in logits)
    finite = own[own.isfinite()].numpy()
    allowed = _TOLERANCE * float(np.ptp(finite)) if finite.size else 0
    if exported.shape != own.shape or not torch.allclose(exported, own, rtol=1e-4, atol=allowed):
        raise InputError(f"The `head` of {type(learner).__name__} gives other logits than the learner itself.")
    return head


def _open_cache(origin: Bank, settings: BankSettings) -> AbstractContextManager[EmbeddingCache]:
    """Open the backbone's cache, after checking that it is the model that the classifier was trained on."""
    name = backbone_name(origin, settings.backbone)
    if name is None:
        raise InputError("This classifier's embeddings came without a backbone's name. Give `backbone` (--backbone).")
    return open_embedding_cache(name, settings, origin)


def _own_backbone(origin: Bank, settings: BankSettings) -> Backbone:
    with _open_cache(origin, settings) as vectors:
        return vectors.backbone
