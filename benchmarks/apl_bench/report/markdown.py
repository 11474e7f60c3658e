"""Tables as GitHub Markdown. Names come from users, so whatever would be read as markup is escaped."""

import re

from apl_bench.report.exhibits import Cell, Table, printable_line

# An underscore between two letters is plain text already, and the tables are read as source too.
_SYNTAX = re.compile(r"[\\`*\[\]<>|&~$#@]|(?<![^\W_])_|_(?![^\W_])|:(?=//)|(?<=www)\.")


def to_markdown(table: Table) -> str:
    """Write a table with its title above and the rest of its caption below."""

    def line(cells: list[Cell]) -> str:
        texts = (f"**{_escape(cell.text)}**" if cell.bold else _escape(cell.text) for cell in cells)
        return f"| {' | '.join(texts)} |"

    lines = [
        f"{_escape(table.title)}:",
        "",
        line([Cell(heading) for heading in table.header]),
        "|---" * len(table.header) + "|",
        *(line(row) for group in table.groups for row in group),
    ]
    return "\n".join([*lines, "", _escape(" ".join(table.notes))]).rstrip() + "\n"


def _escape(text: str) -> str:
    return _SYNTAX.sub(r"\\\g<0>", printable_line(text))
