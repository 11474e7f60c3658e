"""A classifier to take away: a learner's head, with its backbone and class names, in a safetensors file."""

import json
import os
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np
import safetensors.torch
import torch
from numpy.typing import ArrayLike
from safetensors import SafetensorError, safe_open
from torch.nn.functional import normalize

from apl_gym.backbones.loading import load_backbone
from apl_gym.bank.bank import Bank, backbone_name, check_origin, unit_rows
from apl_gym.bank.build import open_vectors
from apl_gym.bank.unlabelled import Pictures, embed_pictures
from apl_gym.config.env_settings import BankSettings
from apl_gym.config.overrides import override
from apl_gym.core.learner import Head
from apl_gym.errors import AplError, InputError
from apl_gym.learners.registry import HEADS
from apl_gym.utils.devices import choose_device
from apl_gym.utils.files import absolute, write_whole

FORMAT, VERSION = "apl-gym classifier", 1
MODEL_NAME = "classifier.safetensors"  # in an export's folder
_BATCH = 4096


@dataclass(frozen=True)
class Prediction:
    path: str | None  # None for an image in memory
    label: str
    confidence: float  # the classifier's probability for `label`


class Classifier:
    """Made by `of` or `load`.

    Attributes:
        class_names: in the order of the probabilities.
        backbone: the model whose embeddings it takes, or None if they came without that name.
    """

    def __init__(self, head: Head, origin: Bank, settings: BankSettings) -> None:
        self._head = head
        self._origin = origin  # the class embeddings, by which the backbone is recognised
        self._settings = settings
        self._device = choose_device(settings.device)
        self.class_names = origin.class_names
        self.backbone = backbone_name(origin, settings.backbone)

    @classmethod
    def of(cls, source: Any) -> Self:
        """The classifier as it stands in an environment, an episode or a learner."""
        source = source.unwrapped.episode if hasattr(source, "unwrapped") else source
        learner = getattr(source, "learner", source)
        if not hasattr(learner, "head"):
            raise InputError(f"{type(learner).__name__} cannot be exported: it needs a `head` method.")
        if not hasattr(source, "pool"):
            raise InputError(f"{type(learner).__name__} has no classes yet. Reset its environment first.")
        classes = source.pool.classes
        origin = _origin(classes.text.cpu().numpy(), classes.names, classes.backbone_name, classes.template)
        return cls(learner.head(), origin, BankSettings(device=str(source.pool.device), precision=classes.precision))

    def predict(self, images: Pictures) -> list[Prediction]:
        """For files, PIL images and all the images in folders, in the order given."""
        paths, features = embed_pictures(images, self._checked_backbone, self._settings)
        return self.predictions(paths, features) if paths else []

    def predictions(self, paths: Sequence[str | None], features: np.ndarray) -> list[Prediction]:
        """For images that are embedded already."""
        batches = (self.probabilities(features[start : start + _BATCH]) for start in range(0, len(paths), _BATCH))
        best = ((self.class_names[row.argmax()], float(row.max())) for batch in batches for row in batch)
        return [Prediction(path, *guess) for path, guess in zip(paths, best, strict=True)]

    @torch.no_grad()
    def probabilities(self, features: ArrayLike) -> np.ndarray:
        """(n, K) for embeddings (n, D) from the same backbone. This needs no image tower."""
        vectors, dim = np.asarray(features), self._origin.text.shape[1]
        if vectors.shape[1:] != (dim,):
            raise InputError(f"The classifier takes embeddings of shape (n, {dim}), not {vectors.shape}.")
        unit = normalize(torch.tensor(unit_rows(vectors, "features"), device=self._device).float(), dim=-1)
        return self._head.logits(unit).softmax(dim=-1).cpu().numpy()

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a safetensors file. One that is already at `path` is replaced only by a complete one."""
        tensors, facts = self._head.stored()
        named = {f"head.{name}": tensor.detach().cpu().contiguous().clone() for name, tensor in tensors.items()}
        metadata = {
            "format": FORMAT,
            "version": str(VERSION),
            "class_names": json.dumps(self.class_names),
            "backbone": self.backbone or "",
            "template": self._origin.template or "",
            "precision": self._settings.precision,
            "head": self._head.kind,
            "facts": json.dumps(facts),
        }
        content = safetensors.torch.save(named | {"text": torch.tensor(self._origin.text)}, metadata)
        write_whole(absolute(path), content)

    @classmethod
    def load(cls, path: str | os.PathLike[str], *, backbone: str | None = None, device: str = "auto") -> Self:
        """Read what `save` wrote, or an export's folder. `backbone` is for a model that has moved or has no name."""
        chosen, path = choose_device(device), absolute(path)
        try:
            path = path / MODEL_NAME if path.is_dir() else path
            with safe_open(path, framework="pt") as file:
                metadata = file.metadata() or {}
                _check_format(path, metadata)
                tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118 (no dict)
        except (OSError, SafetensorError) as error:
            raise InputError(f"Cannot read a classifier from {path}: {error}") from None
        try:
            text, names = tensors.pop("text").numpy(), json.loads(metadata["class_names"])
            origin = _origin(text, names, metadata["backbone"] or None, metadata["template"] or None)
            given = {"backbone": backbone, "device": device, "precision": metadata["precision"]}
            settings = override(BankSettings(), given)
            head = HEADS[metadata["head"]].restored(
                {name.removeprefix("head."): tensor.to(chosen) for name, tensor in tensors.items()},
                json.loads(metadata["facts"]),
                lambda: load_backbone(_checked(origin, settings), device, settings.precision),
            )
            classifier = cls(head, origin, settings)
            probe = classifier.probabilities(text[:1])
        except AplError:
            raise
        except (LookupError, TypeError, ValueError, RuntimeError) as error:
            raise InputError(f"{path} is damaged: {error!r}.") from None
        if probe.shape != (1, len(names)) or not np.isfinite(probe).all():
            raise InputError(f"{path} is damaged: it does not give a probability for each of its classes.")
        return classifier

    @cached_property
    def _checked_backbone(self) -> str:
        return _checked(self._origin, self._settings)


def _origin(text: np.ndarray, names: Sequence[str], backbone: str | None, template: str | None) -> Bank:
    return Bank(pool=text[:0], text=text, class_names=tuple(names), backbone=backbone, template=template)


def _checked(origin: Bank, settings: BankSettings) -> str:
    """The backbone's name, once it is known to be the model that the classifier was trained on."""
    name = backbone_name(origin, settings.backbone)
    if name is None:
        raise InputError("This classifier's embeddings came without a backbone's name. Give `backbone` (--backbone).")
    with open_vectors(name, settings) as vectors:
        check_origin(origin, name, vectors.of_classes)
    return name


def _check_format(path: object, metadata: dict[str, str]) -> None:
    if metadata.get("format") != FORMAT:
        raise InputError(f"{path} is a safetensors file, but not a classifier from `apl export` or `Classifier.save`.")
    if metadata.get("version") != str(VERSION):
        raise InputError(f"{path} has format version {metadata.get('version')}, which needs a later apl-gym.")
    if metadata.get("head") not in HEADS:
        raise InputError(f"{path} holds a classifier of the kind {metadata.get('head')!r}, which is not known here.")
