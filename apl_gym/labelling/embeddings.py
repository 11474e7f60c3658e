"""The embeddings of a labelling project's images and classes, also while the images are still being embedded."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from apl_gym.bank.bank import Bank, backbone_name
from apl_gym.bank.stream import EmbeddingStream
from apl_gym.bank.unlabelled import ImageCollection
from apl_gym.bank.vectors import EmbeddingCache, open_embedding_cache
from apl_gym.config.env_settings import EnvSettings
from apl_gym.core.classes import Classes
from apl_gym.core.pool import Pool
from apl_gym.data.class_names import plain_names
from apl_gym.data.source import DEFAULT_TEMPLATE
from apl_gym.errors import AplError, InputError
from apl_gym.utils.devices import choose_device
from apl_gym.utils.text import first_few, folded

# Every fourth image is one without an answer, so that a large import does not hold up the first batch.
_KNOWN_PER_OTHER = 3


class _Images(NamedTuple):
    """The embedded images: a bank, their rows in the collection, and the bank's row for each of the collection's."""

    bank: Bank
    rows: np.ndarray
    bank_rows: np.ndarray


class Embeddings:
    """The embeddings of a project's images and classes.

    A folder's images are all embedded when they are first needed, unless `embed_in_background` is called before that.

    Args:
        collection: The images.
        given: Their bank, if they came as embeddings.
        settings: They name the backbone, the template and the views.

    Attributes:
        stream: The background work, if there is any.
    """

    def __init__(self, collection: ImageCollection, given: Bank | None, settings: EnvSettings) -> None:
        self.collection, self._given, self._settings = collection, given, settings
        self.is_from_folder = given is None
        self._backbone = settings.backbone if given is None else backbone_name(given, settings.backbone)
        self._template = settings.template or (given.template if given else None)
        self._device = choose_device(settings.device)
        self._classes: Classes | None = None
        self._origin = given  # every later embedding must come from the model that made the first
        self._images: _Images | None = None
        self._pool: Pool | None = None
        self.stream: EmbeddingStream | None = None

    @property
    def total(self) -> int:
        """The number of images, less those that have turned out to be unreadable."""
        return len(self.collection.names) - (len(self.stream.unreadable) if self.stream else 0)

    @property
    def ready(self) -> int:
        """How many images are embedded so far. Without background work, all count as that."""
        return int(np.count_nonzero(self.stream.is_ready)) if self.stream else self.total

    def embed_in_background(self, seed: int, known: Sequence[int], on_unreadable: Callable[[list[str]], None]) -> None:
        """Begin to embed a folder's images in a random order, so that those which are done are a sample of all.

        Args:
            seed: Fixes the order.
            known: The collection's rows that were answered or asked, which come first.
            on_unreadable: It is told the ids of the images that turn out to be unreadable.
        """
        if self.is_from_folder:
            order = np.random.default_rng(seed).permutation(len(self.collection.names))
            is_known = np.isin(order, known)
            turns = np.where(is_known, np.cumsum(is_known) / _KNOWN_PER_OTHER, np.cumsum(~is_known))
            order = order[np.argsort(turns, kind="stable")]
            self.stream = EmbeddingStream(self.collection, order, self._open_cache, self._settings, on_unreadable)

    def wait(self, count: int | None = None, besides: Sequence[int] = ()) -> None:
        """Wait for the background work.

        Args:
            count: How many images are enough; by default only all are. With a count, one will do once the work ends.
            besides: The collection's rows that do not count.

        Raises:
            AplError: If the work has stopped short of that.
        """
        if not (stream := self.stream):
            return
        counts = np.ones(len(stream.is_ready), bool)
        counts[list(besides)] = False
        if stream.wait(lambda is_ready: count is not None and int((is_ready & counts).sum()) >= count):
            return
        if stream.failure and not (count and (stream.is_ready & counts).any()):
            raise AplError(stream.failure)
        self.check_readable()

    def check_readable(self) -> None:
        """Raise an `InputError` if every image has turned out to be unreadable."""
        if not self.total:
            raise InputError(f"{self.collection.root} has no images that can be read.")

    def close(self) -> None:
        """Stop the background work."""
        if self.stream:
            self.stream.close()

    def take(self) -> np.ndarray:
        """Let `pool` use the images that are embedded by now, and return their rows in the collection, ascending."""
        if self._images is None or len(self._images.rows) != self.ready:
            self._images, self._pool = self._embedded_images(), None
        return self._images.rows

    def classes(self, names: Sequence[str]) -> Classes:
        """Embed class names. The latest result is reused while the names stay the same."""
        classes = self._classes
        if classes is None or classes.names != tuple(names):
            self._classes = classes = Classes.of(self._text_bank(tuple(names)), self._settings, self._device)
        return classes

    def pool(self, names: Sequence[str], rows: np.ndarray) -> Pool:
        """Make a pool of these classes whose id i is the collection's row `rows[i]`, which `take` must have given."""
        bank, _, bank_rows = self._taken
        if self._pool is None or self._pool.classes.names != tuple(names):
            self._pool = Pool(bank, self.classes(names))
        return self._pool.reordered(bank_rows[rows])

    def features(self) -> np.ndarray:
        """Return the image embeddings by the collection's rows, shape `(N, D)`. Those still to come are zero."""
        bank, _, bank_rows = self._taken
        if self.stream:
            return self.stream.arrays["pool"]
        return bank.pool[bank_rows] if self._given else bank.pool

    @property
    def _taken(self) -> _Images:
        self._images = self._images or self._embedded_images()
        return self._images

    def _embedded_images(self) -> _Images:
        rows = np.arange(n_images := len(self.collection.names))
        if self._given is not None:
            return _Images(self._given, rows, np.array(self.collection.bank_rows()))
        if self.stream:
            self.wait(1)
            rows = np.flatnonzero(self.stream.is_ready)
            arrays = {name: some if len(rows) == n_images else some[rows] for name, some in self.stream.arrays.items()}
        else:
            with self._open_cache() as vectors:
                arrays = self.collection.embed(vectors, self._settings)
        bank = Bank(
            pool=arrays["pool"],
            pool_views=arrays.get("pool_views"),
            pool_train_views=arrays.get("pool_train_views"),
            text=arrays["pool"][:0],
            class_names=(),
        )
        bank_rows = np.full(n_images, len(rows))  # out of range, so that no image gets another's embedding
        bank_rows[rows] = np.arange(len(rows))
        return _Images(bank, rows, bank_rows)

    @contextlib.contextmanager
    def _open_cache(self) -> Iterator[EmbeddingCache]:
        name, empty = str(self._backbone), np.zeros((0, 0))
        with open_embedding_cache(name, self._settings, self._origin) as vectors:
            self._origin = self._origin or Bank(
                pool=empty, text=empty, class_names=(), backbone=name, weights_digest=vectors.weights_digest
            )
            yield vectors

    def _text_bank(self, names: tuple[str, ...]) -> Bank:
        """Make a bank whose class embeddings are those of `names`, reusing those that came with the images."""
        given, template = self._given, self._template or DEFAULT_TEMPLATE
        words = plain_names(names)
        if given is None:
            with self._open_cache() as vectors:
                text, scale = vectors.of_classes(template, words), vectors.logit_scale()
            return Bank(
                pool=text[:0],
                text=text,
                class_names=names,
                backbone=self._backbone,
                weights_digest=vectors.weights_digest,
                template=template,
                plain_words=True,
                logit_scale=scale,
                pixel_scale=self.collection.scale.text,
            )
        is_renewed = self._settings.template is not None and given.lacks_plain_words
        same_template = self._template == given.template and not is_renewed
        known = dict(zip(map(folded, given.class_names), given.text, strict=True)) if same_template else {}
        if new := {folded(name): said for name, said in zip(names, words, strict=True) if folded(name) not in known}:
            known |= zip(new, self._embed_new_classes(given, template, list(new.values())), strict=True)
        text = np.array([known[folded(name)] for name in names], np.float32)
        is_plain = not (same_template and given.lacks_plain_words)
        return dataclasses.replace(given, text=text, class_names=names, template=self._template, plain_words=is_plain)

    def _embed_new_classes(self, given: Bank, template: str, names: list[str]) -> np.ndarray:
        """Embed classes that an embedding file lacks, with the backbone that made the file."""
        if self._backbone is None:
            raise InputError(
                f"{given.name} has no class embedding for {first_few([repr(name) for name in names], 3)} in "
                f"{template!r}, and does not name the backbone that could make one. Give `backbone` (--backbone)."
            )
        with self._open_cache() as vectors:
            text = vectors.of_classes(template, names)
        if text.shape[1] != (dim := given.text.shape[1]):
            raise InputError(f"{self._backbone} gives {text.shape[1]} dimensions, but {given.name} has {dim}.")
        return text
