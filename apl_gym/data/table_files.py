"""The files that hold a label table, each read into a `Grid` of text: delimited text, workbooks, JSON and parquet."""

import io
import itertools
import json
import re
import zipfile
import zlib
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from apl_gym.data import parquet
from apl_gym.data.images import SUFFIX_PATTERN
from apl_gym.data.source import PART_NAMES, part_named
from apl_gym.data.table_columns import (
    SAMPLE_ROWS,
    Grid,
    NotLabelsError,
    TableChoices,
    has_path_heading,
    has_usual_header,
    is_image_name,
)
from apl_gym.errors import InputError
from apl_gym.utils.text import (
    DELIMITERS,
    HEADER_WITHIN_LINES,
    DecodedText,
    Table,
    TableRow,
    check_file_size,
    first_few,
    folded,
    read_table,
    read_text,
)

TEXT_SUFFIXES = (".csv", ".tsv", ".txt", ".tab")
WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
TABLE_SUFFIXES = (*TEXT_SUFFIXES, *WORKBOOK_SUFFIXES, *JSON_SUFFIXES, *parquet.PARQUET_SUFFIXES)
MAX_TABLE_BYTES = 10**9
MAX_CELLS = 50 * 10**6

_PATH_THEN_LABEL = re.compile(rf"(.*?(?:{SUFFIX_PATTERN})|\S+)(?:\s+(.*))?", re.IGNORECASE)
_FILLED_CELL = re.compile(rb'<(?:\w+:)?c [^<>]*?\br="([A-Z]{1,3})(\d{1,7})"[^<>]*(?<!/)><[^/]')
_NOT_RECORDS = "It must be a list of records, a record on each line, or an object with a label for each path."


def read_grid(path: Path, choices: TableChoices) -> Grid:
    """Read a table of any kind. Call it within `reading`, to name the file.

    Raises:
        InputError: If it is damaged or too large, or it is not clear which sheet is meant.
        OSError: If it cannot be read.
    """
    suffix = path.suffix.lower()
    if suffix in parquet.PARQUET_SUFFIXES:
        return read_shards(path, [path], choices)
    check_file_size(path, MAX_TABLE_BYTES)
    if suffix in WORKBOOK_SUFFIXES:
        return _read_workbook(path, choices)
    text = read_text(path)
    if not text.text.strip():
        raise NotLabelsError("It is empty.")
    return replace(_read_json(text, choices) if suffix in JSON_SUFFIXES else _read_delimited(text, choices), text=text)


def read_shards(path: Path, shards: Sequence[Path], choices: TableChoices) -> Grid:
    """Read the parquet files of one data set, with the arguments of `parquet.unpack_shards`."""
    folder = parquet.unpack_shards(path, shards, choices.path_column)
    column, records = parquet.read_records(folder)
    grid = _from_records(enumerate(records, 1))
    return replace(grid, images=folder, image_column=column) if any(folder.glob("[!.]*")) else grid


def _read_delimited(text: DecodedText, choices: TableChoices) -> Grid:
    try:
        table = read_table(text, lambda table: has_usual_header(table.header))
    except InputError:
        delimiter = max(DELIMITERS, key=lambda delimiter: _regularity(Table(text, delimiter)))
        if _regularity(table := Table(text, delimiter)) >= 0.5:
            return replace(_from_rows(table.rows(), choices), delimiter=delimiter)
        found = ((line, _PATH_THEN_LABEL.fullmatch(each.strip())) for line, each in enumerate(text.lines, 1))
        return _from_rows(_spaced([TableRow(line, list(match.groups(""))) for line, match in found if match]), choices)
    return Grid(table.header, [row for row in table.body() if any(row.cells)], delimiter=table.delimiter)


def _spaced(rows: list[TableRow]) -> list[TableRow]:
    """Split what follows the path if it ends in a split or is all numbers. Any other spaces are the label's own."""
    words = [row.cells[1].split() for row in rows]
    ends = Counter(PART_NAMES.get(each[-1].lower()) if len(each) > 1 else None for each in words)
    if ends.pop(None, 0) < ends.total() and {"pool"} < ends.keys():  # "freight train" alone is a class
        return [TableRow(line, [cells[0], *cells[1].rsplit(maxsplit=1)]) for line, cells in rows]
    if 2 * sum(len(each) > 1 and all(re.fullmatch(r"-?[\d.]+", word) for word in each) for each in words) > len(rows):
        return [TableRow(row.line, [row.cells[0], *each]) for row, each in zip(rows, words, strict=True)]
    return rows


def _regularity(table: Table) -> float:
    """Return the share of the first rows that have the commonest number of cells above one."""
    try:
        widths = Counter(len(row.cells) for row in itertools.islice(table.rows(), SAMPLE_ROWS) if any(row.cells))
    except InputError:  # a wrong delimiter can leave a quotation mark open
        return 0
    return max((count for width, count in widths.items() if width > 1), default=0) / max(1, widths.total())


def _from_rows(given: Iterable[TableRow], choices: TableChoices) -> Grid:
    """Find the header below any titles. A table may have none."""
    rows = [row for row in given if any(row.cells)]
    top = [row.cells for row in rows[:HEADER_WITHIN_LINES]]
    filled = [sum(map(bool, cells)) for cells in top]
    least = min(2, max(filled, default=0))
    first_image = next(
        (n for n, cells in enumerate(top) if any(map(is_image_name, cells)) and filled[n] >= least), None
    )
    above = [number for number in range(len(top[:first_image])) if filled[number] >= least]
    usual = [number for number in above if has_usual_header(top[number])]
    if headed := usual or [number for number in above if has_path_heading(top[number], choices)]:
        return Grid(top[headed[0]], rows[headed[0] + 1 :])
    start = min(above, default=0) if first_image is None else first_image
    while start and _is_data(top[start - 1], rows[start:]):
        start -= 1
    if first_image is None and top and not _is_data(top[start], rows[start + 1 :]):
        start += 1
    return Grid(top[start - 1] if start - 1 in above else [], rows[start:])


def _is_data(cells: list[str], below: list[TableRow]) -> bool:
    """Tell a row from a header: it holds a number, or a value that recurs in its column."""
    filled = list(filter(None, cells))
    if filled == list(map(str, range(len(filled)))):  # as pandas heads columns without names
        return False
    others = (row.cells for row in below if row.cells != cells)
    recurs = any(cell and cell == other for row in others for cell, other in zip(cells, row, strict=False))
    return recurs or (bool(filled) and filled[0].isdecimal())


def _read_workbook(path: Path, choices: TableChoices) -> Grid:
    sheets = {name: _from_rows(rows, choices) for name, rows in _sheets(path, choices.sheet)}
    sheets = {name: grid for name, grid in sheets.items() if grid.rows or len(sheets) == 1}
    sheets = {name: grid for name, grid in sheets.items() if grid.names_images(choices)} or sheets
    if not sheets:
        raise NotLabelsError("It is empty.")
    first, *others = sheets.values()
    parts = [part_named(name) for name in sheets]
    if not others:
        return first
    if (
        None in parts
        or len(set(parts)) < len(parts)
        or not first.header
        or any(first.header != g.header for g in others)
    ):
        raise InputError(
            f"The table may be in any of the sheets {first_few(list(map(repr, sheets)), 20)}. "
            "Name one with `sheet` (--sheet)."
        )
    rows = [
        TableRow(line, [str(part), *cells])
        for part, grid in zip(parts, sheets.values(), strict=True)
        for line, cells in grid.rows
    ]
    return Grid(["" if "split" in map(folded, first.header) else "split", *first.header], rows)


def _sheets(path: Path, chosen: str | None) -> Iterator[tuple[str, list[TableRow]]]:
    """Yield the rows of the chosen sheet, or else of each visible one."""
    from python_calamine import CalamineError, CalamineWorkbook, SheetTypeEnum, SheetVisibleEnum

    content, tells_merges = path.read_bytes(), path.suffix.lower() != ".ods"
    try:
        _check_workbook_size(content)
        book = CalamineWorkbook.from_filelike(io.BytesIO(content))
        sheets = [sheet for sheet in book.sheets_metadata if sheet.typ == SheetTypeEnum.WorkSheet]
        names = [sheet.name for sheet in sheets if sheet.visible == SheetVisibleEnum.Visible]
        if chosen and not (names := [sheet.name for sheet in sheets if folded(sheet.name) == folded(chosen)]):
            raise InputError(f"It has no sheet {chosen!r}, but {first_few([repr(each.name) for each in sheets], 20)}.")
        for name in names:
            sheet = book.get_sheet_by_name(name, load_merged_cells=tells_merges)
            values = sheet.to_python(skip_empty_area=False)
            merged = sheet.merged_cell_ranges if tells_merges else []
            for (top, left), (bottom, _) in merged:  # one label beside several images
                for row in values[top + 1 : bottom + 1]:
                    row[left : left + 1] = values[top][left : left + 1]
            yield name, [TableRow(line, list(map(_as_text, row))) for line, row in enumerate(values, 1)]
    except (CalamineError, zipfile.BadZipFile, zlib.error, EOFError) as error:
        raise InputError(f"It is damaged, has a password, or is no workbook: {str(error).rstrip('.')}.") from None


def _check_workbook_size(content: bytes) -> None:
    """The reader holds a sheet's whole rectangle, and ends the process if there is no memory for that."""
    if not zipfile.is_zipfile(file := io.BytesIO(content)):
        return
    with zipfile.ZipFile(file) as book:
        if sum(member.file_size for member in book.infolist()) > MAX_TABLE_BYTES:
            raise InputError(f"It unpacks to more than {MAX_TABLE_BYTES:,} bytes.")
        for name in (name for name in book.namelist() if re.fullmatch(r"xl/worksheets/[^/]+\.xml", name)):
            # Not the size that the sheet states, which may be absent, and counts cells that have only a format.
            last, width, height = b"", 0, 0
            for cell in _FILLED_CELL.finditer(book.read(name)):
                if (len(cell[1]), cell[1]) > (len(last), last):
                    last = cell[1]
                    width = sum((letter - 64) * 26**place for place, letter in enumerate(last[::-1]))
                if width * (height := max(height, int(cell[2]))) > MAX_CELLS:
                    corner = f"{last.decode()}{height}"
                    raise InputError(f"A sheet reaches to the cell {corner}; the limit is {MAX_CELLS:,} cells.")


def _read_json(text: DecodedText, choices: TableChoices) -> Grid:
    try:
        found, numbers = _parse_json(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"It is not valid JSON: {error}.") from None
    if isinstance(found, dict):
        found = _rows_of_object(found, choices)
    if not isinstance(found, list):
        raise NotLabelsError(_NOT_RECORDS)
    numbered = list(zip(numbers, found, strict=False))
    if all(isinstance(each, list) for each in found):
        return _from_rows((TableRow(line, list(map(_as_text, each))) for line, each in numbered), choices)
    if not all(isinstance(each, dict) for each in found):
        raise NotLabelsError(_NOT_RECORDS)
    return _from_records((line, record) for line, each in numbered for record in _flattened_task(each))


def _rows_of_object(found: dict[str, Any], choices: TableChoices) -> list[Any]:
    """Return the rows of a table that is one JSON object, whose keys may be columns, parts, classes or paths."""
    lists = {key: value for key, value in found.items() if isinstance(value, list)}
    objects = {key: value for key, value in found.items() if isinstance(value, dict)}
    items = [(key, item) for key, some in lists.items() for item in some]
    if len(lists) == 1 and not any(map(is_image_name, found)):
        return [item for _, item in items]
    if {"columns", "data"} <= lists.keys():  # pandas' "split"
        return [lists["columns"], *lists["data"]]
    if len(objects) == len(found) or len(lists) == len(found):
        columns = objects or {key: dict(enumerate(some)) for key, some in lists.items()}
        if has_path_heading(list(found), choices) and len(set(map(len, columns.values()))) == 1:
            return [{key: cells.get(row) for key, cells in columns.items()} for row in next(iter(columns.values()))]
        if objects:
            return [each if has_path_heading(each, choices) else {"path": key} | each for key, each in objects.items()]
        if all(folded(key) in PART_NAMES and isinstance(item, dict) for key, item in items):
            return [item | {"split": key} for key, item in items]
        if all(isinstance(item, str) and is_image_name(item) for _, item in items):
            return [{"path": item, "label": key} for key, item in items]
    is_nested = objects or any(isinstance(item, dict) for _, item in items)
    if is_nested or any(len(_as_text(value)) > 1000 for value in found.values()):
        raise NotLabelsError(_NOT_RECORDS)
    return [{"path": path, "label": label} for path, label in found.items()]


def _parse_json(text: DecodedText) -> tuple[Any, Iterable[int]]:
    """Parse one document, or one on each line. Also return the numbers by which messages call the records."""
    lines = {number: line for number, line in enumerate(text.lines, 1) if line.strip()}
    try:
        whole = json.loads(text.text)
    except json.JSONDecodeError as error:
        if error.msg != "Extra data":
            raise
        records = []
        for number, line in lines.items():
            try:
                records.append(json.loads(line))
            except json.JSONDecodeError as fault:
                raise ValueError(f"{fault.msg}: line {number} column {fault.colno}") from None
        return records, lines
    is_record = isinstance(whole, dict) and has_usual_header(list(whole))
    is_record = is_record and not all(isinstance(value, list | dict) for value in whole.values())
    return [whole] if is_record else whole, itertools.count(1)


def _flattened_task(task: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """Turn a task of Label Studio's full export into records as its short one has them. Other records pass."""
    annotations = task.get("annotations", task.get("completions"))
    if not isinstance(task.get("data"), dict) or not isinstance(annotations, list):
        yield task
        return
    given = [each for each in annotations if isinstance(each, dict) and not each.get("was_cancelled")]
    # The task's own fields come with the import, and may hold an older label. Its predictions are no answers.
    fields = {name: value for name, value in task["data"].items() if is_image_name(_as_text(value)) or name == "split"}
    for annotation in [each for each in given if each.get("ground_truth")] or given or [{}]:
        record = dict(fields or task["data"])
        for result in annotation.get("result") or ():
            if isinstance(result, dict) and result.get("type") in ("choices", "taxonomy"):
                record[str(result.get("from_name"))] = result.get("value")
        yield record


def _from_records(records: Iterable[tuple[int, Mapping[str, Any]]]) -> Grid:
    numbered = list(records)
    header = list(dict.fromkeys(name for _, record in numbered for name in record))
    if len(header) * len(numbered) > MAX_CELLS:
        raise InputError(f"It has {len(numbered):,} rows of {len(header):,} columns; the limit is {MAX_CELLS:,} cells.")
    rows = [TableRow(line, [_as_text(record.get(name)) for name in header]) for line, record in numbered]
    return Grid(header, rows, is_export=True)


def _as_text(value: object) -> str:
    """Write a typed value as a CSV file would hold it."""
    if value is None or value != value:  # NaN is how pandas writes a gap
        return ""
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    return json.dumps(value, ensure_ascii=False) if isinstance(value, list | dict) else str(value).strip()
