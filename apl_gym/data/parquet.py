"""Parquet and Arrow files, as Hugging Face's `datasets` writes them: in shards, and often with the images inside."""

import contextlib
import functools
import io
import json
import posixpath
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from apl_gym.data.archives import Unpacking, unpack_once
from apl_gym.data.image_folders import is_system_file
from apl_gym.data.images import SUFFIXES, suffix_of
from apl_gym.data.source import part_named
from apl_gym.errors import InputError
from apl_gym.utils.extras import import_extra
from apl_gym.utils.progress import progress_bar
from apl_gym.utils.text import first_few, folded, loose, shown

PARQUET_SUFFIXES = (".parquet", ".pq", ".arrow")
_RECORDS = ".records.json"
_BULKY = re.compile(r"binary|list<.*(float|double)")  # the types of other images, and of embeddings
_BATCH_ROWS = 64
_MAX_NAME_BYTES = 200


def unpack_shards(path: Path, shards: Sequence[Path], column: str | None) -> Path:
    """Return the cache's folder with the images that are inside some shards, which may be none.

    Args:
        path: The only shard, or the folder that holds them all.
        shards: The files.
        column: The column of the images, if the user has named it.

    Raises:
        InputError: If a file is damaged, or it is not clear which column has the images.
    """
    return unpack_once(path, shards, functools.partial(_unpack, path, shards, column), column or "")


def read_records(folder: Path) -> tuple[str | None, list[dict[str, Any]]]:
    """Return the column of the images that `unpack_shards` put in a folder, and the rows, with names in that column."""
    column, records = json.loads((folder / _RECORDS).read_text(encoding="utf-8"))
    return column, records


def _unpack(path: Path, shards: Sequence[Path], chosen: str | None, unpacking: Unpacking) -> None:
    arrow = import_extra("pyarrow", "parquet", "It")
    records: list[str] = []
    taken: set[str] = set()
    column, splits = chosen, _splits(path, shards)
    with progress_bar(f"Unpacking {shown(path.name)}", len(shards)) as bar:
        for shard, split in zip(shards, splits, strict=True):
            folder = "" if shard == path else f"{shard.relative_to(path).with_suffix('').as_posix()}/"
            try:
                with _opened(shard) as (schema, batches):
                    column, class_names = _image_column(schema, chosen), _class_names(schema)
                    kept = [each.name for each in schema if each.name == column or not _BULKY.search(str(each.type))]
                    rows = (row for batch in batches for row in batch.select(kept).to_pylist())
                    for number, row in enumerate(rows):
                        if column:
                            row[column] = _write_image(row[column], folder, number, taken, unpacking)
                        row |= {name: _class_name(row[name], names) for name, names in class_names.items()}
                        records.append(json.dumps(row | ({"split": split} if split else {}), default=str))
                        unpacking.reserve(len(records[-1]), is_file=False)
            except InputError:
                raise
            except (arrow.ArrowException, OSError, ValueError, LookupError, TypeError, AttributeError) as error:
                raise InputError(f"{shown(shard.name)} is damaged or cut short: {error}") from None
            bar.advance(1)
    content = f"[{json.dumps(column)}, [{','.join(records)}]]".encode()
    unpacking.write(_RECORDS, io.BytesIO(content), len(content))


def _splits(path: Path, shards: Sequence[Path]) -> list[str | None]:
    """Return each shard's split as its name gives it, or None for each if that makes no split."""
    names = [Path(shard.name) if shard == path else shard.relative_to(path) for shard in shards]
    parts = [part_named(name.as_posix()) for name in names]
    if len(folders := sorted({name.parent for name, part in zip(names, parts, strict=True) if part == "pool"})) > 1:
        raise InputError(f"It holds several data sets, in {first_few(folders)}. Give the folder of one.")
    if len(set(parts)) == 1:
        return [None] * len(shards)
    return [part or name.with_suffix("").parts[0].partition("-")[0] for part, name in zip(parts, names, strict=True)]


@contextlib.contextmanager
def _opened(shard: Path) -> Iterator[tuple[Any, Iterator[Any]]]:
    """Give a shard's schema and its batches of rows."""
    from pyarrow import ipc, parquet

    with shard.open("rb") as file:
        if file.peek().startswith(b"ARROW1"):  # Feather
            reader = ipc.open_file(file)
            yield reader.schema, map(reader.get_batch, range(reader.num_record_batches))
        elif shard.suffix.lower() == ".arrow":
            yield (stream := ipc.open_stream(file)).schema, iter(stream)
        else:
            yield (table := parquet.ParquetFile(file)).schema_arrow, table.iter_batches(_BATCH_ROWS, use_threads=False)


def _image_column(schema: Any, chosen: str | None) -> str | None:
    """Return the column with the images' bytes, or None if the rows only name files."""
    columns = [each.name for each in schema if "binary" in str(each.type) and "list<" not in str(each.type)]
    if chosen:
        chosen = dict(enumerate(schema.names, 1)).get(int(chosen), chosen) if chosen.isdecimal() else chosen
        return next((name for name in columns if folded(name) == folded(chosen)), None)
    usual = [name for name in columns if folded(name) in ("image", "img")]
    if len(columns := usual or columns) > 1:
        raise InputError(
            f"The images may be in any of the columns {first_few(list(map(repr, columns)), 20)}. "
            "Name one with `path_column` (--path-column)."
        )
    return columns[0] if columns else None


def _class_names(schema: Any) -> dict[str, list[str]]:
    """Return the names that the numbers in each column of classes stand for."""
    features = json.loads((schema.metadata or {}).get(b"huggingface", "{}")).get("info", {}).get("features") or {}
    inner = {name: each[0] if isinstance(each, list) else each.get("feature", each) for name, each in features.items()}
    is_class = {name: isinstance(each, dict) and each.get("_type") == "ClassLabel" for name, each in inner.items()}
    return {name: inner[name]["names"] for name in schema.names if is_class.get(name)}


def _class_name(number: object, names: list[str]) -> object:
    """A hidden label is −1."""
    if isinstance(number, list):
        return [_class_name(each, names) for each in number]
    return (names[number] if number >= 0 else None) if isinstance(number, int) else number


def _write_image(cell: Any, folder: str, number: int, taken: set[str], unpacking: Unpacking) -> str | None:
    """Write a row's image under its own name, or else under the row's number, and return that name."""
    content, stored = (cell.get("bytes"), cell.get("path")) if isinstance(cell, dict) else (cell, None)
    if content is None:
        return stored
    name = posixpath.basename((stored or "").replace("\\", "/"))
    is_plain = name.isprintable() and not is_system_file(name) and not set(name) & set(':*?"<>|')
    if not (is_plain and name.lower().endswith(SUFFIXES) and len(name.encode()) <= _MAX_NAME_BYTES):
        name = f"{number}{suffix_of(content)}"
    while loose(folder + name) in taken:
        name = f"{number}-{name}"
    taken.add(loose(folder + name))
    unpacking.reserve(len(content))
    unpacking.write(folder + name, io.BytesIO(content), len(content))
    return folder + name
