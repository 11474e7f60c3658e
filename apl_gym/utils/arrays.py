"""Going through an array a block of rows at a time."""

import numpy as np


def in_blocks(array: np.ndarray, size: int) -> list[np.ndarray]:
    """Split an array into blocks of `size` rows. The last may be shorter, and an empty array gives one empty block."""
    return np.split(array, range(size, len(array), size))
