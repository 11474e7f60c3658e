"""`Bank`, a data set as embeddings, with the checks that every bank passes and the ways to take a part of one."""

import dataclasses
import math
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np

from apl_gym.backbones.identity import may_be_converted
from apl_gym.backbones.loading import canonical_name, load_backbone
from apl_gym.bank import memmap
from apl_gym.bank.duplicates import find_close_rows, find_duplicate_rows
from apl_gym.config.env_settings import BankSettings
from apl_gym.data.class_names import NO_MEANING, names_mean_nothing, plain_names
from apl_gym.data.junk import JUNK, NONE_OF_THESE, means_junk
from apl_gym.errors import InputError
from apl_gym.utils.text import check_class_count, first_few, folded, readable

PARTS = ("pool", "val", "test")
LABELS = tuple(f"{part}_labels" for part in PARTS)
VIEWS = ("pool_views", "pool_train_views")
LOCAL = tuple(f"{name}_local" for name in ("pool", *VIEWS, "val", "test"))
VECTORS = ("pool", *VIEWS, "val", "test", "text", *LOCAL)
FILES = tuple(f"{part}_files" for part in PARTS)
TEACHER_LOGITS = "pool_teacher_logits"
TRAINING_PARTS = {"pool": "pool", "val": "validation set"}
"""The parts that must share no image with the test set, and what messages call them."""

_MIN_USUAL_SCALE = 6  # the logarithms of CLIP's and SigLIP's scales are below 5
_BLOCK_VECTORS = 4096
_PROBED_CLASSES = 8
_MIN_COSINE = 0.999  # one model agrees with itself in any precision, and a fine-tuned one does not

ClassEncoder = Callable[[str, Sequence[str]], np.ndarray]
"""Gives the unit embeddings, shape `(K, D)`, of a template filled with each text as it is given."""


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Bank:
    """A data set as image and class embeddings: all that an episode reads.

    Give one as `data=` to use embeddings that are already in memory. It has N pool images, K classes and D dimensions.
    Embeddings are fp16 or fp32, are normalised as they are read, and may be memory-mapped. Labels are class indices
    from 0. A simulated episode needs `pool_labels`, `test` and `test_labels`. Junk belongs in the pool: in `val` or
    `test` it is left out, with a warning.

    In a pickle, a memory-mapped array above 64 MiB is only the path of its file. Any other array above 256 MiB is
    only the path of a temporary file, which lasts as long as the array does.

    Attributes:
        pool: Embeddings of the images that can be labelled, shape `(N, D)`.
        text: Zero-shot class embeddings, shape `(K, D)`.
        class_names: The K names, in the order of `text`.
        pool_labels: The pool's true labels, shape `(N,)`. −1 marks junk, which belongs to no class.
        pool_views: L augmented views of each pool image for self-training, without the plain one, shape `(N, L, D)`.
        pool_train_views: V cropped and flipped views of each pool image to train on, shape `(N, V, D)`.
        pool_names: The pool images' names or paths, shape `(N,)`.
        val: Embeddings of the validation images, shape `(n_val, D)`.
        val_labels: Their labels, shape `(n_val,)`.
        test: Embeddings of the test images, shape `(n_test, D)`.
        test_labels: Their labels, shape `(n_test,)`.
        pool_local: The local features of M places in each pool image, shape `(N, M, D)`.
        pool_views_local: Those of `pool_views`, shape `(N, L, M, D)`.
        pool_train_views_local: Those of `pool_train_views`, shape `(N, V, M, D)`.
        val_local: Those of the validation images, shape `(n_val, M, D)`.
        test_local: Those of the test images, shape `(n_test, M, D)`.
        pool_files: With `keep_images`, each pool image's path and the digest of its content, shape `(N, 2)`. They are
            never saved.
        val_files: The same for the validation images.
        test_files: The same for the test images.
        pool_teacher_logits: The zero-shot logits that T other backbones give each pool image, shape `(N, T, K)`.
        teachers: The names of those T backbones.
        backbone: The name of the model that made the embeddings, which prompt learners load.
        weights_digest: A digest of that model's weights, by which another model of the same name is refused.
        template: The prompt behind `text`, with one "{}" for the class name.
        plain_words: Whether `text` says the names' plain words, such as "annual crop" for "AnnualCrop". It matters only
            where the two differ.
        alignment: How well `text` fits the pool, from 0 to 1. It is measured if it is not given, and is never saved.
        logit_scale: The factor from cosine similarities to logits.
        name: The data set's name in results.
        split: Where the split comes from, for the results.
        copy_groups: The near copies that were found among the images, where a test image is one of them. A row holds
            the digest of an image's embedding and the number of its group, so it outlasts any choice of rows.
        pixel_scale: Which values were black and white in 16-bit and float images, as JSON. A classifier keeps it.
        notes: What was noticed in the data, and the user should know.
    """

    pool: np.ndarray
    text: np.ndarray
    class_names: tuple[str, ...]
    pool_labels: np.ndarray | None = None
    pool_views: np.ndarray | None = None
    pool_train_views: np.ndarray | None = None
    pool_names: np.ndarray | None = None
    val: np.ndarray | None = None
    val_labels: np.ndarray | None = None
    test: np.ndarray | None = None
    test_labels: np.ndarray | None = None
    pool_local: np.ndarray | None = None
    pool_views_local: np.ndarray | None = None
    pool_train_views_local: np.ndarray | None = None
    val_local: np.ndarray | None = None
    test_local: np.ndarray | None = None
    pool_files: np.ndarray | None = None
    val_files: np.ndarray | None = None
    test_files: np.ndarray | None = None
    pool_teacher_logits: np.ndarray | None = None
    teachers: tuple[str, ...] = ()
    backbone: str | None = None
    template: str | None = None
    plain_words: bool = False
    alignment: float | None = None
    logit_scale: float = 100.0
    name: str = "custom"
    split: str = "given"
    weights_digest: str | None = None
    copy_groups: np.ndarray | None = None
    pixel_scale: str | None = None
    notes: tuple[str, ...] = ()

    @property
    def embeddings(self) -> dict[str, np.ndarray]:
        """The image embeddings, shape (n, D), of each of "pool", "val" and "test" that the bank has."""
        return _present({"pool": self.pool, "val": self.val, "test": self.test})

    @property
    def labels(self) -> dict[str, np.ndarray]:
        """The class indices, shape (n,), of each of "pool", "val" and "test" that has labels."""
        return _present({"pool": self.pool_labels, "val": self.val_labels, "test": self.test_labels})

    @property
    def arrays(self) -> dict[str, np.ndarray]:
        """Every array that the bank has, by the name of its field."""
        return _present({name: vars(self)[name] for name in (*VECTORS, *LABELS, *FILES, TEACHER_LOGITS, "pool_names")})

    def rows_of(self, part: str, rows: np.ndarray) -> dict[str, Any]:
        """Return some rows of each array of "pool", "val" or "test" by its field's name, or None if there are none."""
        arrays = {name: array for name, array in self.arrays.items() if name.partition("_")[0] == part}
        return {name: np.asarray(array[rows]) if len(rows) else None for name, array in arrays.items()}

    @property
    def test_copies(self) -> int:
        """How many test images have a copy in the pool or the validation set. It reads every embedding.

        The near copies in `copy_groups` count, and so do embeddings that are all but equal.
        """
        if self.test is None:
            return 0
        rows: set[int] = set()
        for part in TRAINING_PARTS.keys() & self.embeddings.keys():
            others = self.embeddings[part]
            rows.update(find_close_rows(self.test, others))
            if self.copy_groups is not None:
                blocks = _unit_blocks(self.test, "test"), _unit_blocks(others, part)
                rows.update(find_duplicate_rows(*blocks, self.copy_groups))
        return len(rows)

    @property
    def has_meaningless_names(self) -> bool:
        """Whether `text` is known to come from names that are mere ids, such as "3" or "class 0"."""
        return bool(self.backbone and self.template and names_mean_nothing(self.class_names, self.template))

    @property
    def lacks_plain_words(self) -> bool:
        """Whether `text` is known to come from names as they are spelt, where their plain words would do better."""
        is_as_spelt = bool(self.backbone and self.template) and not self.plain_words
        return is_as_spelt and plain_names(self.class_names) != tuple(self.class_names)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        # Gymnasium deep-copies an env's keywords; a bank is never changed, so copies can share it.
        return self

    def __getstate__(self) -> dict[str, Any]:
        return {name: memmap.pack(value) for name, value in vars(self).items()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        for name, value in state.items():
            vars(self)[name] = memmap.unpack(value)

    def __repr__(self) -> str:
        return f"<Bank {self.name!r}: {len(self.pool):,} in the pool, {len(self.class_names):,} classes>"


def check_bank(bank: Bank) -> Bank:
    """Check a bank that the user put together, by the rules for an embedding file.

    Returns:
        The bank with arrays for any lists and tensors, clean class names, and notes. Embeddings are not copied,
            unless junk has to be taken out of `val` or `test`.

    Raises:
        InputError: If a shape, a label or an embedding is not valid.
    """
    try:
        arrays: dict[str, Any] = {name: np.asanyarray(value) for name, value in bank.arrays.items()}

        def blocks(name: str) -> Iterator[np.ndarray]:
            return _unit_blocks(arrays[name], name)

        lists = {"class_names": (len(bank.class_names),)} | (
            {"teachers": (len(bank.teachers),)} if bank.teachers else {}
        )
        check_shapes({name: array.shape for name, array in arrays.items()} | lists)
        if TEACHER_LOGITS in arrays:
            check_logits(arrays[TEACHER_LOGITS])
        labels = {name: array for name, array in arrays.items() if name in LABELS}
        if wrong := [name for name, array in labels.items() if array.dtype.kind not in "iu"]:
            raise InputError(f"{wrong[0]!r} must hold integers.")
        class_indices(labels, bank.class_names, first_label=0)
        if not 0 < bank.logit_scale < math.inf:
            raise InputError(f"'logit_scale' must be above 0, not {bank.logit_scale:g}.")
        for name in arrays.keys() & set(VECTORS):
            for _ in blocks(name):  # which refuses NaN and zeros
                pass
    except (ValueError, TypeError) as error:
        raise InputError(f"Cannot use the bank {bank.name!r}. {error}") from None
    names = tuple(map(readable, bank.class_names))
    duplicates = duplicate_notes(arrays, blocks, bank.copy_groups)
    notes = (*bank.notes, *suspicious_values(names, bank.logit_scale), *duplicates)
    checked = dataclasses.replace(bank, **arrays, class_names=names, notes=tuple(dict.fromkeys(notes)))
    return without_held_out_junk(checked)


def without_held_out_junk(bank: Bank) -> Bank:
    """Take junk out of the validation and test sets, where no prediction could be right, with a note that says so."""
    for part in ("val", "test"):
        if part in bank.labels and len(rows := np.flatnonzero(bank.labels[part] == JUNK)):
            changes = bank.rows_of(part, np.flatnonzero(bank.labels[part] != JUNK))
            note = f"These rows of {part!r} are junk, which only the pool can hold, and are left out: "
            bank = dataclasses.replace(bank, **changes, notes=(*bank.notes, f"{note}{first_few(rows.tolist())}."))
    return bank


def check_shapes(shapes: Mapping[str, tuple[int, ...]]) -> None:
    """Raise an `InputError` unless the shapes fit together. `shapes` has every array present, and `class_names`."""
    if missing := [name for name in ("pool", "text", "class_names") if name not in shapes]:
        raise InputError(f"It has no {' and no '.join(map(repr, missing))}. It holds: {first_few(list(shapes), 20)}.")
    for name in ("pool", "text", "val", "test"):
        if name in shapes and (len(shapes[name]) != 2 or 0 in shapes[name]):
            raise InputError(f"{name!r} must have a row for each vector, but its shape is {shapes[name]}.")
    for part in ("val", "test"):
        _check_together(part, f"{part}_labels", shapes)
    (n_pool, dim), n_classes = shapes["pool"], shapes["text"][0]
    check_class_count(n_classes)
    wanted = {
        "text": ((n_classes, dim), "as wide as 'pool'"),
        "class_names": ((n_classes,), "one for each row of 'text'"),
        "pool_names": ((n_pool,), "one for each row of 'pool'"),
    }
    for name in VIEWS:
        n_views = shapes.get(name, ())[1:2] or (1,)
        wanted[name] = ((n_pool, *n_views, dim), "rows of 'pool', views, width of 'pool'")
    for part in (part for part in PARTS if part in shapes):
        wanted[part] = ((shapes[part][0], dim), "as wide as 'pool'")
        wanted[f"{part}_labels"] = (shapes[part][:1], f"one for each row of {part!r}")
        wanted[f"{part}_files"] = ((shapes[part][0], 2), f"a path and a digest for each row of {part!r}")
    _check_extras(shapes)
    places = shapes.get("pool_local", ())[1:2] or (1,)
    for name in LOCAL:
        if (owner := name.removesuffix("_local")) in shapes:
            wanted[name] = ((*shapes[owner][:-1], *places, dim), f"as {owner!r}, with an axis for the places")
    wanted[TEACHER_LOGITS] = ((n_pool, *shapes.get("teachers", ()), n_classes), "rows of 'pool', teachers, classes")
    for name, (shape, reason) in wanted.items():
        if shapes.get(name, shape) != shape:
            raise InputError(f"{name!r} has shape {shapes[name]}, but must have {shape}: {reason}.")


def check_logits(logits: np.ndarray) -> None:
    """Raise an `InputError` unless the teachers' logits, or some rows of them, are finite numbers."""
    if logits.dtype.kind != "f" or not np.isfinite([logits.min(), logits.max()]).all():
        raise InputError(f"{TEACHER_LOGITS!r} must hold finite floating-point numbers.")


def unit_rows(vectors: np.ndarray, name: str, first_row: int = 0) -> np.ndarray:
    """Scale vectors to length 1, in fp16 if they came so and else in fp32. Unit vectors keep their bits.

    Raises:
        InputError: If one is zero or not finite. The message gives `name`, and counts rows from `first_row`.
    """
    if vectors.dtype.kind not in "fiu":
        raise InputError(f"{name!r} must hold numbers, not {vectors.dtype}.")
    half = vectors.dtype.kind == "f" and vectors.itemsize == 2
    wide: np.ndarray = vectors.astype(np.float32 if half else np.float64, order="C")
    lengths = np.sqrt(np.einsum("...d,...d->...", wide, wide))
    for faulty, fault in ((~np.isfinite(lengths), "holds NaN or infinity"), (lengths == 0, "is all zeros")):
        if faulty.any():
            raise InputError(f"Row {first_row + np.argwhere(faulty)[0, 0]} of {name!r} {fault}.")
    dtype = np.float16 if half else np.float32
    off = abs(lengths - 1) > 2 * np.finfo(dtype).eps
    unit = vectors.astype(dtype, order="C")
    unit[off] = wide[off] / lengths[off, None]
    return unit


def class_indices(
    labels: Mapping[str, np.ndarray], class_names: Sequence[str], first_label: int | None = None
) -> dict[str, np.ndarray]:
    """Convert each array of labels to int64 from 0, whether it holds class names, or numbers from 0 or from 1.

    Junk is −1 however the classes are counted, and among names it may also be "(none of these)".
    """
    named, numbered = {}, {}
    for name, values in labels.items():
        if values.dtype.kind not in "SU":
            numbered[name] = _whole_numbers(values, name)
            continue
        spellings, positions = np.unique(as_strings(values), return_inverse=True)
        matches = _matching_classes(spellings.tolist(), class_names)
        unclear = [repr(spelling) for spelling, found in matches.items() if len(found) != 1]
        if not unclear:
            named[name] = np.array([found[0] for found in matches.values()], np.int64)[positions]
        elif all(spelling.isdecimal() or found == [JUNK] for spelling, found in matches.items()):
            numbers = [JUNK if found == [JUNK] else float(spelling) for spelling, found in matches.items()]
            numbered[name] = _whole_numbers(np.array(numbers), name)[positions]
        else:
            raise InputError(f"{name!r} has labels that name no single one of 'class_names': {first_few(unclear)}.")
    if (pool := (named | numbered).get("pool_labels")) is not None and (pool == JUNK).all():
        raise InputError("All of 'pool_labels' is -1, which marks junk. If the pool has no labels, leave it out.")
    first = _first_label(numbered, len(class_names), first_label)
    return named | {name: np.where(values == JUNK, JUNK, values - first) for name, values in numbered.items()}


def as_strings(array: np.ndarray) -> np.ndarray:
    """Convert an array of UTF-8 bytes, or of anything else, to strings."""
    return np.strings.decode(array, "utf-8") if array.dtype.kind == "S" else array.astype(str, copy=False)


def suspicious_values(class_names: Sequence[str], logit_scale: float) -> list[str]:
    """Return a note for each value that is allowed, but more often a mistake."""
    notes = []
    if twice := [name for name, count in Counter(map(folded, class_names)).items() if count > 1]:
        notes.append(f"Several classes share a name, so their prompts start alike: {first_few(twice)}.")
    if any(map(means_junk, class_names)):
        notes.append(f"{NONE_OF_THESE!r} is one of the classes here. For junk, leave it out and use the label -1.")
    if logit_scale < _MIN_USUAL_SCALE:
        notes.append(f"'logit_scale' is only {logit_scale:g}. It must be the factor itself, not its logarithm.")
    return notes


def name_notes(bank: Bank) -> list[str]:
    """Return what the user should know of how the class names became `text`."""
    if bank.has_meaningless_names:
        return [NO_MEANING]
    as_spelt = (
        f"The class embeddings of {bank.name!r} come from the names as they are spelt, like 'SeaLake' or '01.Forest', "
        f"and not from their plain words. To embed those instead, give `template` (--template) as {bank.template!r}."
    )
    return [as_spelt] if bank.lacks_plain_words else []


def duplicate_notes(
    parts: Collection[str], blocks: Callable[[str], Iterable[np.ndarray]], copy_groups: np.ndarray | None
) -> list[str]:
    """Return a note for each part that shares images with the test set. `blocks` yields a part's rows."""
    return [
        f"These rows of the {place} are in the test set too, which flatters accuracy: {first_few(rows)}."
        for part, place in TRAINING_PARTS.items()
        if part in parts and "test" in parts
        if (rows := find_duplicate_rows(blocks(part), blocks("test"), copy_groups))
    ]


def subset_bank(bank: Bank, settings: BankSettings) -> Bank:
    """Keep the views, teachers and rows that the settings allow. The rows depend on sizes alone, never on labels."""
    train_views = 0 if settings.views == 0 and settings.train_views is None else settings.train_views
    views: dict[str, Any] = {
        field: _first_views(bank.arrays.get(field), count)
        for name, count in zip(VIEWS, (settings.views, train_views), strict=True)
        for field in (name, f"{name}_local")
    }
    bank = _with_teachers(dataclasses.replace(bank, **views), settings)
    changes: dict[str, Any] = {}
    for seed, part in enumerate(PARTS):
        vectors, size = bank.embeddings.get(part), settings.size_of(part)
        if vectors is None or size is None or size >= len(vectors):
            continue
        changes |= bank.rows_of(part, np.sort(np.random.default_rng(seed).permutation(len(vectors))[:size]))
    split = f"{bank.split.removesuffix('; subset')}; subset"
    return dataclasses.replace(bank, split=split, **changes) if changes else bank


def backbone_name(bank: Bank, asked: str | None) -> str | None:
    """Return the backbone to use with a ready bank: the one that is asked for, or else the bank's own.

    A folder is let through, since it may be an offline copy of the bank's model. `check_origin` tests that.

    Raises:
        InputError: If the two are different models.
    """
    own = bank.backbone
    if asked and own and not _any_folder(asked, own) and canonical_name(asked) != canonical_name(own):
        raise _wrong_backbone(bank, asked)
    return asked or bank.backbone


def check_origin(bank: Bank, name: str, weights_digest: str | None, encode: ClassEncoder) -> None:
    """Raise an `InputError` unless a backbone is the model that made a bank.

    Their digests decide. Where those cannot be compared, the backbone must give the bank's own class embeddings.
    """
    if bank.weights_digest and weights_digest and not may_be_converted(bank.weights_digest, weights_digest):
        if bank.weights_digest != weights_digest:
            raise _wrong_backbone(bank, name)
        return
    if bank.backbone is None or bank.template is None:
        return
    own = np.asarray(bank.text[:_PROBED_CLASSES], np.float32)
    names = bank.class_names[:_PROBED_CLASSES]
    spellings = dict.fromkeys((plain_names(bank.class_names)[:_PROBED_CLASSES], tuple(names)))
    if any(_embeddings_agree(encode(bank.template, each), own) for each in spellings):
        return
    # A stored file may hold SigLIP 2's embeddings of the texts with their capitals.
    texts = [bank.template.replace("{}", each) for each in names]
    has_capitals = any(text != text.lower() for text in texts)
    if not (has_capitals and _embeddings_agree(load_backbone(name).encode_text(texts, as_written=True).numpy(), own)):
        raise _wrong_backbone(bank, name)


def _check_extras(shapes: Collection[str]) -> None:
    """Refuse local features or files that only some parts have, and half of what the teachers need."""
    for names in (LOCAL, FILES):
        for name in names if any(each in shapes for each in names) else ():
            owner = name.rpartition("_")[0]
            if owner in PARTS or name in shapes:
                _check_together(owner, name, shapes)
    _check_together("teachers", TEACHER_LOGITS, shapes)


def _check_together(one: str, other: str, present: Collection[str]) -> None:
    if (one in present) != (other in present):
        raise InputError(f"{one!r} and {other!r} go together, but only one is there.")


def _with_teachers(bank: Bank, settings: BankSettings) -> Bank:
    """Keep the teachers that are asked for. A bank with none is left to the learner, which says what it needs."""
    if settings.template not in (None, bank.template):  # their logits are for the bank's own
        return dataclasses.replace(bank, teachers=(), pool_teacher_logits=None)
    if (asked := settings.teachers) is None or bank.pool_teacher_logits is None:
        return bank
    own, names = list(map(canonical_name, bank.teachers)), tuple(map(canonical_name, asked))
    if absent := [name for name in names if name not in own]:
        raise InputError(f"{bank.name} has no logits of {first_few(absent)}. Its teachers are {first_few(own)}.")
    logits = np.asarray(bank.pool_teacher_logits[:, [own.index(name) for name in names]])
    return dataclasses.replace(bank, teachers=names, pool_teacher_logits=logits)


def _unit_blocks(vectors: np.ndarray, name: str) -> Iterator[np.ndarray]:
    size = max(1, _BLOCK_VECTORS // max(1, math.prod(vectors.shape[1:-1])))
    for start in range(0, len(vectors), size):
        yield unit_rows(vectors[start : start + size], name, start)


def _present(arrays: Mapping[str, np.ndarray | None]) -> dict[str, np.ndarray]:
    return {name: array for name, array in arrays.items() if array is not None}


def _matching_classes(spellings: list[str], class_names: Sequence[str]) -> dict[str, list[int]]:
    """Return the classes that each spelling may mean, or `JUNK`. An exact match rules out the others."""
    alike: dict[str, list[int]] = {}
    for number, name in enumerate(class_names):
        alike.setdefault(folded(name), []).append(number)
    matches = {}
    for spelling in spellings:
        found = alike.get(folded(spelling), [])
        is_junk = means_junk(spelling) or spelling.strip() == str(JUNK)
        matches[spelling] = [n for n in found if class_names[n] == spelling] or found or ([JUNK] if is_junk else [])
    return matches


def _whole_numbers(values: np.ndarray, name: str) -> np.ndarray:
    if values.dtype.kind not in "fiub":
        raise InputError(f"{name!r} must hold class numbers or class names, not {values.dtype}.")
    with np.errstate(invalid="ignore"):
        whole = values.astype(np.int64)
    if len(rows := np.flatnonzero(whole != values)):
        raise InputError(f"Row {rows[0]} of {name!r} is {values[rows[0]]}, which is no class number.")
    return whole


def _first_label(labels: Mapping[str, np.ndarray], n_classes: int, stated: int | None) -> int:
    of_classes = [values[values != JUNK] for values in labels.values()]
    if not sum(map(len, of_classes)):
        return 0
    low, high = (int(extreme(np.concatenate(of_classes))) for extreme in (np.min, np.max))
    with_junk = {name for name, values in labels.items() if JUNK in values}
    if stated is None and with_junk - {"pool_labels"} and (low, high) == (0, n_classes - 2):
        raise InputError(
            f"The labels run from -1 to {high}, also outside the pool, and there are {n_classes} classes. "
            "If -1 is the first class, add 1 to all. If it marks junk, save first_label=0 with them."
        )
    fitting = [
        first for first in ((0, 1) if stated is None else (stated,)) if first <= low and high < first + n_classes
    ]
    subject = "Apart from -1, which marks junk, the labels" if with_junk else "The labels"
    found = f"{subject} run from {low} to {high}, and there are {n_classes} classes"
    if not fitting:
        raise InputError(f"{found}. Number them from {stated or 0} to {(stated or 0) + n_classes - 1}.")
    if len(fitting) > 1:
        raise InputError(f"{found}, so they may count from 0 or from 1. Say which: save first_label=0 or 1 with them.")
    return fitting[0]


def _first_views(views: np.ndarray | None, count: int | None) -> np.ndarray | None:
    if views is None or count is None or count >= views.shape[1]:
        return views
    return views[:, :count] if count else None


def _embeddings_agree(given: np.ndarray, own: np.ndarray) -> bool:
    """One class is enough, since another may have been spelt otherwise, and other weights would move them all."""
    return given.shape == own.shape and ((given * own).sum(axis=1) / np.linalg.norm(own, axis=1)).max() >= _MIN_COSINE


def _any_folder(*names: str) -> bool:
    return any(Path(canonical_name(name)).is_absolute() for name in names)


def _wrong_backbone(bank: Bank, name: str) -> InputError:
    other_prompts = f" If 'text' does not come from {bank.template!r}, leave out 'template'."
    return InputError(
        f"These embeddings were made with {bank.backbone!r}, and {name!r} is not that model as it was then. "
        "Give `backbone` a folder with that model, or run on the images, which are then embedded again."
        + (other_prompts if bank.template and not bank.weights_digest and len(bank.pool) else "")
    )
