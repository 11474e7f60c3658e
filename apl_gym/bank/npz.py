"""The embedding file: a bank as an .npz without pickles."""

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

from apl_gym.bank import memmap
from apl_gym.bank.bank import (
    FILES,
    LABELS,
    TEACHER_LOGITS,
    VECTORS,
    Bank,
    as_strings,
    check_logits,
    check_shapes,
    class_indices,
    duplicate_notes,
    suspicious_values,
    unit_rows,
    without_held_out_junk,
)
from apl_gym.bank.cache import BankWriter, cached_bank, key_of
from apl_gym.config.env_settings import check_template
from apl_gym.data.pixel_scale import PixelScale
from apl_gym.errors import AplError, InputError
from apl_gym.utils.files import atomic_open
from apl_gym.utils.text import readable

VERSION = 1
MAX_EMBEDDING_BYTES = 128 * 10**9
BLOCK_BYTES = 4 << 20

# RuntimeError is zipfile's word for a password, and for a compression method that it lacks.
_DAMAGE_ERRORS = (
    zipfile.BadZipFile,
    zlib.error,
    EOFError,
    OSError,
    ValueError,
    RuntimeError,
    SyntaxError,
    tokenize.TokenError,
)

_LISTS = (*LABELS, "class_names", "pool_names", "teachers")
_TEXTS = ("backbone", "weights_digest", "template", "split", "pixel_scale")
_ARRAYS = (*VECTORS, TEACHER_LOGITS, *_LISTS)
_KNOWN_NAMES = (*_ARRAYS, *_TEXTS, "copy_groups", "logit_scale", "plain_words", "first_label", "version")


def save_bank(bank: Bank, path: str | os.PathLike[str]) -> None:
    """Write a bank as an embedding file.

    Args:
        bank: The bank to write.
        path: The .npz file. One that is there already is replaced only by a complete one.

    Raises:
        InputError: If the file cannot be written.
    """
    arrays = {
        name: np.asarray(value) for name, value in vars(bank).items() if value is not None and name in _KNOWN_NAMES
    }
    for name in ("plain_words", "teachers"):
        if not vars(bank)[name]:
            del arrays[name]
    if not any(0 in arrays[name] for name in LABELS if name in arrays):
        arrays["first_label"] = np.array(0)
    with atomic_open(Path(path).expanduser()) as file:
        np.savez(file, allow_pickle=False, version=VERSION, **arrays)


def load_bank(path: str | os.PathLike[str]) -> Bank:
    """Read and check an embedding file. A large one is unpacked into the cache once, and mapped from there.

    Args:
        path: The .npz file.

    Returns:
        The bank, named after the file, with unit embeddings and labels from 0, or −1 for junk in the pool.

    Raises:
        InputError: If the file is damaged, or its arrays do not make a bank.
    """
    path = Path(path).expanduser()
    try:
        zipped = zipfile.ZipFile(path)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    except _DAMAGE_ERRORS:
        raise InputError(f"{path} is not an .npz file, or is cut short. Write it with numpy.savez.") from None
    try:
        with zipped:
            bank = _load(NpzReader(zipped))
    except (InputError, UnicodeError) as error:
        raise InputError(f"Cannot use the embedding file {path}. {error}") from None
    names = tuple(map(readable, bank.class_names))
    notes = (*bank.notes, *suspicious_values(names, bank.logit_scale))
    return without_held_out_junk(dataclasses.replace(bank, name=path.stem, class_names=names, notes=notes))


class NpzReader:
    """An open .npz file, whose shapes can be seen and whose arrays can be read in blocks without loading it."""

    def __init__(self, zipped: zipfile.ZipFile) -> None:
        self._zipped = zipped
        self.members = {
            member.filename.removesuffix(".npy"): member
            for member in zipped.infolist()
            if member.filename.endswith(".npy")
        }
        self.size = sum(member.file_size for member in self.members.values())
        if self.size > MAX_EMBEDDING_BYTES:
            raise InputError(
                f"It unpacks to {self.size / 1e9:,.0f} GB; the limit is {MAX_EMBEDDING_BYTES / 1e9:,.0f} GB."
            )

    def shape(self, name: str) -> tuple[int, ...]:
        """Return an array's shape from its header."""
        with self._open(name) as (_, shape, _, _):
            return shape

    def read(self, name: str) -> np.ndarray:
        """Read a whole array."""
        with self._open(name) as (file, *_):
            file.seek(0)
            return np.lib.format.read_array(file, allow_pickle=False)

    def blocks(self, name: str) -> Iterator[np.ndarray]:
        """Yield an array in blocks of rows, of about `BLOCK_BYTES` each."""
        with self._open(name) as (file, shape, fortran_order, dtype):
            row_bytes = math.prod(shape[1:]) * dtype.itemsize
            step = max(1, BLOCK_BYTES // max(1, row_bytes))
            whole = self.read(name) if fortran_order else None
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
                shape, fortran_order, dtype = read(file)
                if dtype.hasobject:
                    raise InputError(
                        f"{name!r} holds Python objects, which would need a pickle. Save text as "
                        "np.array(values, dtype=str), and leave out what is None."
                    )
                if file.tell() + math.prod(shape) * dtype.itemsize != self.members[name].file_size:
                    raise ValueError(f"its size does not fit its shape {shape}")
                yield file, shape, fortran_order, dtype
        except InputError:
            raise
        except _DAMAGE_ERRORS as error:
            raise InputError(f"{name!r} is damaged: {error}.") from None


def _load(archive: NpzReader) -> Bank:
    version = _read_number(archive, "version")
    if version not in (None, VERSION):
        raise InputError(f"It has format version {version:g}, and this apl-gym reads version {VERSION}.")
    shapes = _read_shapes(archive)
    check_shapes(shapes)
    fields, groups = _read_fields(archive), _read_copy_groups(archive)
    if "teachers" in shapes:
        fields["teachers"] = tuple(as_strings(archive.read("teachers")).ravel().tolist())
    vectors = [name for name in (*VECTORS, TEACHER_LOGITS) if name in shapes]
    largest = max(archive.members[name].file_size for name in vectors)

    def unpack(writer: BankWriter) -> dict[str, Any]:
        for name, array in _read_lists(archive, shapes, fields["class_names"]).items():
            writer.add(name, array)
        if groups is not None:
            writer.add("copy_groups", groups)
        for name in vectors:
            writer.add_blocks(name, shapes[name][0], _checked_blocks(archive, name))
        return fields | {"name": "embedding file", "notes": _notes(archive, shapes, groups)}

    if largest > memmap.MAP_ABOVE_BYTES:
        try:
            return cached_bank(key_of({name: (m.CRC, m.file_size) for name, m in archive.members.items()}), unpack)
        except AplError as error:
            # Below the bulky size the cache serves only to share the arrays, so one that cannot be written is no fault.
            if isinstance(error, InputError) or memmap.is_bulky(largest):
                raise
    fields |= {name: np.concatenate(list(_checked_blocks(archive, name))) for name in vectors}
    fields |= _read_lists(archive, shapes, fields["class_names"])
    return Bank(**fields, copy_groups=groups, notes=_notes(archive, shapes, groups))


def _read_shapes(archive: NpzReader) -> dict[str, tuple[int, ...]]:
    """Return the shapes of the arrays in use. A column counts as a list, and an empty optional array as absent."""
    shapes: dict[str, tuple[int, ...]] = {}
    for name in (name for name in archive.members if name not in FILES):
        shape = archive.shape(name) if name in _ARRAYS else ()
        if 0 not in shape or name in ("pool", "text", "class_names"):
            is_list = name == "teachers" or (name in _LISTS and len(shape) == 2 and 1 in shape)
            shapes[name] = (math.prod(shape),) if is_list else shape
    return shapes


def _read_fields(archive: NpzReader) -> dict[str, Any]:
    fields: dict[str, Any] = {"class_names": tuple(as_strings(archive.read("class_names")).ravel().tolist())}
    if not all(name.strip() for name in fields["class_names"]):
        raise InputError("One of 'class_names' is empty.")
    for name in _TEXTS:
        if name in archive.members and (text := as_strings(_read_scalar(archive, name)).item()):
            fields[name] = text
    try:
        check_template(fields.get("template", "{}"))
    except ValueError as error:
        raise InputError(f"'template' is {fields['template']!r}, but {error}.") from None
    try:
        PixelScale.from_text(fields.get("pixel_scale"))
    except ValueError:
        raise InputError("'pixel_scale' is not as `apl embed` writes it. Leave it out.") from None
    if (scale := _read_number(archive, "logit_scale")) is not None:
        if scale <= 0:
            raise InputError(f"'logit_scale' must be above 0, not {scale:g}.")
        fields["logit_scale"] = scale
    if "plain_words" in archive.members:
        fields["plain_words"] = bool(_read_scalar(archive, "plain_words").item())
    return fields


def _read_lists(
    archive: NpzReader, shapes: dict[str, tuple[int, ...]], class_names: tuple[str, ...]
) -> dict[str, np.ndarray]:
    first = _read_number(archive, "first_label")
    labels = {name: archive.read(name).ravel() for name in LABELS if name in shapes}
    lists = class_indices(labels, class_names, None if first is None else int(first))
    if "pool_names" in shapes:
        lists["pool_names"] = as_strings(archive.read("pool_names")).ravel()
    return lists


def _read_copy_groups(archive: NpzReader) -> np.ndarray | None:
    if "copy_groups" not in archive.members:
        return None
    if (groups := archive.read("copy_groups")).shape[1:] != (2,) or groups.dtype != np.uint64:
        raise InputError("'copy_groups' is not as `apl embed` writes it. Leave it out.")
    return groups


def _notes(archive: NpzReader, shapes: dict[str, tuple[int, ...]], groups: np.ndarray | None) -> tuple[str, ...]:
    absent = [name for name in _KNOWN_NAMES if name not in archive.members]
    notes = [
        f"The file's {name!r} is not used. Should it be called {meant!r}?"
        for name in archive.members
        if name not in _KNOWN_NAMES
        for meant in difflib.get_close_matches(name.lower(), absent, n=1, cutoff=0.8)
    ]
    return (*notes, *duplicate_notes(shapes, functools.partial(_checked_blocks, archive), groups))


def _checked_blocks(archive: NpzReader, name: str) -> Iterator[np.ndarray]:
    row = 0
    for block in archive.blocks(name):
        if name == TEACHER_LOGITS:
            check_logits(block)
        yield block.astype(np.float32) if name == TEACHER_LOGITS else unit_rows(block, name, row)
        row += len(block)


def _read_scalar(archive: NpzReader, name: str) -> np.ndarray:
    if math.prod(shape := archive.shape(name)) != 1:
        raise InputError(f"{name!r} must be one value, but its shape is {shape}.")
    return archive.read(name)


def _read_number(archive: NpzReader, name: str) -> float | None:
    if name not in archive.members:
        return None
    value = _read_scalar(archive, name)
    if value.dtype.kind not in "fiu" or not np.isfinite(value).all():
        raise InputError(f"{name!r} must be a number, not {value.item()!r}.")
    return float(value.item())
