"""A table of text, and that table in LaTeX and in Markdown. A user's names stay text in both."""

import re
import unicodedata
from dataclasses import dataclass, field

BETTER, WORSE = "▲", "▼"
_LATEX = {
    **{sign: f"\\{sign}" for sign in "&%$#_{}"},
    **{sign: f"{{{sign}}}" for sign in "[]*"},  # after the end of a row, these would be its arguments
    **{"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "|": r"\textbar{}"},
    **{"<": r"\textless{}", ">": r"\textgreater{}", "`": r"\textasciigrave{}", "–": "--", "…": r"\dots{}"},
    **{"±": r"$\pm$", "−": "$-$", "×": r"$\times$", BETTER: r"$\uparrow$", WORSE: r"$\downarrow$"},
}
_GREEK = re.compile(r"GREEK SMALL LETTER (?!OMICRON)(\w+)")
# An underscore between two letters is plain text already, and the tables are read as source too.
_MARKDOWN = re.compile(r"[\\`*\[\]<>|&~$#@]|(?<![^\W_])_|_(?![^\W_])|:(?=//)|(?<=www)\.")


@dataclass(frozen=True)
class Cell:
    text: str
    bold: bool = False


@dataclass(frozen=True, kw_only=True)
class Table:
    """The first cell of a row is its name."""

    name: str  # of its files
    title: str
    header: list[str]
    groups: list[list[list[Cell]]]  # of rows, with a rule between them
    notes: list[str] = field(default_factory=list)
    is_prose: bool = False  # rather than numbers


def latex_text(text: str) -> str:
    return "".join(_LATEX.get(sign) or _greek(sign) or sign for sign in _one_line(text))


def _greek(sign: str) -> str | None:
    found = _GREEK.fullmatch(unicodedata.name(sign, ""))
    return found and f"$\\{found[1].lower().replace('lamda', 'lambda')}$"


def markdown_text(text: str) -> str:
    return _MARKDOWN.sub(r"\\\g<0>", _one_line(text))


def _one_line(text: str) -> str:
    return " ".join("".join(sign if sign.isprintable() else " " for sign in text).split())


def latex(table: Table, label: str) -> str:
    def line(cells: list[Cell]) -> str:
        texts = (f"\\textbf{{{latex_text(cell.text)}}}" if cell.bold else latex_text(cell.text) for cell in cells)
        return "    " + " & ".join(texts) + r" \\"

    rows = [text for group in table.groups if group for text in (r"    \midrule", *map(line, group))]
    tabular = [
        f"  \\begin{{tabular}}{{l{('l' if table.is_prose else 'c') * (len(table.header) - 1)}}}",
        r"    \toprule",
        line([Cell(heading) for heading in table.header]),
        *rows,
        r"    \bottomrule",
        r"  \end{tabular}}",
    ]
    lines = [
        r"% Needs \usepackage{booktabs,graphicx}",
        r"\begin{table}",
        r"  \centering\small",
        f"  \\caption{{{latex_text(' '.join([f'{table.title}.', *table.notes]))}}}",
        f"  \\label{{tab:{label}}}",
        r"  \resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
        *tabular,
        r"\end{table}",
    ]
    return "\n".join(lines) + "\n"


def markdown(table: Table) -> str:
    def line(cells: list[Cell]) -> str:
        texts = (f"**{markdown_text(cell.text)}**" if cell.bold else markdown_text(cell.text) for cell in cells)
        return f"| {' | '.join(texts)} |"

    lines = [
        f"{markdown_text(table.title)}:",
        "",
        line([Cell(heading) for heading in table.header]),
        "|---" * len(table.header) + "|",
        *(line(row) for group in table.groups for row in group),
    ]
    return "\n".join([*lines, "", markdown_text(" ".join(table.notes))]).rstrip() + "\n"
