"""Learned prompts: a classifier that needs only its backbone, and can be saved."""

import json
from os import PathLike
from pathlib import Path
from typing import Any, Self

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from apl_gym.backbones import load_backbone
from apl_gym.errors import InputError
from apl_gym.heads import TextHead
from apl_gym.learners.layout import Layout as Layout

_FORMAT, _VERSION = "apl-gym prompts", 1
_LEAST_COSINE = 0.98  # allows for another precision


class Prompts:
    """`env.unwrapped.learner.prompts`, after `coop` has been trained."""

    def __init__(self, layout: Layout, context: Tensor) -> None:
        self._layout = layout
        self.context = context.detach()  # (vectors, width)
        self.class_names = tuple(layout.class_names)
        self._classifier = layout.classifier(self.context)

    def logits(self, features: Any) -> Tensor:
        """(n, K) for unit image embeddings (n, D) from the same backbone."""
        return self._classifier.logits(torch.as_tensor(features, dtype=torch.float32, device=self.context.device))

    def head(self) -> TextHead:
        """The class embeddings that these prompts give."""
        return TextHead.of(self._classifier)

    def gives(self, check: Tensor) -> bool:
        """Whether the first class's weights are these, as they are only with the right backbone."""
        return bool(torch.cosine_similarity(self._classifier.weights[0].cpu(), check.cpu(), dim=0) > _LEAST_COSINE)

    def save(self, path: str | PathLike[str]) -> None:
        """Write a safetensors file."""
        layout = self._layout
        metadata = {
            "format": _FORMAT,
            "version": str(_VERSION),
            "backbone": layout.backbone.name,
            "precision": layout.backbone.precision,
            "layout": json.dumps(layout.saved()),
        }
        try:
            tensors = {"context": self.context, "check": self._classifier.weights[0]}
            save_file(
                {name: tensor.cpu().clone() for name, tensor in tensors.items()}, Path(path).expanduser(), metadata
            )
        except (OSError, SafetensorError) as error:
            raise InputError(f"Cannot write prompts to {path}: {error}") from None

    @classmethod
    def load(cls, path: str | PathLike[str], *, backbone: str | None = None, device: str = "auto") -> Self:
        """Read what `save` wrote. `backbone` is for a model whose folder has moved."""
        try:
            with safe_open(Path(path).expanduser(), framework="pt") as file:
                metadata = file.metadata() or {}
                if metadata.get("format") != _FORMAT:
                    raise InputError(f"{path} is a safetensors file, but holds no prompts.")
                if metadata["version"] != str(_VERSION):
                    raise InputError(f"{path} has format version {metadata['version']}, which needs a later apl-gym.")
                context, check = file.get_tensor("context"), file.get_tensor("check")
        except (OSError, SafetensorError) as error:
            raise InputError(f"Cannot read prompts from {path}: {error}") from None
        model = load_backbone(backbone or metadata["backbone"], device, metadata["precision"])
        layout = Layout(backbone=model, **json.loads(metadata["layout"]))
        if layout.can_take(context, len(check)) and (prompts := cls(layout, context.to(model.device))).gives(check):
            return prompts
        raise InputError(
            f"The prompts in {path} were learned with {metadata['backbone']!r}, and {model.name!r} is not that model "
            "as it was then."
        )
