"""Where the words and the context vectors of each class's texts stand."""

from dataclasses import dataclass, field, fields
from functools import cached_property
from typing import Any, Self

from torch import Tensor

from apl_gym.backbones.base import Backbone
from apl_gym.backbones.packing import Chunk
from apl_gym.classifier import TextClassifier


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
        return fits and max(map(max, self.symbols)) < len(tower.tokens) and max(map(len, self.symbols)) <= tower.room

    def saved(self) -> dict[str, Any]:
        """All but the backbone, as JSON can hold it."""
        return {part.name: getattr(self, part.name) for part in fields(self) if part.metadata.get("saved", True)}

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self
