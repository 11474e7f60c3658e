"""Which columns of a table hold the paths, the labels and the split, and the rows that they make."""

import ast
import contextlib
import itertools
import json
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from apl_gym.data.images import SUFFIXES
from apl_gym.data.junk import means_junk
from apl_gym.data.source import PART_NAMES
from apl_gym.errors import InputError
from apl_gym.utils.text import DecodedText, TableRow, first_few, folded, from_cell

# The headings of each column, as `heading_key` gives them. Where a table has several for one column, the first is used.
HEADINGS = {
    "path": ("path", "filepath", "imagepath", "imgpath", "file", "filename", "imagefile", "image", "imagename", "img"),
    "label": ("classname", "labelname", "label", "labels", "class", "category", "target"),
    "split": ("split", "splits", "datasplit", "set", "subset", "partition"),
}
SAMPLE_ROWS = 1000
_ID_HEADINGS = ("imageid", "imgid", "fileid", "photoid", "imgname", "fname", "idcode", "id")
_LABEL_STUDIO = ("annotationid", "annotator", "leadtime", "createdat", "updatedat", "agreement")
_REMARKS = ("remark", "remarks", "comment", "comments", "note", "notes")
_NO_LABELS = (*HEADINGS["path"], *_ID_HEADINGS, *_LABEL_STUDIO, *_REMARKS, "unnamed0", "url", "width", "height")
_ZEROS = r"(?:[.,]0+)?(?:e\+0+)?"
_ON, _OFF = re.compile(rf"1{_ZEROS}|true|yes|x", re.IGNORECASE), re.compile(rf"0{_ZEROS}|false|no|", re.IGNORECASE)
_ENOUGH_ROWS = 6  # for a pattern in a column to be more than chance
_FEW_ROWS = 20  # so few may well have a class each


class NotLabelsError(InputError):
    """A file is no table of labels for the images at hand, as a README or a list of test images is not."""


class TableChoices(NamedTuple):
    """What the user has said about a table. `ActivePromptEnv` describes each as a keyword."""

    path_column: str | None = None
    label_column: str | None = None
    sheet: str | None = None

    @classmethod
    def of(cls, settings: Any) -> "TableChoices":
        """Take them from the settings."""
        return cls(*(getattr(settings, name) for name in cls._fields))


NO_CHOICES = TableChoices()


class Row(NamedTuple):
    """One row of a label table, with the number of the line on which it starts."""

    line: int
    path: str
    label: str
    split: str = ""


@dataclass(frozen=True)
class Grid:
    """A table as text, from any kind of file.

    Attributes:
        header: The headings, if it has any.
        rows: The rows below them that hold anything.
        delimiter: The character between the cells of a text file.
        text: The content of a text file.
        is_export: Whether a program wrote it, which lists unlabelled images too.
        images: The folder to which the images inside the file were unpacked.
        image_column: The heading of the column that held them.
    """

    header: list[str]
    rows: list[TableRow]
    delimiter: str = ""
    text: DecodedText | None = None
    is_export: bool = False
    images: Path | None = None
    image_column: str | None = None

    @cached_property
    def width(self) -> int:
        """The number of columns. Without a header, it is what most rows have."""
        widths = Counter(len(row.cells) for row in self.rows)
        return len(self.header) or max(widths, key=widths.__getitem__, default=0)

    @cached_property
    def keys(self) -> list[str]:
        """Each column's `heading_key`."""
        return list(map(heading_key, self.header)) or [""] * self.width

    def values(self, column: int) -> Iterator[str]:
        """Yield a column's cells, but for empty ones and repeats of the header."""
        rows = (row.cells for row in self.rows if row.cells != self.header)
        return (cells[column] for cells in rows if column < len(cells) and cells[column])

    def padded_rows(self) -> Iterator[list[str]]:
        """Yield each row's cells, with one for every column, but for repeats of the header."""
        return (row.cells + [""] * (self.width - len(row.cells)) for row in self.rows if row.cells != self.header)

    def titles(self, columns: Sequence[int]) -> str:
        """Name some columns for a message: by their headings, or by their numbers and first values."""
        return first_few([self._title(column) for column in columns], 20)

    def image_columns(self) -> list[int]:
        """Return the columns that mostly hold names of image files."""
        samples = (list(itertools.islice(self.values(column), SAMPLE_ROWS)) for column in range(self.width))
        return [column for column, some in enumerate(samples) if sum(map(is_image_name, some)) > len(some) / 2]

    def names_images(self, choices: TableChoices) -> bool:
        """Tell whether a heading or a column's values show that the table lists images."""
        return has_path_heading(self.header, choices) or bool(self.image_columns())

    def encoding_notes(self, path: Path, rows: Sequence[Row]) -> list[str]:
        """Return a warning if the labels of these rows may have been misread."""
        note = self.text.encoding_note(path, (row.label for row in rows)) if self.text else None
        return [note] if note else []

    def _title(self, column: int) -> str:
        if self.header and self.header[column]:
            return repr(self.header[column][:60])
        return f"{column + 1} (as in {next(self.values(column), '')[:40]!r})"


class Labels(NamedTuple):
    """What a table says.

    Attributes:
        rows: The rows, in which any cell may be empty.
        notes: What the user should know about them.
        heading: That of the labels' column, if there is one such column with a heading.
        is_export: Whether a row without a label is to be expected.
    """

    rows: list[Row]
    notes: list[str]
    heading: str | None
    is_export: bool


def read_labels(grid: Grid, choices: TableChoices) -> Labels:
    """Find a table's columns, and read them.

    Raises:
        InputError: If it is not clear which columns are meant, or a row cannot be parsed or has several labels.
    """
    path = _path_column(grid, choices)
    chosen = _chosen_labels(grid, choices.label_column) if choices.label_column else []
    labels = chosen or _one_hot(grid, path) or _headed(grid, "label", [path])
    split = _headed(grid, "split", [path, *labels])
    split = (
        split or [each for each in range(grid.width) if each not in (path, *labels) and _holds_split(grid, each)][:1]
    )
    labels = labels or _other_labels(grid, [path, *split])
    notes = [*_column_notes(grid, "path", [] if choices.path_column or grid.image_column else [path])]
    if not chosen and len(labels) == 1:
        if names := _names_for(grid, labels[0], [path, *split]):
            note = (
                f"The label comes from the column {grid.titles(names)}, which names the numbers in "
                f"{grid.titles(labels)}. `label_column` (--label-column) chooses another."
            )
            labels, notes = names, [note, *notes]
        else:
            notes += _column_notes(grid, "label", labels)
    notes += _column_notes(grid, "split", split)
    rows = _whole_numbers(list(_parse_rows(grid, path, labels, split)))
    heading = grid.header[labels[0]] if grid.header and len(labels) == 1 else None
    return Labels(rows, notes, heading, grid.is_export or len(labels) > 1 or "annotationid" in grid.keys)


def read_paths(grid: Grid, choices: TableChoices) -> list[Row]:
    """Read a table's rows without their labels, which it need not have."""
    path = _path_column(grid, choices)
    return [row for row in _parse_rows(grid, path, [], _headed(grid, "split", [path])) if row.path]


def heading_key(cell: str) -> str:
    """Return a heading in lower case, without spaces and punctuation."""
    return re.sub(r"[\W_]", "", cell.casefold())


def has_usual_header(cells: Sequence[str]) -> bool:
    """Tell whether a row has one of the `HEADINGS` for the path, and one for the label."""
    keys = set(map(heading_key, cells))
    return all(keys.intersection(HEADINGS[kind]) for kind in ("path", "label"))


def has_path_heading(cells: Iterable[str], choices: TableChoices) -> bool:
    """Tell whether a row has a heading for the images' paths or ids."""
    chosen = [heading_key(choices.path_column)] if choices.path_column and not choices.path_column.isdecimal() else []
    return not set(map(heading_key, cells)).isdisjoint([*HEADINGS["path"], *_ID_HEADINGS, *chosen])


def is_image_name(cell: str) -> bool:
    """Tell whether a cell is the path or the URL of an image file."""
    return any(each.lower().endswith(SUFFIXES) for each in (cell, cell.partition("?")[0]))


def _headed(grid: Grid, kind: str, taken: Sequence[int] = ()) -> list[int]:
    """Return the column with the best of the `HEADINGS` for a purpose, in a list that may be empty."""
    for name in HEADINGS[kind]:
        found = [column for column, key in enumerate(grid.keys) if key == name and column not in taken]
        if len(found) > 1:
            raise InputError(f"Two columns are called {name!r}. Rename the one that should not be used.")
        if found:
            return found
    return []


def _chosen(grid: Grid, name: str) -> int:
    """Return the column that the user means by a heading, or by a number from 1."""
    for spelling in (str.strip, heading_key):
        if spelling(name) and spelling(name) in (headings := list(map(spelling, grid.header))):
            return headings.index(spelling(name))
    if name.strip().isdecimal() and 1 <= int(name) <= grid.width:
        return int(name) - 1
    raise NotLabelsError(f"It has no column {name!r}, but {grid.titles(range(grid.width))}.")


def _chosen_labels(grid: Grid, names: str) -> list[int]:
    columns = [_chosen(grid, name) for name in ([names] if names in grid.header else names.split(","))]
    if len(columns) > 1 and (others := [column for column in columns if not _is_switch(grid, column)]):
        raise InputError(f"One-hot columns need headings, and 0 or 1 in each row, unlike {grid.titles(others)}.")
    return columns


def _path_column(grid: Grid, choices: TableChoices) -> int:
    if name := grid.image_column or choices.path_column:
        return _chosen(grid, name)
    if not grid.rows:
        raise NotLabelsError(
            "It has a header, but no rows." if has_path_heading(grid.header, choices) else _no_paths(grid)
        )
    found = _headed(grid, "path") or grid.image_columns()
    found = found or [grid.keys.index(name) for name in _ID_HEADINGS if name in grid.keys][:1]
    if len(found) > 1:
        raise InputError(
            f"The paths may be in any of the columns {grid.titles(found)}. Name one with `path_column` (--path-column)."
        )
    if not found and len(filled := _filled(grid)) == 2:
        found = [column for column in filled if _never_repeats(grid, column)]
    if not found:
        raise NotLabelsError(_no_paths(grid))
    return found[0]


def _no_paths(grid: Grid) -> str:
    return (
        f"None of its columns is known to hold paths: {grid.titles(_filled(grid) or range(grid.width))}. It needs a "
        "header that names the columns 'path' and 'label', or else `path_column` (--path-column)."
    )


def _filled(grid: Grid) -> list[int]:
    return [column for column in range(grid.width) if any(grid.values(column))]


def _never_repeats(grid: Grid, column: int) -> bool:
    cells = [cells[column] for cells in {tuple(row.cells) for row in grid.rows} if column < len(cells)]
    return len(set(filter(None, cells))) == sum(map(bool, cells))


def _one_hot(grid: Grid, path: int) -> list[int]:
    """Return the columns of 0 and 1 if every row has one 1 in them, and no other column may hold the classes.

    Their headings do not count, since a class may be called "target" or "set".
    """
    others = [column for column in range(grid.width) if column != path and grid.keys[column] not in _LABEL_STUDIO]
    switches = [column for column in others if any(grid.values(column)) and _is_switch(grid, column)]
    if len(switches) < 2 or len(grid.rows) < _ENOUGH_ROWS:
        return []
    if any(sum(bool(_ON.fullmatch(cells[column])) for column in switches) != 1 for cells in grid.padded_rows()):
        return []
    others = [column for column in others if column not in switches and not _holds_split(grid, column)]
    return [] if any(_may_be_classes(grid, column) for column in others) else switches


def _may_be_classes(grid: Grid, column: int) -> bool:
    """Rule out a column by its heading, or because it is an index, a measurement, or the same in every row."""
    values = list(grid.values(column))
    if not values or grid.keys[column] in _NO_LABELS:
        return False
    if column == 0 and grid.keys[0] in ("", "index") and grid.width > 2 and _counts_rows(grid):
        return False
    is_constant = len(set(values)) == 1 and len(values) == len(grid.rows) and not _is_switch(grid, column)
    is_measured = sum(bool(re.fullmatch(r"-?\d*[.,]\d*[1-9]\d*", value)) for value in values) > len(values) / 2
    return grid.width < 3 or len(values) < _ENOUGH_ROWS or not (is_constant or is_measured)


def _other_labels(grid: Grid, taken: Sequence[int]) -> list[int]:
    """Find the labels where no heading names them: in columns of 0 and 1, or in the only column that is left."""
    if "annotationid" in grid.keys and "choice" in grid.keys:  # Label Studio's name, among the imported columns
        return [grid.keys.index("choice")]
    others = [column for column in _filled(grid) if column not in taken and grid.keys[column] not in _NO_LABELS]
    left = [column for column in others if _may_be_classes(grid, column)] or others
    if len(left) > 1 and all(_is_switch(grid, column) for column in left):
        return left
    if len(left) > 1 and len(grid.rows) >= _ENOUGH_ROWS:
        left = [each for each in left if not (grid.keys[each].endswith("id") and _never_repeats(grid, each))] or left
        left = [each for each in left if not _names_for(grid, each, taken)]
    if not left and len(_filled(grid)) == 2 and "id" in grid.keys:  # "Image,Id", where the classes are individuals
        left = [each for each in [grid.keys.index("id")] if each not in taken and not _never_repeats(grid, each)]
    if len(left) == 1 and not (sum(1 for _ in grid.values(left[0])) > _FEW_ROWS and _never_repeats(grid, left[0])):
        return left
    flag = "with `label_column` (--label-column)."
    if len(left) > 1:
        hint = " One-hot columns go there with commas between." * bool(grid.header)
        raise InputError(f"The labels may be in any of the columns {grid.titles(left)}. Name one {flag}{hint}")
    titles = grid.titles(range(grid.width))
    raise NotLabelsError(f"None of its columns is known to hold labels: {titles}. Name it {flag}")


def _names_for(grid: Grid, numbers: int, taken: Sequence[int]) -> list[int]:
    """Return the only column that has a name of its own for each of a column's numbers, in a list that may be empty."""
    if len(grid.rows) < _ENOUGH_ROWS or not all(map(str.isdecimal, grid.values(numbers))):
        return []
    found = []
    for column in (each for each in range(grid.width) if each not in taken and grid.keys[each] not in _NO_LABELS):
        if all(re.search(r"[^\W\d]", name) for name in grid.values(column)):
            pairs = Counter((cells[numbers], cells[column]) for cells in grid.padded_rows())
            is_one_to_one = len(pairs) == len({number for number, _ in pairs}) == len({name for _, name in pairs})
            if is_one_to_one and 1 < len(pairs) <= pairs.total() / 2 and all(bool(a) == bool(b) for a, b in pairs):
                found.append(column)
    return found if len(found) == 1 else []


def _counts_rows(grid: Grid) -> bool:
    """Tell whether the first column is an index, as pandas and R write one."""
    return all(map(str.isdecimal, grid.values(0))) and _never_repeats(grid, 0)


def _is_switch(grid: Grid, column: int) -> bool:
    is_headed = bool(grid.header and grid.header[column])
    return is_headed and all(_ON.fullmatch(each) or _OFF.fullmatch(each) for each in grid.values(column))


def _holds_split(grid: Grid, column: int) -> bool:
    """Tell whether most of a column names parts, the pool and another. A stray value is then a row's error."""
    parts: Counter[str | None] = Counter()
    for value, count in Counter(grid.values(column)).items():
        parts[PART_NAMES.get(folded(value))] += count
    return parts.pop(None, 0) < parts.total() and {"pool"} < parts.keys()


def _parse_rows(grid: Grid, path: int, labels: list[int], split: list[int]) -> Iterator[Row]:
    """Yield the rows that hold anything, without repeats of the header."""
    columns, delimiter, several = [path, *labels, *split], grid.delimiter, []
    headings = [grid.keys[column] for column in columns] if grid.header else None
    classes = _one_hot_classes(grid, labels) if len(labels) > 1 else {}
    for line, given in grid.rows:
        cells = given + [""] * grid.width
        values = [from_cell(cells[column]) for column in columns]
        if delimiter and any(cells[grid.width :]):
            others = "header" if grid.header else "others"
            raise InputError(f"Line {line} has more cells than the {others}. Quote a cell that has {delimiter!r}.")
        if delimiter and any(delimiter in value and "\n" in value for value in values):
            raise InputError(f"Line {line} opens a quotation mark that it does not close.")
        if not any(values) or (
            heading_key(values[0]) == grid.keys[path] and list(map(heading_key, values)) == headings
        ):
            continue
        if len(labels) > 1:
            named = [name for column, name in classes.items() if _ON.fullmatch(cells[column])]
        else:
            named = _labels_in(values[1], line) if labels else []
        if len(named) > 1:
            several.append(f"line {line} has {first_few(list(map(repr, named)), 3)}")
        yield Row(line, values[0], named[0] if named else "", *values[1 + len(labels) :])
    if several:
        raise InputError(f"An image can have only one label, but {first_few(several, 5, '; ')}.")


def _one_hot_classes(grid: Grid, columns: list[int]) -> dict[int, str]:
    """Return each column's class, without Roboflow's "Unlabeled" and the "label_" that pandas puts before a name."""
    names = {column: grid.header[column] for column in columns if grid.header[column] != "Unlabeled"}
    bare = {column: name.partition("_")[2] for column, name in names.items()}
    is_prefixed = all(name.partition("_")[0].lower() in HEADINGS["label"] for name in names.values())
    return (
        bare
        if is_prefixed and all(bare.values()) and any(re.search("[a-z]{3}", each) for each in bare.values())
        else names
    )


def _labels_in(cell: str, line: int) -> list[str]:
    """Return the label in a cell, or those in a list or in Label Studio's record, as JSON or Python prints them."""
    found: Any = cell
    if re.match(r"""\[?\{["']|\[(["']|-?\d+(, ?-?\d+)*]$|]$)""", cell):
        with contextlib.suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            found = json.loads(cell) if '"' in cell[:3] else ast.literal_eval(cell)
    if isinstance(found, str):
        return [cell]
    labels = []
    for each in found if isinstance(found, list) else [found]:
        match each:
            case {"choices": list(chosen)}:
                labels += chosen
            case {"taxonomy": list(branches)}:
                labels += [branch[-1] for branch in branches if isinstance(branch, list) and branch]
            case str() | int():
                labels.append(each)
            case _:
                raise InputError(f"Line {line} has no class for a label, but a region or a record: {cell[:60]}")
    return list(map(str, labels))


def _column_notes(grid: Grid, kind: str, used: list[int]) -> Iterator[str]:
    """Yield a note if the column is not the one that the user may expect."""
    for chosen in used if grid.header else ():
        source = f"The {kind} comes from the column {grid.header[chosen]!r}"
        for column in (column for column, name in enumerate(grid.keys) if name in HEADINGS[kind] and column != chosen):
            yield f"{source}; {grid.header[column]!r} is not used."
        if kind == "split" and grid.keys[chosen] not in HEADINGS[kind]:
            yield f"{source}. To use another, call that one {kind!r}."


def _whole_numbers(rows: list[Row]) -> list[Row]:
    """Read "1.0" as "1" if all labels are whole numbers: pandas writes them so once their column has had a gap."""
    if not all(re.fullmatch(r"-?\d+(\.0+)?", row.label) for row in rows if row.label and not means_junk(row.label)):
        return rows
    return [row._replace(label=re.sub(r"\.0+$", "", row.label)) for row in rows]
