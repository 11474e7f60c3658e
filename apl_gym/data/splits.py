"""Seeded splits and subsets of a list of images."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from apl_gym.data.names import folded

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
