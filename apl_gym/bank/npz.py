"""An .npz file whose shapes can be seen, and whose arrays can be read in blocks, without loading it.

The embedding file: a bank as an .npz without pickles.
"""

import contextlib
import dataclasses
import difflib
import functools
import math
import os
import tokenize
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import numpy as np

from apl_gym.bank import memmap as mapping
from apl_gym.bank.bank import LABELS, VECTORS, Bank, as_text, check_shapes, class_numbers, doubts, twin_notes, unit_rows
from apl_gym.bank.cache import BankWriter, cached_bank, key_of
from apl_gym.config.env_settings import check_template
from apl_gym.errors import AplError, InputError
from apl_gym.utils import text as limits
from apl_gym.utils.files import atomic_open
from apl_gym.utils.text import readable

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


VERSION = 1
LISTS = (*LABELS, "class_names", "pool_names")
KNOWN = (*VECTORS, *LISTS, "backbone", "template", "split", "logit_scale", "first_label", "version")


def save_bank(bank: Bank, path: str | os.PathLike[str]) -> None:
    """Write an embedding file. One that is already at `path` is replaced only by a complete one."""
    arrays = {name: np.asarray(value) for name, value in vars(bank).items() if value is not None and name in KNOWN}
    if not any(0 in arrays[name] for name in LABELS if name in arrays):
        arrays["first_label"] = np.array(0)
    with atomic_open(Path(path).expanduser()) as file:
        np.savez(file, allow_pickle=False, version=VERSION, **arrays)


def load_bank(path: str | os.PathLike[str]) -> Bank:
    """Read and check an embedding file. A large one is unpacked into the cache once, and mapped from there."""
    path = Path(path).expanduser()
    try:
        zipped = zipfile.ZipFile(path)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    except DAMAGE:
        raise InputError(f"{path} is not an .npz file, or is cut short. Write it with numpy.savez.") from None
    try:
        with zipped:
            bank = _load(Archive(zipped))
    except (InputError, UnicodeError) as error:
        raise InputError(f"Cannot use the embedding file {path}. {error}") from None
    names = tuple(map(readable, bank.class_names))
    notes = (*bank.notes, *doubts(names, bank.logit_scale))
    return dataclasses.replace(bank, name=path.stem, class_names=names, notes=notes)


def _load(archive: Archive) -> Bank:
    version = _number(archive, "version")
    if version not in (None, VERSION):
        raise InputError(f"It has format version {version:g}, and this apl-gym reads version {VERSION}.")
    shapes = _shapes(archive)
    check_shapes(shapes)
    fields = _fields(archive)
    vectors = [name for name in VECTORS if name in shapes]
    largest = max(archive.members[name].file_size for name in vectors)

    def unpack(writer: BankWriter) -> dict[str, Any]:
        for name, array in _lists(archive, shapes, fields["class_names"]).items():
            writer.add(name, array)
        for name in vectors:
            writer.add_blocks(name, shapes[name][0], _unit_blocks(archive, name))
        return fields | {"name": "embedding file", "notes": _notes(archive, shapes)}

    if largest > mapping.MAP_ABOVE_BYTES:
        try:
            return cached_bank(key_of({name: (m.CRC, m.file_size) for name, m in archive.members.items()}), unpack)
        except AplError as error:
            # Below the bulky size the cache serves only to share the arrays, so one that cannot be written is no fault.
            if isinstance(error, InputError) or mapping.is_bulky(largest):
                raise
    fields |= {name: np.concatenate(list(_unit_blocks(archive, name))) for name in vectors}
    fields |= _lists(archive, shapes, fields["class_names"])
    return Bank(**fields, notes=_notes(archive, shapes))


def _shapes(archive: Archive) -> dict[str, tuple[int, ...]]:
    """The shapes of the arrays in use. A column counts as a list, and an empty optional array as absent."""
    shapes: dict[str, tuple[int, ...]] = {}
    for name in archive.members:
        shape = archive.shape(name) if name in (*VECTORS, *LISTS) else ()
        if 0 not in shape or name in ("pool", "text", "class_names"):
            shapes[name] = (math.prod(shape),) if name in LISTS and len(shape) == 2 and 1 in shape else shape
    return shapes


def _fields(archive: Archive) -> dict[str, Any]:
    fields: dict[str, Any] = {"class_names": tuple(as_text(archive.read("class_names")).ravel().tolist())}
    if not all(name.strip() for name in fields["class_names"]):
        raise InputError("One of 'class_names' is empty.")
    for name in ("backbone", "template", "split"):
        if name in archive.members and (text := as_text(_single(archive, name)).item()):
            fields[name] = text
    try:
        check_template(fields.get("template", "{}"))
    except ValueError as error:
        raise InputError(f"'template' is {fields['template']!r}, but {error}.") from None
    if (scale := _number(archive, "logit_scale")) is not None:
        if scale <= 0:
            raise InputError(f"'logit_scale' must be above 0, not {scale:g}.")
        fields["logit_scale"] = scale
    return fields


def _lists(archive: Archive, shapes: dict[str, tuple[int, ...]], class_names: tuple[str, ...]) -> dict[str, np.ndarray]:
    first = _number(archive, "first_label")
    labels = {name: archive.read(name).ravel() for name in LABELS if name in shapes}
    lists = class_numbers(labels, class_names, None if first is None else int(first))
    if "pool_names" in shapes:
        lists["pool_names"] = as_text(archive.read("pool_names")).ravel()
    return lists


def _notes(archive: Archive, shapes: dict[str, tuple[int, ...]]) -> tuple[str, ...]:
    absent = [name for name in KNOWN if name not in archive.members]
    notes = [
        f"The file's {name!r} is not used. Should it be called {meant!r}?"
        for name in archive.members
        if name not in KNOWN
        for meant in difflib.get_close_matches(name.lower(), absent, n=1, cutoff=0.8)
    ]
    return (*notes, *twin_notes(shapes, functools.partial(_unit_blocks, archive)))


def _unit_blocks(archive: Archive, name: str) -> Iterator[np.ndarray]:
    row = 0
    for block in archive.blocks(name):
        yield unit_rows(block, name, row)
        row += len(block)


def _single(archive: Archive, name: str) -> np.ndarray:
    if math.prod(shape := archive.shape(name)) != 1:
        raise InputError(f"{name!r} must be one value, but its shape is {shape}.")
    return archive.read(name)


def _number(archive: Archive, name: str) -> float | None:
    if name not in archive.members:
        return None
    value = _single(archive, name)
    if value.dtype.kind not in "fiu" or not np.isfinite(value).all():
        raise InputError(f"{name!r} must be a number, not {value.item()!r}.")
    return float(value.item())
