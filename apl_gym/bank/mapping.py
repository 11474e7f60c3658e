"""Memory-mapped arrays, and references to them that are cheap to pickle."""

import math
import mmap
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np

from apl_gym.errors import InputError

MAP_ABOVE_BYTES = 8 << 20  # so that envs and workers share the array


def is_bulky(size: int) -> bool:
    """Whether an array of this many bytes is too large to read whole, or to copy into a pickle."""
    return size > 8 * MAP_ABOVE_BYTES


def open_array(file: Path) -> np.ndarray:
    """Unless it is bulky, the array can be changed as if it had been read whole: the file never is."""
    if (size := file.stat().st_size) <= MAP_ABOVE_BYTES:
        return np.load(file)
    return np.load(file, mmap_mode="r" if is_bulky(size) else "c")


@dataclass(frozen=True)
class MappedArray:
    """Where a mapped array lies: the leading `shape` of a `whole` array in a file."""

    file: Path
    offset: int
    dtype: np.dtype
    whole: tuple[int, ...]
    shape: tuple[int, ...]

    @classmethod
    def of(cls, array: object) -> Self | None:
        if not isinstance(array, np.ndarray):
            return None
        whole = array
        while isinstance(whole.base, np.ndarray):
            whole = whole.base
        if not (isinstance(whole, np.memmap) and isinstance(whole.base, mmap.mmap) and whole.filename):
            return None
        leading = (array.ctypes.data, array.strides, array.dtype) == (whole.ctypes.data, whole.strides, whole.dtype)
        if not leading or whole.mode == "c" or not whole.flags.c_contiguous:
            return None
        return cls(Path(whole.filename), whole.offset, whole.dtype, whole.shape, array.shape)

    @property
    def whole_bytes(self) -> int:
        return math.prod(self.whole) * self.dtype.itemsize

    def open(self) -> np.ndarray:
        try:
            whole = np.memmap(self.file, self.dtype, "r", self.offset, self.whole)
        except (OSError, ValueError) as error:
            raise InputError(f"This bank was pickled by reference to {self.file}, which is gone: {error}") from None
        return whole[tuple(map(slice, self.shape))]
