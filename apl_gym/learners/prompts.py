"""Where the words and the context vectors of each class's texts stand.

Learned prompts: a classifier that needs only its backbone, and can be saved.
"""

import json
from dataclasses import dataclass, field, fields
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import Any, Self

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from apl_gym.backbones.base import Backbone
from apl_gym.backbones.loading import load_backbone
from apl_gym.backbones.text_tower import Chunk
from apl_gym.core.classes import TextClassifier
from apl_gym.core.learner import TextHead
from apl_gym.errors import InputError


@dataclass(frozen=True, kw_only=True, eq=False)
class Layout:
    """All of the prompts but the context's values."""

    backbone: Backbone = field(metadata={"saved": False})
    class_names: list[str]
    symbols: list[list[int]]  # for each text: token ids, and ~i for context vector i
    counts: list[int]  # texts for each class
    combine: str
    logit_scale: float

    @cached_property
    def _chunks(self) -> list[Chunk]:
        return self.backbone.text_tower.prepare(self.symbols)

    def classifier(self, context: Tensor) -> TextClassifier:
        """One pass through the text tower."""
        embeddings = self.backbone.text_tower(self._chunks, context)
        return TextClassifier(embeddings, self.counts, self.logit_scale, self.combine)

    @cached_property
    def contexts_at_once(self) -> int:
        """How many contexts `classifiers` should be given, to fill the tower's chunk."""
        return max(1, self.backbone.text_tower.chunk_rows // sum(len(chunk.symbols) for chunk in self._chunks))

    @cached_property
    def _copies(self) -> dict[int, list[Chunk]]:
        return {1: self._chunks}

    def classifiers(self, contexts: Tensor) -> list[TextClassifier]:
        """One for each of the contexts (n, vectors, width), in one pass."""
        tower, (count, vectors, _) = self.backbone.text_tower, contexts.shape
        if count not in self._copies:
            self._copies[count] = tower.prepare(
                [
                    [symbol - copy * vectors * (symbol < 0) for symbol in text]
                    for copy in range(count)
                    for text in self.symbols
                ]
            )
        embeddings = tower(self._copies[count], contexts.flatten(0, 1)).split(len(self.symbols))
        return [TextClassifier(each, self.counts, self.logit_scale, self.combine) for each in embeddings]

    def can_take(self, context: Tensor, dim: int) -> bool:
        """Whether the backbone has the sizes of the one with which saved prompts were learned."""
        tower = self.backbone.text_tower
        fits = (tower.width, self.backbone.dim) == (context.shape[1], dim)
        return fits and max(map(max, self.symbols)) < len(tower.tokens) and max(map(len, self.symbols)) <= tower.max_symbols

    def saved(self) -> dict[str, Any]:
        """All but the backbone, as JSON can hold it."""
        return {part.name: getattr(self, part.name) for part in fields(self) if part.metadata.get("saved", True)}

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self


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
