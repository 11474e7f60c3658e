"""Our own split, in which an image's part follows from its content, and subsets of a part."""

import hashlib
from collections.abc import Mapping

import numpy as np

from apl_gym.data.junk import JUNK
from apl_gym.data.source import ImageList, Source, image_key

_POOL, _VAL, _TEST = range(3)
_BOUNDS = {"val and test": (0.5, 0.7), "val": (0.8, np.inf)}
_MIN_GROUPS_FOR_VAL = 4  # a smaller class needs its images for the pool and the test set


def draw_parts(source: Source, digests: Mapping[str, bytes], groups: Mapping[bytes, int]) -> dict[str, ImageList]:
    """Return the images of each part that has any, after drawing those parts that the files do not give.

    Args:
        source: The data set, which has parts to draw.
        digests: The digest of each image's file, by its name.
        groups: The number that an image shares with its copies, by its digest.
    """
    pool = source.listed["pool"]
    # In this order, renaming the files changes no seeded result.
    pool = pool.take(np.lexsort((np.array([digests[name] for name in pool.names]), pool.labels)))
    numbers = np.array([groups[digests[name]] for name in pool.names], np.uint64)
    drawn = assign_parts(numbers, pool.labels, _BOUNDS[source.draw])
    parts = {part: pool.take(np.flatnonzero(drawn == number)) for number, part in enumerate(("pool", "val", "test"))}
    parts |= {part: images for part, images in source.listed.items() if part != "pool"}
    return {part: images for part, images in parts.items() if images}


def assign_parts(groups: np.ndarray, labels: np.ndarray, bounds: tuple[float, float]) -> np.ndarray:
    """Return each image's part: 0 for the pool, 1 for validation and 2 for the test set.

    A group's number, as a share of 2⁶⁴, falls below, between or above the `bounds`. Exact shares in each class would
    make an image's part depend on the others. Only a class that is left without a pool or a test image gets a stand-in:
    its lowest or its highest group. Validation gets stand-ins only if it lacks the two classes that any task needs.
    """
    numbers, group_of = np.unique(groups, return_inverse=True)
    shares = numbers / 2.0**64
    parts = np.searchsorted(bounds, shares, side="right")
    parts[group_of[labels == JUNK]] = _POOL
    pairs = np.unique(np.stack([labels, group_of], axis=1), axis=0)
    is_shared = np.bincount(pairs[:, 1]) > 1  # to move such a group could leave another class without
    pairs = pairs[pairs[:, 0] != JUNK]
    classes = np.split(pairs[:, 1], np.flatnonzero(np.diff(pairs[:, 0])) + 1)
    for own in classes:
        if not len(movable := own[~is_shared[own]]):
            continue
        if _POOL not in parts[own]:
            parts[movable[0]] = _POOL
        leaves_pool = _POOL in parts[own[own != movable[-1]]]
        if bounds[1] < 1 and _TEST not in parts[own] and leaves_pool:
            parts[movable[-1]] = _TEST
    if sum(_VAL in parts[own] for own in classes) < 2:
        for own in classes:
            spare = own[~is_shared[own] & (np.bincount(parts[own])[parts[own]] > 1)]
            if len(own) >= _MIN_GROUPS_FOR_VAL and len(spare) and _VAL not in parts[own]:
                parts[spare[abs(shares[spare] - bounds[0]).argmin()]] = _VAL
    return parts[group_of]


def subset(images: ImageList, size: int | None, digests: Mapping[str, bytes] | None = None) -> ImageList:
    """Choose at most `size` images without regard to labels: by their digests, or by their names if they are unread."""
    if size is None or size >= len(images):
        return images
    keys = (digests[name] if digests else image_key(name).encode(errors="surrogatepass") for name in images.names)
    draws = (int.from_bytes(hashlib.blake2b(key, digest_size=8, salt=b"subset").digest()) for key in keys)
    return images.take(np.sort(np.argsort(np.fromiter(draws, np.uint64), kind="stable")[:size]))
