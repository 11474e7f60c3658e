"""Vectors that are in two parts of a bank."""

from collections.abc import Callable, Collection, Iterable

import numpy as np

from apl_gym.data.names import first_few

PLACES = {"pool": "pool", "val": "validation set"}


def twin_rows(blocks: Iterable[np.ndarray], others: Iterable[np.ndarray]) -> list[int]:
    """The rows that are among `others` too. Both come as blocks of rows, so that neither is ever whole in memory."""
    known = {hash(vector.tobytes()) for block in others for vector in block}
    return [row for row, vector in enumerate(v for block in blocks for v in block) if hash(vector.tobytes()) in known]


def twin_notes(parts: Collection[str], blocks: Callable[[str], Iterable[np.ndarray]]) -> list[str]:
    return [
        f"These rows of the {place} are in the test set too, which flatters accuracy: {first_few(twins)}."
        for part, place in PLACES.items()
        if part in parts and "test" in parts and (twins := twin_rows(blocks(part), blocks("test")))
    ]
