"""Vectors that are both in the pool and in the test set."""

from collections.abc import Iterable

import numpy as np

from apl_gym.data.names import first_few


def twin_notes(pool: Iterable[np.ndarray], test: Iterable[np.ndarray]) -> list[str]:
    """Both come as blocks of rows, so that neither is ever whole in memory."""
    in_test = {hash(vector.tobytes()) for block in test for vector in block}
    vectors = (vector for block in pool for vector in block)
    if twins := [row for row, vector in enumerate(vectors) if hash(vector.tobytes()) in in_test]:
        return [f"These rows of the file's pool are in the test set too, which flatters accuracy: {first_few(twins)}."]
    return []
