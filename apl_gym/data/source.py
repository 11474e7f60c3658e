"""A data set as lists of image files, before anything is embedded."""

import re
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal, Self

import numpy as np

from apl_gym.data.junk import JUNK, NONE_OF_THESE, means_junk
from apl_gym.errors import InputError
from apl_gym.utils.text import check_class_count, first_few, folded, readable

DEFAULT_TEMPLATE = "a photo of a {}."
PUBLISHED = "published"
BY_CONTENT = "by content"
NOT_PUBLISHED = f"{BY_CONTENT} (not the published one)"
_PART_WORDS = {
    **dict.fromkeys(("train", "training", "pool"), "pool"),
    **dict.fromkeys(("val", "valid", "validation", "dev", "eval"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}
PART_NAMES = {word + end: part for word, part in _PART_WORDS.items() for end in ("", " set", "set")}
"""The part ("pool", "val" or "test") that each usual name of a split stands for."""

Draw = Literal["nothing", "val", "val and test"]
"""The parts that a data set's files do not give, and that are drawn from its pool."""


@dataclass(frozen=True)
class ImageList:
    """Image files with their classes.

    Attributes:
        names: Paths from the source's root, with forward slashes.
        labels: Class indices, or −1 for junk, shape `(n,)`.
    """

    names: Sequence[str]
    labels: np.ndarray

    @classmethod
    def from_pairs(cls, pairs: Sequence[tuple[str, int]]) -> Self:
        """Make the list from (path, class index) pairs."""
        return cls([name for name, _ in pairs], np.array([label for _, label in pairs], np.int64))

    def __len__(self) -> int:
        return len(self.names)

    def take(self, rows: np.ndarray) -> Self:
        """Return the images at these indices."""
        return type(self)([self.names[row] for row in rows], self.labels[rows])


@dataclass(frozen=True, kw_only=True)
class Source:
    """A labelled data set of image files, as every reader in `formats` gives it.

    Attributes:
        name: The data set's name in results.
        root: The folder at which the images' paths start.
        class_names: The name of each class index.
        listed: The images of each part ("pool", "val", "test"), as the files give them.
        draw: The parts that are still to be drawn from the pool.
        split: Where the split comes from, for the results.
        template: The zero-shot prompt, with "{}" for the class name.
        skipped: The files that were passed over, by reason.
        notes: What the user should know before trusting a result.
    """

    name: str
    root: Path
    class_names: tuple[str, ...]
    listed: Mapping[str, ImageList]
    draw: Draw = "nothing"
    split: str = "given"
    template: str = DEFAULT_TEMPLATE
    skipped: Mapping[str, Sequence[str]] = field(default_factory=dict)
    notes: tuple[str, ...] = ()

    def without(self, names: Collection[str]) -> Self:
        """Return the source as if these images had never been there. A class that had no others goes with them."""
        kept = {
            part: images.take(np.flatnonzero([name not in names for name in images.names]))
            for part, images in self.listed.items()
        }
        stays = np.ones(len(self.class_names), bool)
        for listed, value in ((self.listed, False), (kept, True)):
            for images in listed.values():
                stays[images.labels[images.labels != JUNK]] = value
        numbers = np.append(np.cumsum(stays) - 1, JUNK)  # the last is what junk's label picks
        return replace(
            self,
            class_names=tuple(self.class_names[label] for label in np.flatnonzero(stays)),
            listed={part: ImageList(images.names, numbers[images.labels]) for part, images in kept.items()},
        )


def make_source(
    path: Path,
    root: Path,
    entries: Mapping[str, Sequence[tuple[str, str]]],
    skipped: Mapping[str, Sequence[str]],
    notes: Sequence[str] = (),
) -> Source:
    """Make a source from what a reader found in a user's files: number the classes, and settle the split.

    Args:
        path: The file or folder that the user named.
        root: The folder at which the images' paths start.
        entries: The (image path, class name) pairs of each part. Without a split, all are in "pool". Junk has
            "(none of these)" for a class name, and is left out of the other parts.
        skipped: The files that were passed over, by reason.
        notes: What the user should know.

    Raises:
        InputError: If there are no training images, too few or too many classes, or a blank class name.
    """
    class_names, numbers = _number_classes(Counter(label for pairs in entries.values() for _, label in pairs))
    listed, misplaced, notes = {}, [], list(notes)
    for part, pairs in entries.items():
        numbered = sorted(((name, numbers[label]) for name, label in pairs), key=_sort_key)
        if part != "pool":
            misplaced += [name for name, number in numbered if number == JUNK]
            numbered = [(name, number) for name, number in numbered if number != JUNK]
        if numbered:
            listed[part] = ImageList.from_pairs(numbered)
    if "pool" not in listed or (listed["pool"].labels == JUNK).all():
        held_out = " and ".join(part for part in listed if part != "pool")
        raise InputError(f"{path} has {held_out} images, but none for training{', only junk' * ('pool' in listed)}.")
    if misplaced:
        skipped = {**skipped, "junk in val or test": misplaced}
        notes.append(f"Junk in val or test is left out, since only the pool can hold it: {first_few(misplaced, 3)}.")
    if lookalikes := [repr(name) for name in class_names if folded(name) in (str(JUNK), "junk")]:
        notes.append(f"{lookalikes[0]} counts as a class. Images that are in no class are labelled {NONE_OF_THESE}.")
    if "val" in listed and "test" not in listed:
        listed["test"] = listed.pop("val")
        notes.append("There is no test part, so the validation images serve as the test set.")
    given = "test" in listed
    return Source(
        name=path.resolve().name if path.is_dir() else path.stem,
        root=root,
        class_names=class_names,
        listed=listed,
        draw="nothing" if given else "val and test",
        split="given" if given else BY_CONTENT,
        skipped={reason: names for reason, names in skipped.items() if names},
        notes=tuple(notes),
    )


def part_named(path: str) -> str | None:
    """Return the part that the last such word in a path stands for, as in "train_images/" or "val-00001.parquet"."""
    words = re.findall("[a-z]+", re.sub("(?<=[a-z])(?=[A-Z])", " ", path).lower())
    return next((PART_NAMES[word] for word in reversed(words) if word in PART_NAMES), None)


def image_key(name: str) -> str:
    """Return a path without what differs between copies of a data set: file type, letter case, form of accents."""
    return folded(name.rpartition(".")[0] or name)


def _sort_key(pair: tuple[str, int]) -> tuple[str, str]:
    return image_key(pair[0]), pair[0]


def _number_classes(spellings: Counter[str]) -> tuple[tuple[str, ...], dict[str, int]]:
    """Return the classes in alphabetical order, each in its commonest spelling, and every spelling's label."""
    junk = {name: JUNK for name in spellings if means_junk(name)}
    spellings = Counter({name: count for name, count in spellings.items() if name not in junk})
    commonest = {folded(name): readable(name) for name in sorted(spellings, key=lambda name: (spellings[name], name))}
    check_class_count(len(commonest), f"{NONE_OF_THESE} is not a class." if junk else "")
    # A folder's name that is not valid Unicode arrives with surrogates, which no tokenizer takes.
    if unusable := [
        repr(name) for name in spellings if not folded(name) or any("\ud800" <= c <= "\udfff" for c in name)
    ]:
        raise InputError(f"These class names are blank or not valid text: {first_few(unusable)}. Rename them.")
    numbers = {key: number for number, key in enumerate(sorted(commonest))}
    return tuple(commonest[key] for key in numbers), {name: numbers[folded(name)] for name in spellings} | junk
