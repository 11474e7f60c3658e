"""Memory-mapped arrays, through which processes share a bank instead of each holding a copy.

A large array is pickled as the path of a file, which the receiving process maps. An array that has no file of its own
is written to a temporary one. That is removed with the array or, if the process is killed, by the next process that
writes one.
"""

import contextlib
import math
import mmap
import os
import tempfile
import uuid
import weakref
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np

from apl_gym.errors import InputError
from apl_gym.utils.files import file_lock

MAP_ABOVE_BYTES = 8 << 20
"""The size above which an array is mapped, so that envs and workers share it."""

MAX_PICKLED_BYTES = 256 << 20
"""The size up to which a pickle holds an array's values beside its temporary file, and so can outlive that."""

_TEMPORARY_PREFIX = "apl-gym-array-"
_temporary_files: dict[int, Path] = {}  # by the id of the array, for as long as that lives


def is_bulky(size: int) -> bool:
    """Tell whether an array of this many bytes is too large to read whole from its file, or to copy from there."""
    return size > 8 * MAP_ABOVE_BYTES


def open_array(file: Path) -> np.ndarray:
    """Read a .npy file, or map it if it is large.

    Unless it is bulky, the array can be changed as if it had been read whole. The file never changes.
    """
    if (size := file.stat().st_size) <= MAP_ABOVE_BYTES:
        return np.load(file)
    return np.load(file, mmap_mode="r" if is_bulky(size) else "c")


@dataclass(frozen=True)
class MappedArray:
    """A reference to a read-only mapped array: the leading `shape` of an array of shape `whole` in a file."""

    file: Path
    offset: int
    dtype: np.dtype
    whole: tuple[int, ...]
    shape: tuple[int, ...]

    @classmethod
    def of(cls, array: np.ndarray) -> Self | None:
        """Return the reference to an array, or None if it is not the leading part of what a file holds."""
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
        """The size of the whole array in the file."""
        return math.prod(self.whole) * self.dtype.itemsize

    def open(self) -> np.ndarray:
        """Map the array in this process."""
        try:
            whole = np.memmap(self.file, self.dtype, "r", self.offset, self.whole)
        except (OSError, ValueError) as error:
            raise InputError(f"This bank was pickled by reference to {self.file}, which is gone: {error}") from None
        return whole[tuple(map(slice, self.shape))]


@dataclass(frozen=True)
class SharedArray:
    """A reference to an array's temporary file.

    Attributes:
        file: The .npy file.
        values: The array itself, up to `MAX_PICKLED_BYTES`. It is used only if the file has gone.
    """

    file: Path
    values: np.ndarray | None

    def open(self) -> np.ndarray:
        """Map the array in this process. What is written to it stays in this process, as with a copy."""
        try:
            return np.load(self.file, mmap_mode="c")
        except (OSError, ValueError, EOFError):
            if self.values is not None:
                return self.values
            raise InputError(
                f"This bank was pickled by reference to {self.file}, which is gone: it lasts only as long as the "
                "original bank. To keep a large bank, or send it to another machine, write it with "
                "apl_gym.bank.npz.save_bank."
            ) from None


def pack(value: object) -> object:
    """Return what stands for a field of a bank in its pickle: a reference for a large array, or else the value."""
    if not isinstance(value, np.ndarray):
        return value
    if (mapped := MappedArray.of(value)) is not None and is_bulky(mapped.whole_bytes):
        return mapped
    values = np.asarray(value)
    if value.nbytes > MAP_ABOVE_BYTES and not value.dtype.hasobject:
        with contextlib.suppress(OSError):  # without room for the file, each process gets a copy
            return SharedArray(_temporary_file(value), values if value.nbytes <= MAX_PICKLED_BYTES else None)
    return values


def unpack(value: object) -> object:
    """Return the field for which `pack` gave this value."""
    return value.open() if isinstance(value, MappedArray | SharedArray) else value


def _temporary_file(array: np.ndarray) -> Path:
    """Return a file that holds the array as it is now. It is written again only if the array has been changed."""
    if (file := _temporary_files.get(id(array))) is not None and _holds(file, array):
        return file
    folder = Path(tempfile.gettempdir())
    _remove_leftovers(folder)
    file = folder / f"{_TEMPORARY_PREFIX}{uuid.uuid4().hex}.npy"
    with contextlib.ExitStack() as cleanup:
        # The lock is held for as long as the file exists, so a file whose lock is free has lost its process.
        cleanup.callback(_remove, file)
        cleanup.enter_context(file_lock(file.with_suffix(".lock"), wait=False))
        file.touch(mode=0o600, exist_ok=False)
        np.save(file, array, allow_pickle=False)
        weakref.finalize(array, _release, id(array), os.getpid(), cleanup.pop_all())
    _temporary_files[id(array)] = file
    return file


def _holds(file: Path, array: np.ndarray) -> bool:
    try:
        stored = np.load(file, mmap_mode="r")
    except (OSError, ValueError, EOFError):
        return False
    return stored.dtype == array.dtype and np.array_equal(stored, array)


def _release(array_id: int, owner: int, cleanup: contextlib.ExitStack) -> None:
    _temporary_files.pop(array_id, None)
    if os.getpid() == owner:  # a forked child must leave its parent's file
        cleanup.close()


def _remove_leftovers(folder: Path) -> None:
    """Remove the temporary files of processes that have died. Those in use, and other users', stay."""
    for file in folder.glob(f"{_TEMPORARY_PREFIX}*.npy"):
        with contextlib.suppress(OSError, InputError):
            with file_lock(file.with_suffix(".lock"), wait=False):
                pass
            _remove(file)


def _remove(file: Path) -> None:
    for path in (file, file.with_suffix(".lock")):
        with contextlib.suppress(OSError):  # Windows refuses while the file is mapped; it is then a leftover
            path.unlink()
