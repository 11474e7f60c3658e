"""Seeded splits and subsets of a list of images.

A data set as lists of image files, before anything is embedded.
"""

import hashlib
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal, Self

import numpy as np

from apl_gym.errors import InputError
from apl_gym.utils.text import check_class_count, first_few, folded, readable

PUBLISHED = "published"
NOT_PUBLISHED = "seeded (not the published one)"
_PART_WORDS = {
    **dict.fromkeys(("train", "training", "pool"), "pool"),
    **dict.fromkeys(("val", "valid", "validation", "dev", "eval"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}
PART_NAMES = {word + end: part for word, part in _PART_WORDS.items() for end in ("", " set", "set")}


@dataclass(frozen=True)
class Images:
    names: Sequence[str]  # paths with forward slashes, from the source's root
    labels: np.ndarray

    @classmethod
    def of(cls, pairs: Sequence[tuple[str, int]]) -> Self:
        return cls([name for name, _ in pairs], np.array([label for _, label in pairs], np.int64))

    def __len__(self) -> int:
        return len(self.names)

    def take(self, rows: np.ndarray) -> Self:
        return type(self)([self.names[row] for row in rows], self.labels[rows])


def plain_name(name: str) -> str:
    """A path without what differs between two copies of one data set: file type, letter case, form of accents."""
    return folded(name.rpartition(".")[0] or name)


def shuffled_rows(images: Images, purpose: bytes) -> np.ndarray:
    """A random order in which each image draws its place from its own name, so adding one moves no other."""
    names = (plain_name(name).encode(errors="surrogatepass") for name in images.names)
    draws = (hashlib.blake2b(name, digest_size=8, salt=purpose) for name in names)
    return np.argsort(np.fromiter((int.from_bytes(draw.digest()) for draw in draws), np.uint64), kind="stable")


def subset(images: Images, size: int | None) -> Images:
    if size is None or size >= len(images):
        return images
    return images.take(np.sort(shuffled_rows(images, b"subset")[:size]))


def split_by_class(images: Images, *, with_test: bool) -> dict[str, Images]:
    """Each class 50/20/30 into pool, val and test; or, without a test part, 80/20."""
    order = shuffled_rows(images, b"split")
    order = order[np.argsort(images.labels[order], kind="stable")]
    part_of = np.empty(len(images), np.int8)
    part_of[order] = np.concatenate(
        [np.repeat((0, 1, 2), _sizes(int(count), with_test)) for count in np.bincount(images.labels, minlength=1)]
    )
    parts = ("pool", "val", "test") if with_test else ("pool", "val")
    return {part: images.take(np.flatnonzero(part_of == number)) for number, part in enumerate(parts)}


def _sizes(count: int, with_test: bool) -> tuple[int, int, int]:
    val = round(0.2 * count)
    if not with_test:
        return count - val, val, 0
    # A tiny class gives its first image to the pool and its second to the test.
    pool = min(count, max(1, round(0.5 * count)))
    val = min(val, max(0, count - pool - 1))
    return pool, val, count - pool - val


DEFAULT_TEMPLATE = "a photo of a {}."


@dataclass(frozen=True, kw_only=True)
class Source:
    name: str
    root: Path
    class_names: tuple[str, ...]
    listed: Mapping[str, Images]  # by part, as the files say
    draw: Literal["nothing", "val", "val and test"] = "nothing"  # what is still to be drawn from the pool
    split: str = "given"
    template: str = DEFAULT_TEMPLATE
    skipped: Mapping[str, Sequence[str]] = field(default_factory=dict)  # by reason
    notes: tuple[str, ...] = ()  # what the user should know before trusting a result

    def without(self, names: Collection[str]) -> Self:
        """As if these images had never been there: a class that had no others goes with them."""
        kept = {
            part: images.take(np.flatnonzero([name not in names for name in images.names]))
            for part, images in self.listed.items()
        }
        stays = np.ones(len(self.class_names), bool)
        for listed, value in ((self.listed, False), (kept, True)):
            for images in listed.values():
                stays[images.labels] = value
        numbers = np.cumsum(stays) - 1
        return replace(
            self,
            class_names=tuple(self.class_names[label] for label in np.flatnonzero(stays)),
            listed={part: Images(images.names, numbers[images.labels]) for part, images in kept.items()},
        )

    def parts(self) -> dict[str, Images]:
        """Those of pool, val and test that have images."""
        parts = dict(self.listed)
        if self.draw != "nothing":
            parts |= split_by_class(parts["pool"], with_test=self.draw == "val and test")
        return {part: parts[part] for part in ("pool", "val", "test") if parts.get(part)}


def own_source(
    path: Path,
    root: Path,
    entries: Mapping[str, Sequence[tuple[str, str]]],
    skipped: Mapping[str, Sequence[str]],
    notes: Sequence[str] = (),
) -> Source:
    """A user's data, from (image, class name) pairs by part."""
    class_names, numbers = _classes(Counter(label for pairs in entries.values() for _, label in pairs))
    listed = {
        part: Images.of(sorted(((name, numbers[label]) for name, label in pairs), key=_by_name))
        for part, pairs in entries.items()
        if pairs
    }
    if "pool" not in listed:
        raise InputError(f"{path} has {' and '.join(listed)} images, but none for training.")
    notes = list(notes)
    if "val" in listed and "test" not in listed:
        listed["test"] = listed.pop("val")
        notes.append("There is no test part, so the validation images serve as the test set.")
    if all(name.replace(".", "", 1).isdecimal() for name in class_names):
        notes.append("The class names are numbers. Prompts are made from them, so names in words will work better.")
    given = "test" in listed
    return Source(
        name=path.resolve().name if path.is_dir() else path.stem,
        root=root,
        class_names=class_names,
        listed=listed,
        draw="nothing" if given else "val and test",
        split="given" if given else "seeded",
        skipped={reason: names for reason, names in skipped.items() if names},
        notes=tuple(notes),
    )


def _by_name(pair: tuple[str, int]) -> tuple[str, str]:
    return plain_name(pair[0]), pair[0]


def _classes(spellings: Counter[str]) -> tuple[tuple[str, ...], dict[str, int]]:
    """The classes in alphabetical order, each by its commonest spelling, and the class number of every spelling."""
    commonest = {folded(name): readable(name) for name in sorted(spellings, key=lambda name: (spellings[name], name))}
    check_class_count(len(commonest))
    # A folder's name that is not valid Unicode arrives with surrogates, which no tokenizer takes.
    if unusable := [
        repr(name) for name in spellings if not folded(name) or any("\ud800" <= c <= "\udfff" for c in name)
    ]:
        raise InputError(f"These class names are blank or not valid text: {first_few(unusable)}. Rename them.")
    numbers = {key: number for number, key in enumerate(sorted(commonest))}
    return tuple(commonest[key] for key in numbers), {name: numbers[folded(name)] for name in spellings}
