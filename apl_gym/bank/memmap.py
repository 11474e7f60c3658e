"""Memory-mapped arrays, and references to them that are cheap to pickle.

How a bank's large arrays reach another process without a copy for each.
"""

import math
import mmap
import multiprocessing.context
import multiprocessing.heap
import sys
import weakref
from dataclasses import dataclass
from multiprocessing.reduction import ForkingPickler
from pathlib import Path
from typing import Any, Self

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


# An arena is a nameless file that the system frees when its last user ends, however that ends.
_ARENAS: dict[int, multiprocessing.heap.Arena] = {}  # by the id of the array, for as long as that lives
_HANDLES: weakref.WeakKeyDictionary[Any, dict[Any, bytes]] = weakref.WeakKeyDictionary()  # by worker and arena


@dataclass(frozen=True)
class SharedArray:
    """An array in shared memory, which only the worker that it was made for can open."""

    handle: bytes
    dtype: np.dtype
    shape: tuple[int, ...]

    @classmethod
    def of(cls, array: np.ndarray, worker: object) -> Self:
        arena, handles = _arena_with(array), _HANDLES.setdefault(worker, {})
        key = weakref.ref(arena)
        if key not in handles:  # a worker cannot be handed one file twice
            handles[key] = bytes(ForkingPickler.dumps(arena))
        return cls(handles[key], array.dtype, array.shape)

    def open(self) -> np.ndarray:
        """What a worker writes stays its own, as in a copy. Windows has no file to map so, and gets it read-only."""
        arena = ForkingPickler.loads(self.handle)
        if sys.platform == "win32":
            return np.ndarray(self.shape, self.dtype, memoryview(arena.buffer).toreadonly())
        return np.ndarray(self.shape, self.dtype, mmap.mmap(arena.fd, arena.size, access=mmap.ACCESS_COPY))


def _arena_with(array: np.ndarray) -> multiprocessing.heap.Arena:
    arena = _ARENAS.get(id(array))
    if arena is None:
        weakref.finalize(array, _ARENAS.pop, id(array), None)
    elif np.array_equal(np.ndarray(array.shape, array.dtype, arena.buffer), array):  # its owner may have changed it
        return arena
    arena = multiprocessing.heap.Arena(array.nbytes)
    np.ndarray(array.shape, array.dtype, arena.buffer)[...] = array
    _ARENAS[id(array)] = arena
    return arena


def for_pickling(value: object) -> object:
    """A field of a bank, or a reference to it. Only a starting worker gets one that would not last."""
    if not isinstance(value, np.ndarray):
        return value
    worker, mapped = multiprocessing.context.get_spawning_popen(), MappedArray.of(value)
    if mapped is not None and (worker is not None or is_bulky(mapped.whole_bytes)):
        return mapped
    if worker is not None and value.nbytes > MAP_ABOVE_BYTES and not value.dtype.hasobject:
        return SharedArray.of(value, worker)
    return np.asarray(value)


def unpickled(value: object) -> object:
    return value.open() if isinstance(value, MappedArray | SharedArray) else value
