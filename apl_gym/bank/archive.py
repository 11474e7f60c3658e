"""An .npz file whose shapes can be seen, and whose arrays can be read in blocks, without loading it."""

import contextlib
import math
import tokenize
import zipfile
import zlib
from collections.abc import Iterator
from typing import IO

import numpy as np

from apl_gym.data import limits
from apl_gym.errors import InputError

BLOCK_BYTES = 4 << 20
# RuntimeError is zipfile's word for a password, and for a compression method that it lacks.
DAMAGE = (zipfile.BadZipFile, zlib.error, EOFError, OSError, ValueError, RuntimeError, SyntaxError, tokenize.TokenError)


class Archive:
    def __init__(self, zipped: zipfile.ZipFile) -> None:
        self._zipped = zipped
        self.members = {
            member.filename.removesuffix(".npy"): member
            for member in zipped.infolist()
            if member.filename.endswith(".npy")
        }
        self.size = sum(member.file_size for member in self.members.values())
        if self.size > limits.MAX_EMBEDDING_BYTES:
            raise InputError(
                f"It unpacks to {self.size / 1e9:,.0f} GB; the limit is {limits.MAX_EMBEDDING_BYTES / 1e9:,.0f} GB."
            )

    def shape(self, name: str) -> tuple[int, ...]:
        with self._open(name) as (_, shape, _, _):
            return shape

    def read(self, name: str) -> np.ndarray:
        with self._open(name) as (file, *_):
            file.seek(0)
            return np.lib.format.read_array(file, allow_pickle=False)

    def blocks(self, name: str) -> Iterator[np.ndarray]:
        with self._open(name) as (file, shape, by_columns, dtype):
            row_bytes = math.prod(shape[1:]) * dtype.itemsize
            step = max(1, BLOCK_BYTES // max(1, row_bytes))
            whole = self.read(name) if by_columns else None
            for start in range(0, shape[0], step):
                if whole is None:
                    yield np.frombuffer(file.read(step * row_bytes), dtype).reshape(-1, *shape[1:])
                else:
                    yield whole[start : start + step]

    @contextlib.contextmanager
    def _open(self, name: str) -> Iterator[tuple[IO[bytes], tuple[int, ...], bool, np.dtype]]:
        try:
            with self._zipped.open(self.members[name]) as file:
                first_format = np.lib.format.read_magic(file) == (1, 0)
                read = np.lib.format.read_array_header_1_0 if first_format else np.lib.format.read_array_header_2_0
                shape, by_columns, dtype = read(file)
                if dtype.hasobject:
                    raise InputError(
                        f"{name!r} holds Python objects, which would need a pickle. Save text as "
                        "np.array(values, dtype=str), and leave out what is None."
                    )
                if file.tell() + math.prod(shape) * dtype.itemsize != self.members[name].file_size:
                    raise ValueError(f"its size does not fit its shape {shape}")
                yield file, shape, by_columns, dtype
        except InputError:
            raise
        except DAMAGE as error:
            raise InputError(f"{name!r} is damaged: {error}.") from None
