"""How a bank's large arrays reach another process without a copy for each."""

import mmap
import multiprocessing.context
import multiprocessing.heap
import sys
import weakref
from dataclasses import dataclass
from multiprocessing.reduction import ForkingPickler
from typing import Any, Self

import numpy as np

from apl_gym.bank import mapping
from apl_gym.bank.mapping import MappedArray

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
    if mapped is not None and (worker is not None or mapping.is_bulky(mapped.whole_bytes)):
        return mapped
    if worker is not None and value.nbytes > mapping.MAP_ABOVE_BYTES and not value.dtype.hasobject:
        return SharedArray.of(value, worker)
    return np.asarray(value)


def unpickled(value: object) -> object:
    return value.open() if isinstance(value, MappedArray | SharedArray) else value
