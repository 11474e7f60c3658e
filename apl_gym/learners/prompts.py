"""Learned prompts: where their context vectors stand, the classifier that they give, and their file."""

import json
from dataclasses import dataclass, replace
from functools import cache, cached_property
from itertools import islice
from numbers import Integral
from os import PathLike
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from apl_gym.backbones.base import Backbone
from apl_gym.backbones.identity import may_be_converted
from apl_gym.backbones.loading import load_backbone
from apl_gym.backbones.text_tower import Chunk
from apl_gym.core.classes import TextClassifier
from apl_gym.core.learner import TextHead
from apl_gym.errors import AplError, InputError, unknown_name
from apl_gym.utils.tensor_files import TensorFormat, load_tensors, save_tensors

FORMAT = TensorFormat("apl-gym prompts", 1, "saved prompts")
_LEAST_COSINE = 0.999  # allows for another precision
_VECTORS_AT_ONCE = 256  # whose distances to the whole vocabulary are held in memory


@dataclass(frozen=True, kw_only=True, eq=False)
class PromptLayout:
    """The tokens and context slots of each class's texts: all of the prompts but the context's values."""

    backbone: Backbone
    class_names: list[str]
    symbols: list[list[int]]  # for each text: token ids, and ~i for context vector i
    counts: list[int]  # texts for each class
    combine: str
    logit_scale: float

    @cached_property
    def _chunks(self) -> list[Chunk]:
        return self.backbone.text_tower.prepare(self.symbols)

    def classifier(self, context: Tensor) -> TextClassifier:
        """Return the classifier for a context `(vectors, width)`, in one pass through the text encoder."""
        embeddings = self.backbone.text_tower(self._chunks, context)
        return TextClassifier(embeddings, self.counts, self.logit_scale, self.combine)

    @cached_property
    def contexts_per_pass(self) -> int:
        """The number of contexts that `classifiers` should be given, to fill one of the text encoder's chunks."""
        return max(1, self.backbone.text_tower.chunk_rows // sum(len(chunk.symbols) for chunk in self._chunks))

    @cached_property
    def _copies(self) -> dict[int, list[Chunk]]:
        return {1: self._chunks}

    def classifiers(self, contexts: Tensor) -> list[TextClassifier]:
        """Return a classifier for each of the contexts `(n, vectors, width)`, in one pass."""
        tower, (count, vectors, _) = self.backbone.text_tower, contexts.shape
        if count not in self._copies:
            shifted = [_shifted(text, copy * vectors) for copy in range(count) for text in self.symbols]
            self._copies[count] = tower.prepare(shifted)
        embeddings = tower(self._copies[count], contexts.flatten(0, 1)).split(len(self.symbols))
        return [TextClassifier(each, self.counts, self.logit_scale, self.combine) for each in embeddings]

    def ensemble(self, count: int, vectors: int) -> Self:
        """Return the layout in which a class has its texts once for each of `count` contexts of `vectors` vectors."""
        texts = iter(self.symbols)
        by_class = [list(islice(texts, size)) for size in self.counts]
        symbols = [_shifted(text, copy * vectors) for own in by_class for copy in range(count) for text in own]
        return replace(self, symbols=symbols, counts=[count * size for size in self.counts])

    def reproduces(self, context: Tensor, check: Tensor) -> bool:
        """Say whether a saved context still gives `check` as the first class's weights, as only its own model does."""
        tower = self.backbone.text_tower
        has_same_sizes = (
            (tower.width, self.backbone.dim) == (context.shape[1], len(check))
            and max(map(max, self.symbols)) < len(tower.tokens)
            and max(map(len, self.symbols)) <= tower.max_symbols
        )
        if not has_same_sizes:
            return False
        first_class = replace(self, symbols=self.symbols[: self.counts[0]], counts=self.counts[:1])
        weights = first_class.classifier(context).weights[0]
        return bool(torch.cosine_similarity(weights.cpu(), check.cpu(), dim=0) > _LEAST_COSINE)

    def context_places(self) -> dict[int, tuple[int | None, int]]:
        """Map each context vector to its class, or None if classes share it, and its position in its context."""
        places: dict[int, tuple[int | None, int]] = {}
        labels = (label for label, count in enumerate(self.counts) for _ in range(count))
        for label, text in zip(labels, self.symbols, strict=True):
            for position, vector in enumerate(~symbol for symbol in text if symbol < 0):
                is_shared = vector in places and places[vector][0] != label
                places[vector] = (None if is_shared else label, position)
        return places

    def to_metadata(self) -> dict[str, Any]:
        """Return every field but the backbone, in a form that JSON can hold."""
        return {
            "class_names": self.class_names,
            "symbols": self.symbols,
            "counts": self.counts,
            "combine": self.combine,
            "logit_scale": self.logit_scale,
        }

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self


class NearestWords(NamedTuple):
    """The vocabulary's nearest words to one context vector. `print` shows it as one line.

    Attributes:
        vector: The vector's row in `Prompts.context`.
        class_name: The class that owns the vector, or None if all classes share it.
        position: The vector's position in its context, from 0.
        words: The nearest tokens' texts, the nearest first. A token may be only a piece of a word, and one that
            has no visible text, such as SigLIP's lone space, is shown as `<token 262>`.
        distances: The Euclidean distance from the vector to each of those tokens' embeddings.
    """

    vector: int
    class_name: str | None
    position: int
    words: tuple[str, ...]
    distances: tuple[float, ...]

    def __str__(self) -> str:
        nearest = (f"{word} ({distance:.4f})" for word, distance in zip(self.words, self.distances, strict=True))
        return f"{self.class_name or 'all classes'}, position {self.position}: {', '.join(nearest)}"


class Prompts:
    """Learned prompts: a classifier that needs only its backbone, and can be saved.

    Get them from `env.unwrapped.learner.prompts` once `coop`, `distilled`, `upl` or `upl_star` has been trained, or
    from `load`.

    Attributes:
        context: The learned vectors, shape `(vectors, width)`, where width is that of the token embeddings.
        class_names: The classes, in the order of the logits.
    """

    def __init__(self, layout: PromptLayout, context: Tensor) -> None:
        self._layout = layout
        self.context = context.detach()
        self.class_names = tuple(layout.class_names)
        self._classifier = layout.classifier(self.context)

    def logits(self, features: Any) -> Tensor:
        """Classify image embeddings.

        Args:
            features: Unit-length embeddings from the same backbone, as an array or tensor of shape `(n, D)`.

        Returns:
            Logits, shape `(n, K)`.
        """
        return self._classifier.logits(torch.as_tensor(features, dtype=torch.float32, device=self.context.device))

    def nearest_words(self, count: int = 5, *, class_name: str | None = None) -> list[NearestWords]:
        """Find the words whose token embeddings lie nearest to each context vector, as CoOp's paper does.

        The vectors are continuous, so the words are only a hint: trained vectors often stay nearest to the words
        that they started from, and random ones are near no word at all.

        Args:
            count: The number of words for each vector.
            class_name: Only the vectors in this class's prompts. By default, all.

        Returns:
            An entry for each vector, in the order of `context`.

        Raises:
            InputError: If `count` is not a positive integer, or there is no such class.
        """
        if isinstance(count, bool) or not isinstance(count, Integral) or count < 1:
            raise InputError(f"`count` is the number of words for each vector, so it cannot be {count!r}.")
        if class_name is not None and class_name not in self.class_names:
            raise unknown_name("class", str(class_name), self.class_names)
        places = [
            (vector, None if label is None else self.class_names[label], position)
            for vector, (label, position) in sorted(self._layout.context_places().items())
            if class_name is None or label is None or self.class_names[label] == class_name
        ]
        tower = self._layout.backbone.text_tower
        vectors = self.context[[vector for vector, _, _ in places]]
        tokens, distances = _nearest_rows(vectors, tower.tokens, min(int(count), len(tower.tokens)))
        word = cache(tower.vocabulary.word)
        return [
            NearestWords(*place, tuple(map(word, some_tokens)), tuple(some_distances))
            for place, some_tokens, some_distances in zip(places, tokens.tolist(), distances.tolist(), strict=True)
        ]

    def head(self) -> TextHead:
        """Return the class embeddings that these prompts give, which classify without the backbone."""
        return TextHead.of(self._classifier)

    def save(self, path: str | PathLike[str]) -> None:
        """Write the prompts to a safetensors file.

        Args:
            path: The file. An existing one is replaced only by a complete one, and missing folders are created.

        Raises:
            InputError: If the file cannot be written.
        """
        backbone, layout = self._layout.backbone, json.dumps(self._layout.to_metadata())
        tensors = {"context": self.context, "check": self._classifier.weights[0]}
        metadata = {"backbone": backbone.name, "precision": backbone.precision, "layout": layout}
        save_tensors(path, FORMAT, tensors, metadata | {"weights_digest": backbone.identity.weights})

    @classmethod
    def load(cls, path: str | PathLike[str], *, backbone: str | None = None, device: str = "auto") -> Self:
        """Read prompts that `save` wrote, and load their backbone.

        Args:
            path: The file.
            backbone: Where the model is now, if it was a folder that has moved.
            device: "auto", or a torch device.

        Returns:
            The prompts.

        Raises:
            InputError: If the file holds no prompts, or the backbone is not the one that they were learned with.
            BackboneError: If the backbone cannot be loaded.
        """
        tensors, metadata = load_tensors(path, FORMAT)
        try:
            learned_with = metadata["backbone"]
            model = load_backbone(backbone or learned_with, device, metadata["precision"])
            layout = PromptLayout(backbone=model, **json.loads(metadata["layout"]))
            context = tensors["context"].to(model.device)
            now = model.identity.weights
            then = metadata.get("weights_digest", now)
            is_same_model = (then == now or may_be_converted(then, now)) and layout.reproduces(
                context, tensors["check"]
            )
        except AplError:
            raise
        except (LookupError, TypeError, ValueError, RuntimeError) as error:
            raise InputError(f"{path} is damaged: {error!r}.") from None
        if not is_same_model:
            raise InputError(
                f"The prompts in {path} were learned with {learned_with!r}, and {model.name!r} is not that model "
                "as it was then."
            )
        return cls(layout, context)


def _shifted(text: list[int], by: int) -> list[int]:
    """Return a text whose context vectors are those `by` rows further on."""
    return [symbol - by * (symbol < 0) for symbol in text]


@torch.no_grad()
def _nearest_rows(vectors: Tensor, table: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Return the indices and distances, both `(n, count)`, of each vector's nearest rows in `table`."""
    indices, distances = [], []
    for batch in vectors.split(_VECTORS_AT_ONCE):
        nearest = torch.cdist(batch, table).topk(count, largest=False).indices
        # `cdist` expands the square, which loses the digits of a small distance.
        exact, order = (table[nearest] - batch[:, None]).norm(dim=-1).sort(stable=True)
        indices.append(nearest.gather(1, order))
        distances.append(exact)
    return torch.cat(indices), torch.cat(distances)
