"""Finding the images of a table whose paths do not lead to them: ids, bare names, URLs and paths of another machine."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple
from urllib.parse import parse_qs, unquote, urlsplit

from apl_gym.data.images import SUFFIX_PATTERN
from apl_gym.data.source import PART_NAMES, part_named
from apl_gym.data.table_columns import Row
from apl_gym.utils.text import folded, loose

_URL = re.compile(r"[a-z][a-z\d+]+://|/data/local-files/", re.IGNORECASE)
_UPLOAD = re.compile(r"(?:.*/)?upload/(?:\d+/)?(?:[\da-f]{8}-)?([^/]+)")  # Label Studio puts a hash before the name
# What a name may have that its file lacks: an upload's hash, the suffix before a conversion, or a float's zero.
_SPARE = re.compile(rf"^[\da-f]{{8}}-(?=.*\.)|(?:{SUFFIX_PATTERN}|(?<=\d)\.0)$", re.IGNORECASE)
_ELSEWHERE = re.compile(r"[/~]|\.\./|[a-z]:", re.IGNORECASE)


class _Found(NamedTuple):
    """The images that fit a path, and how well: by the number of its last parts that they share."""

    names: Sequence[str]
    overlap: int = 0


class ImageSearch:
    """Finds images by the ends of their paths, with or without the suffix.

    Args:
        names: The images' paths from their folder.
        folder: That folder's name.
    """

    def __init__(self, names: Iterable[str], folder: str) -> None:
        self._folder = loose(folder)
        self._by_end: dict[str, list[str]] = defaultdict(list)
        self._by_bare_form: dict[str, list[str]] = defaultdict(list)
        self._folders: set[str] = set()
        for name in names:
            *folders, file = loose(name).split("/")
            self._folders.update(folders)
            for last in {file, posixpath.splitext(file)[0]}:
                self._by_bare_form[_bare_form(last)].append(name)
                for start in range(len(folders) + 1):
                    self._by_end["/".join([*folders[start:], last])].append(name)

    def find(self, rows: Sequence[Row], part: str | None = None) -> list[Sequence[str]]:
        """Return the images that each row may mean: one, or none, or several if that is not clear.

        Args:
            rows: A table's rows.
            part: The part that the table is for, if its name says so.
        """
        found = [self._candidates(row) for row in rows]
        if not any(each.names for each in found):  # or else a missing 7.png would get the label of 7.jpg
            found = [self._candidates(row._replace(path=_SPARE.sub("", row.path))) for row in rows]
        parts = [PART_NAMES.get(folded(row.split), part or "pool") for row in rows]
        # Where train/ and test/ both count from 1, a namesake in the other must not stand in even for a missing file.
        if any(len({_part_of(name) for name in each.names[:10]} - {None}) > 1 for each in found):
            found = [
                each._replace(names=[name for name in each.names if _part_of(name) in (None, wanted)])
                for each, wanted in zip(found, parts, strict=True)
            ]
        best: dict[str, int] = defaultdict(int)
        for names, overlap in found:
            if len(names) == 1:
                best[names[0]] = max(best[names[0]], overlap)
        return [() if len(names) == 1 and 0 < overlap < best[names[0]] else names for names, overlap in found]

    def _candidates(self, row: Row) -> _Found:
        path = loose(row.path).replace("\\", "/")
        if is_url := bool(_URL.match(path)):
            url = urlsplit(path.replace("[", "%5b").replace("]", "%5d"))
            path = loose(parse_qs(url.query).get("d", [unquote(url.path)])[0])
        path = posixpath.normpath(path)
        if upload := _UPLOAD.fullmatch(path):
            stored, name = (loose(unquote(each)) for each in (posixpath.basename(path), upload[1]))
            return _Found(self._by_end.get(stored) or self._by_end.get(name) or self._by_bare_form.get(name, ()))
        *folders, file = path.lstrip("/").split("/")
        if not folders and not is_url:
            by_number = self._by_bare_form.get(_bare_form(file), ()) if file.isdecimal() else ()
            names = self._by_end.get(file) or by_number
            in_class = self._by_end.get(f"{loose(row.label)}/{file}") if len(names) > 1 else None
            return _Found(in_class or names)
        return next(self._by_last_parts(folders, file, is_url or bool(_ELSEWHERE.match(path))), _Found(()))

    def _by_last_parts(self, folders: list[str], file: str, is_from_elsewhere: bool) -> Iterator[_Found]:
        """Yield the images that share the most with a path, unless a folder before that shows it to mean another."""
        for start in range(len(folders) + 1):
            end, overlap = "/".join([*folders[start:], file]), len(folders) - start + 1
            if names := self._by_end.get(end):
                before = folders[start - 1] if start else ""
                is_inside = not start or before == self._folder
                could_be_here = (is_from_elsewhere or overlap > 1) and before not in self._folders
                if is_inside or could_be_here:
                    part = None if is_inside else part_named(before)
                    fitting = [name for name in names if not part or _part_of(f"{self._folder}/{name}") in (None, part)]
                    yield _Found(fitting, overlap + is_inside)
                return


def _part_of(name: str) -> str | None:
    return part_named(posixpath.dirname(name))


def _bare_form(file: str) -> str:
    """Drop what an upload does not keep of a file's name, and the zeros that a spreadsheet drops from a number."""
    return re.sub(r"^0+(?=\d+$)", "", re.sub(r"[^-\w.]", "", file.replace(" ", "_"))) or file
