"""The pool of images as a learner sees it: embeddings by pool id, and the classes, but no labels."""

import copy
import warnings
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, NamedTuple, Self, get_args

import numpy as np
import torch
from PIL.Image import Image
from torch import Tensor
from torch.nn.functional import normalize

from apl_gym.bank import memmap
from apl_gym.bank.bank import Bank
from apl_gym.bank.scan import read_known
from apl_gym.core.alignment import alignment
from apl_gym.core.classes import Classes
from apl_gym.errors import InputError, unknown_name
from apl_gym.utils.arrays import in_blocks

MIN_NORM = 1e-2  # an embedding this near the pool's mean has no reliable direction from it

_RESIDENT_BYTES = {"cpu": 512 << 20, "mps": 512 << 20, "cuda": 4 << 30}  # larger arrays are converted in batches
_BATCH_VECTORS = {"cpu": 4096, "cuda": 65_536}
_PIECE_VALUES = 1 << 19  # few enough to stay in the cache from being read to being scaled
_BATCH_INPUTS = 64  # images whose pixels or local features are read at once

Input = Literal["embeddings", "local_features", "images"]
"""The forms in which a classifier can take its images. `Learner.reads` gives their shapes."""


class Samples(NamedTuple):
    """Embeddings with their zero-shot probabilities, which never change and so need computing only once."""

    features: Tensor  # (..., D)
    zero_shot: Tensor  # (..., K)


class BankSamples(Samples):
    """Samples that can also be read in another form, for a classifier that takes more than embeddings."""

    _images: np.ndarray
    _read: Callable[[np.ndarray, Input], Tensor]

    @classmethod
    def of(cls, samples: Iterable[Tensor], images: np.ndarray, read: Callable[[np.ndarray, Input], Tensor]) -> Self:
        """Join samples with their images' numbers, for some of which `read` gives a row for each embedding."""
        joined = cls(*samples)
        joined._images, joined._read = images, read
        return joined

    def inputs(self, form: Input) -> Iterator[Tensor]:
        """Yield the samples in a form, a few images at a time."""
        return (self._read(some, form) for some in in_blocks(self._images, _BATCH_INPUTS))

    def flattened(self) -> Self:
        """Return samples of shape `(n, L, …)` with a row for each view."""
        return self.of((part.flatten(0, 1) for part in self), self._images, self._read)


class Pool:
    """The images of an episode, without their labels. A learner has it as `self.pool`.

    Pool ids run from 0 to `size - 1`, in an order that the episode's seed shuffles. Embeddings are returned as new
    fp32 tensors of unit length, on `device`.

    Attributes:
        size: The number of images, N.
        dim: The width of the embeddings, D.
        device: The torch device of every tensor.
        classes: The K classes. `classes.names` are their names, `classes.text` their text embeddings `(K, D)`, and
            `classes.zero_shot.logits(features)` gives zero-shot logits `(n, K)`.
        is_drawn: Whether these images were drawn for one episode, and are not simply the bank's.
    """

    def __init__(self, bank: Bank, classes: Classes) -> None:
        self.classes = classes
        self.device = classes.text.device
        self.size, self.dim = bank.pool.shape
        self._features = Vectors(bank, "pool", classes)
        self._views = None if bank.pool_views is None else Vectors(bank, "pool_views", classes)
        self._train_views = None if bank.pool_train_views is None else Vectors(bank, "pool_train_views", classes)
        self._rows = np.arange(self.size)
        self._partners, self._mix = self._rows, np.zeros(self.size, np.float32)  # what makes an image a near copy
        self._own_mean: Tensor | None = None
        self.is_drawn = False

    def drawn(self, rows: np.ndarray, partners: np.ndarray, mix: np.ndarray) -> Self:
        """Return a pool of other images from the same bank, with a `mean` of its own.

        An image is unit((1 − mix) · its row + mix · its partner), and so is each of its views.

        Args:
            rows: The bank row of each id, shape `(n,)`. Rows may be left out or repeated.
            partners: The bank row that is mixed into each, shape `(n,)`.
            mix: The partner's share, shape `(n,)`. It is 0 except for near copies.

        Returns:
            A pool that shares its embeddings with this one.
        """
        pool = copy.copy(self)
        pool._rows, pool._partners, pool._mix, pool.size = rows, partners, mix.astype(np.float32), len(rows)
        sums = [pool.features(ids).sum(dim=0) for ids in self._features.split(np.arange(len(rows)))]
        pool._own_mean, pool.is_drawn = torch.stack(sums).sum(dim=0) / len(rows), True
        return pool

    def reordered(self, rows: np.ndarray) -> Self:
        """Return the bank's pool with other ids. Its `mean` is that of all the bank's images.

        Args:
            rows: The bank row of each new id, shape `(n,)`. Rows may be left out.

        Returns:
            A pool that shares its embeddings with this one.
        """
        pool = copy.copy(self)
        pool._rows, pool._partners, pool._mix, pool.size = rows, rows, np.zeros(len(rows), np.float32), len(rows)
        pool._own_mean, pool.is_drawn = None, False
        return pool

    @property
    def mean(self) -> Tensor:
        """The mean of all the embeddings, shape `(D,)`."""
        return self._features.mean if self._own_mean is None else self._own_mean

    @property
    def alignment(self) -> float:
        """How well the class names fit the bank's images, from 0 to 1, as far as that shows without labels."""
        return self._features.alignment

    def features(self, ids: np.ndarray) -> Tensor:
        """Look up embeddings.

        Args:
            ids: Pool ids, shape `(n,)`.

        Returns:
            Their embeddings, shape `(n, D)`.
        """
        return self._read(self._features, ids)

    def samples(self, ids: np.ndarray) -> Samples:
        """Look up embeddings with their zero-shot probabilities, which are cached.

        Args:
            ids: Pool ids, shape `(n,)`.

        Returns:
            The pair `features`, shape `(n, D)`, and `zero_shot`, shape `(n, K)`.
        """
        return BankSamples.of(self._read_samples(self._features, ids), ids, self.inputs)

    def inputs(self, ids: np.ndarray, form: Input) -> Tensor:
        """Look up images in the form that a learner's `logits` takes.

        Args:
            ids: Pool ids, shape `(n,)`.
            form: The learner's `reads`.

        Returns:
            Embeddings `(n, D)`, each embedding followed by its local features `(n, 1 + M, D)`, or the backbone's input
                `(n, 3, H, W)`.

        Raises:
            InputError: If the bank lacks that form, since the learner did not declare it.
        """
        return self._read(self._features, ids, form)

    def images(self, ids: np.ndarray) -> list[Image]:
        """Read images from their files, for a learner that `needs` "images". A near copy gives its original.

        Args:
            ids: Pool ids, shape `(n,)`.

        Returns:
            Upright RGB images, at their own size.

        Raises:
            InputError: If the bank has no images, or a file has gone or changed.
        """
        return self._features.images(self._rows[ids])

    def teacher_logits(self, ids: np.ndarray) -> Tensor:
        """Look up other backbones' zero-shot logits, for a learner that `needs` "teachers".

        Args:
            ids: Pool ids, shape `(n,)`. A near copy has its original's logits.

        Returns:
            Shape `(n, T, K)`, in the order of the bank's `teachers`.

        Raises:
            InputError: If the bank has no teachers.
        """
        logits = self._features.extra("teacher_logits")[self._rows[ids]]
        return torch.tensor(logits, dtype=torch.float32, device=self.device)

    def views(self, ids: np.ndarray) -> Tensor:
        """Look up the embeddings of the augmented views that self-training uses.

        Args:
            ids: Pool ids, shape `(n,)`.

        Returns:
            Shape `(n, L, D)`. If the bank has no views, the image's own embedding is the only one.
        """
        return self._views_or_plain(self._views, ids)

    def train_views(self, ids: np.ndarray, form: Input = "embeddings") -> Tensor:
        """Look up the embeddings of the crops and flips to train on.

        Args:
            ids: Pool ids, shape `(n,)`.
            form: As for `inputs`. With "local_features", each view has the shape `(1 + M, D)`.

        Returns:
            Shape `(n, L, D)`. If the bank has no training views in that form, the image itself is the only one.
        """
        return self._views_or_plain(self._train_views, ids, form)

    def _views_or_plain(self, views: "Vectors | None", ids: np.ndarray, form: Input = "embeddings") -> Tensor:
        return (
            self._read(views, ids, form) if views is not None and views.has(form) else self.inputs(ids, form)[:, None]
        )

    def _read(self, vectors: "Vectors", ids: np.ndarray, form: Input = "embeddings") -> Tensor:
        inputs = vectors.inputs(self._rows[ids], form)
        if form != "images":
            self._mix_copies(inputs, vectors, ids, form)
        return inputs

    def _read_samples(self, vectors: "Vectors", ids: np.ndarray) -> Samples:
        samples = vectors.samples(self._rows[ids])
        if len(places := self._mix_copies(samples.features, vectors, ids)):
            samples.zero_shot[places] = self.classes.zero_shot.logits(samples.features[places]).softmax(dim=-1)
        return samples

    def _mix_copies(
        self, features: Tensor, vectors: "Vectors", ids: np.ndarray, form: Input = "embeddings"
    ) -> np.ndarray:
        """Turn the originals of near copies among `features` into the copies, in place, and return their positions."""
        mix = self._mix[ids]
        if len(places := np.flatnonzero(mix)):
            partners = vectors.inputs(self._partners[ids][places], form)
            shares = partners.new_tensor(mix[places]).view(-1, *[1] * (partners.ndim - 1))
            features[places] = normalize(features[places].lerp(partners, shares), dim=-1)
        return places

    def view_batches(
        self, ids: np.ndarray, *, with_plain: bool = False, form: Input = "embeddings"
    ) -> Iterator[BankSamples]:
        """Go through `views` a few thousand vectors at a time, so that a large pool fits in memory.

        Args:
            ids: Pool ids, shape `(n,)`.
            with_plain: Whether to put each image's own embedding before its views.
            form: The views count only if the bank has them in this form.

        Yields:
            Embeddings `(batch, L, D)` with their zero-shot probabilities `(batch, L, K)`.
        """
        arrays = [self._views] if self._views is not None and self._views.has(form) else []
        if with_plain or not arrays:
            arrays.insert(0, self._features)

        def joined(parts: Iterable[Tensor]) -> Tensor:
            shown = [part[:, None] if own is self._features else part for own, part in zip(arrays, parts, strict=True)]
            return shown[0] if len(shown) == 1 else torch.cat(shown, dim=1)

        def inputs(some: np.ndarray, form: Input) -> Tensor:
            return joined(self._read(vectors, some, form) for vectors in arrays).flatten(0, 1)

        for batch in arrays[-1].split(ids):
            parts = zip(*(self._read_samples(vectors, batch) for vectors in arrays), strict=True)
            yield BankSamples.of(map(joined, parts), batch, inputs)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self


def centre(features: Tensor, mean: Tensor) -> Tensor:
    """Return unit(f − mean): the direction of each embedding `(n, D)` from the pool's mean `(D,)`."""
    return normalize(features - mean, dim=-1, eps=MIN_NORM)


class Vectors:
    """One of a bank's arrays, read as unit fp32 tensors on a device. A large one is never copied whole.

    It holds the bank and the array's name, not the array, so that a pickled environment holds the bank once.
    """

    def __init__(self, bank: Bank, part: str, classes: Classes) -> None:
        self._bank = bank
        self._part = part
        self._classes = classes
        self.device = classes.text.device

    @property
    def _array(self) -> np.ndarray:
        return self._bank.arrays[self._part]

    def __len__(self) -> int:
        return len(self._array)

    @cached_property
    def _in_memory(self) -> "tuple[Tensor | _NormalisedView, Tensor] | None":
        """The embeddings and their zero-shot probabilities, if they fit. Only small arrays are copied."""
        array = self._array
        *leading, dim = array.shape
        if 4 * np.prod(leading) * (dim + len(self._classes)) > _RESIDENT_BYTES.get(self.device.type, 0):
            return None
        if self.device.type != "cpu" or 4 * array.size <= 2 * memmap.MAP_ABOVE_BYTES:
            return self._with_zero_shot(self._convert(array))
        features = torch.tensor(array).float()
        lengths = features.norm(dim=-1, keepdim=True).clamp_min(1e-12)  # as `normalize` has them
        return _NormalisedView(array, lengths), self._with_zero_shot(features.div_(lengths)).zero_shot

    def _convert(self, array: np.ndarray) -> Tensor:
        return normalize(torch.tensor(array, device=self.device).float(), dim=-1)

    def _with_zero_shot(self, features: Tensor) -> Samples:
        return Samples(features, self._classes.zero_shot.logits(features).softmax(dim=-1))

    def _index(self, rows: np.ndarray) -> Tensor:
        return torch.tensor(rows, dtype=torch.int64, device=self.device)

    def features(self, rows: np.ndarray) -> Tensor:
        """Return a copy of these rows."""
        if self._in_memory is None:
            return self._convert(self._array[rows])
        return self._in_memory[0].index_select(0, self._index(rows))

    def samples(self, rows: np.ndarray) -> Samples:
        """Return a copy of these rows, with their zero-shot probabilities."""
        if self._in_memory is None:
            return self._with_zero_shot(self.features(rows))
        index = self._index(rows)
        return Samples(*(part.index_select(0, index) for part in self._in_memory))

    def batches(self, rows: np.ndarray) -> Iterator[Samples]:
        """Yield these rows a few thousand vectors at a time, or one empty batch if there are none."""
        return (BankSamples.of(self.samples(batch), batch, self.inputs) for batch in self.split(rows))

    def has(self, form: Input) -> bool:
        """Say whether the bank has these images in a form."""
        return self._part + {"local_features": "_local", "images": "_files"}.get(form, "") in self._bank.arrays

    def inputs(self, rows: np.ndarray, form: Input) -> Tensor:
        """Return a copy of these rows in a form."""
        if form == "embeddings":
            return self.features(rows)
        if form not in get_args(Input):
            raise unknown_name("form of images", str(form), get_args(Input))
        # One image at a time, since photos at their own size, or a second copy of local features, would take gigabytes.
        read = self._pixels if form == "images" else self._local_features
        first = read(rows[0] if len(rows) else 0)
        inputs = first.new_empty(len(rows), *first.shape)
        for place, row in enumerate(rows):
            inputs[place] = read(row) if place else first
        return inputs

    def _pixels(self, row: int) -> Tensor:
        [image] = self.images(np.array([row]))
        return self._classes.backbone.preprocess(image).to(self.device)

    def _local_features(self, row: int) -> Tensor:
        [whole] = self.features(np.array([row]))
        return torch.cat([whole[..., None, :], self._convert(self.extra("local")[row])], dim=-2)

    def images(self, rows: np.ndarray) -> list[Image]:
        """Read these rows' files."""
        return [read_known(Path(path), bytes.fromhex(digest)) for path, digest in self.extra("files")[rows].tolist()]

    def extra(self, suffix: str) -> np.ndarray:
        """Return an array that the bank keeps beside this one, if the learner has declared that it needs it."""
        if (array := self._bank.arrays.get(name := f"{self._part}_{suffix}")) is None:
            raise InputError(f"The bank has no {name!r}. A learner must declare what it uses, in `needs` or `reads`.")
        return array

    def split(self, rows: np.ndarray) -> list[np.ndarray]:
        """Split row numbers into batches."""
        size = max(1, _BATCH_VECTORS.get(self.device.type, 4096) // int(np.prod(self._array.shape[1:-1])))
        return in_blocks(rows, size)

    @cached_property
    def mean(self) -> Tensor:
        """The mean of the rows."""
        sums = [self.features(rows).sum(dim=0) for rows in self.split(np.arange(len(self)))]
        return torch.stack(sums).sum(dim=0) / len(self)

    @cached_property
    def alignment(self) -> float:
        """The rows' `alignment` with the class names. It is 1 for described classes, and for an unknown model."""
        classes = self._classes
        if classes.descriptions is not None or classes.backbone_name is None:
            return 1.0
        given = self._bank.alignment
        return alignment(self._array, classes.origin.text) if given is None else given

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_in_memory"}

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self


class _NormalisedView:
    """Gives the same bits as an array's unit fp32 copy, but reads the array itself, which workers can share."""

    def __init__(self, array: np.ndarray, lengths: Tensor) -> None:
        with warnings.catch_warnings(action="ignore"):  # torch warns of a read-only array, but it is only read
            self._vectors = torch.from_numpy(array)
        self._lengths = lengths

    def index_select(self, dim: int, index: Tensor) -> Tensor:
        result = self._lengths.new_empty(len(index), *self._vectors.shape[1:])
        size = max(1, _PIECE_VALUES // self._vectors[0].numel())
        pieces = (whole.split(size) for whole in (result, index, self._lengths.index_select(dim, index)))
        for piece, rows, lengths in zip(*pieces, strict=True):
            if self._vectors.dtype == piece.dtype:
                torch.index_select(self._vectors, dim, rows, out=piece)
            else:
                piece.copy_(self._vectors.index_select(dim, rows))
            piece.div_(lengths)
        return result
