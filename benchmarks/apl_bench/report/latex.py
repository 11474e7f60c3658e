"""Tables and figures as LaTeX floats that fit a column or a page. Names come from users, so all text is escaped."""

import itertools
import re
import textwrap
import unicodedata
from collections.abc import Iterator, Sequence

from apl_bench.analysis.verdicts import BETTER, WORSE
from apl_bench.report.exhibits import COLUMN_WIDTH, Cell, Exhibit, Table, column_blocks, printable_line

# LaTeX is not at hand to measure, so sizes are estimates. Widths are in digits of the table's font.
_COLUMN_DIGITS, _PAGE_DIGITS, _PADDING = 60, 118, 2
_NAME_CHARACTERS, _HEADING_CHARACTERS = 26, 14  # longer ones are wrapped
_FLOAT_INCHES, _ROW_INCHES = 8.2, 0.135
_CAPTION_CHARACTERS = 1500  # what is over goes below it, in smaller type
_CAPTION_CHARACTERS_IN_AN_INCH = {False: 270, True: 580}  # of height, by whether the float spans the page

_ESCAPES = {
    **{sign: f"\\{sign}" for sign in "&%$#_{}"},
    **{sign: f"{{{sign}}}" for sign in "[]*"},  # after the end of a row, these would be its arguments
    **{"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "|": r"\textbar{}"},
    **{"<": r"\textless{}", ">": r"\textgreater{}", "`": r"\textasciigrave{}", '"': "{''}"},
    **{"–": "{--}", "—": "{---}", "…": r"\dots{}", "‘": "{`}", "’": "{'}", "“": "{``}", "”": "{''}"},
    **{"†": r"$\dagger$", "‡": r"$\ddagger$", "§": r"$\S$", "≈": r"$\approx$", "≤": r"$\leq$", "≥": r"$\geq$"},
    **{"±": r"$\pm$", "−": "$-$", "×": r"$\times$", BETTER: r"$\uparrow$", WORSE: r"$\downarrow$"},
}
_GREEK_LETTER = re.compile(r"GREEK SMALL LETTER (?!OMICRON)(\w+)")
_PLAIN_ACCENTED = re.compile("[À-ÏÑ-ÖØ-Ýß-ïñ-öø-ýÿŒœŁłŠšŽžČč]")
# pdfLaTeX stops at a letter that the paper has not set up, so there it is printed as its code point.
_LETTER_MACRO = (
    r"\providecommand\aplletter[2]{\ifdefined\Umathchar#1\else\ifcsname u8:\detokenize{#1}\endcsname"
    r"{\ifnum\pdfstrcmp{\encodingdefault}{OT1}=0 \fontencoding{T1}\selectfont\fi#1}\else{[U+#2]}\fi\fi}"
)
_LONG_WORD = re.compile(r"\S{20,}")
_BREAK = "\0"


def table_floats(table: Table, label: str) -> str:
    """Write a table for booktabs, which a paper can refer to as `tab:<label>`.

    It takes one column if it fits, and else the page's width. Columns that do not fit there go on below, and lines
    that do not fit in one float go on in the next, so the type keeps its size.
    """
    groups = [group for group in table.groups if group]
    rows = [row for group in groups for row in group]
    texts = [[line for row in rows for line in _wrap(row[index].text)] for index in range(len(table.header))]
    headings = [
        _wrap(heading, max([_HEADING_CHARACTERS, *map(len, lines)]))
        for heading, lines in zip(table.header, texts, strict=True)
    ]
    widths = [_PADDING + max(map(_width, lines + heading)) for lines, heading in zip(texts, headings, strict=True)]
    header_lines = max(map(len, headings)) + 3  # with the rules and the space below
    inches = _ROW_INCHES * (header_lines + sum(map(_height, rows)))
    is_wide = sum(widths) > _COLUMN_DIGITS or inches + _caption_inches(table, is_wide=False) > _FLOAT_INCHES
    float_lines = max(20, int((_FLOAT_INCHES - _caption_inches(table, is_wide=is_wide)) / _ROW_INCHES))

    bodies: list[list[str]] = []
    room = 0
    for columns in column_blocks(widths, _PAGE_DIGITS):
        header = _row([(headings[index], False) for index in columns], "b")
        for part in _row_blocks(groups, float_lines - header_lines):
            if (lines := header_lines + sum(_height(row) for group in part for row in group)) > room:
                bodies.append([r"\footnotesize\setlength{\tabcolsep}{4pt}"])
                room = float_lines
            room -= lines
            bodies[-1] += _tabular(header, [[[row[index] for index in columns] for row in group] for group in part])
    return _floats(table, "table" + "*" * is_wide, f"tab:{label}", bodies, "booktabs,graphicx")


def figure_floats(figure: Exhibit, label: str, width: float, heights: Sequence[float]) -> str:
    """Write a float for each page of `<label>.pdf`, which a paper can refer to as `fig:<label>`.

    The PDF is found beside this file. It keeps its size in inches, unless the paper's column or page is smaller.
    """
    is_wide = width > COLUMN_WIDTH or heights[0] + _caption_inches(figure, is_wide=False) > _FLOAT_INCHES
    beside = rf"\IfFileExists{{\CurrentFilePath/{label}.pdf}}{{\graphicspath{{{{\CurrentFilePath/}}}}}}{{}}%"
    size = (
        rf"width=\ifdim{width}in>\linewidth\linewidth\else{width}in\fi,keepaspectratio,"
        rf"height=\dimexpr\textheight-{min(_caption_inches(figure, is_wide=is_wide), 4):.1f}in\relax"
    )
    bodies = [[beside, rf"\includegraphics[page={page + 1},{size}]{{{label}.pdf}}"] for page in range(len(heights))]
    return _floats(figure, "figure" + "*" * is_wide, f"fig:{label}", bodies, "graphicx")


def _escape(text: str) -> str:
    """Write text so that LaTeX prints it as it is, and may break a long word such as a path."""
    text = unicodedata.normalize("NFC", printable_line(text))
    text = _LONG_WORD.sub(lambda word: _BREAK.join(re.findall(r"[^/_:=-]{1,16}[/_:=-]*|[/_:=-]+", word[0])), text)
    pairs = itertools.pairwise(f"{text} ")
    return "".join(_escape_sign(sign) + "{}" * (sign == following and sign in "-',") for sign, following in pairs)


def _escape_sign(sign: str) -> str:
    if sign == _BREAK:
        return r"\allowbreak{}"
    if sign in _ESCAPES or sign.isascii() or _PLAIN_ACCENTED.match(sign):
        return _ESCAPES.get(sign, sign)
    if greek := _GREEK_LETTER.fullmatch(unicodedata.name(sign, "")):
        return f"$\\{greek[1].lower().replace('lamda', 'lambda')}$"
    return rf"\aplletter{{{sign}}}{{{ord(sign):04X}}}\allowbreak{{}}"


def _floats(exhibit: Exhibit, environment: str, label: str, bodies: Sequence[list[str]], packages: str) -> str:
    """Put each body in a float. The first has the label and the whole caption, and the others refer to it."""
    title, kind = _escape(exhibit.title), environment.removesuffix("*")
    fitting = sum(length <= _CAPTION_CHARACTERS for length in itertools.accumulate(map(len, exhibit.notes)))
    notes, more = (" ".join(map(_escape, some)) for some in (exhibit.notes[:fitting], exhibit.notes[fitting:]))
    lines = []
    for index, body in enumerate(bodies):
        caption = [rf"\caption[{{{title}}}]{{{title}. {notes}}}", rf"\label{{{label}}}"]
        caption += [rf"\parbox{{\linewidth}}{{\footnotesize {more}}}\par"] * bool(more)
        if index:
            caption = [rf"\caption{{{title}, continued from {kind.capitalize()}~\ref{{{label}}}.}}"]
        inside = [r"\centering\sloppy", *([*caption, r"\medskip", *body] if kind == "table" else [*body, *caption])]
        lines += [rf"\begin{{{environment}}}[tp]", *(f"  {line}" for line in inside), rf"\end{{{environment}}}"]
    text = "\n".join(lines)
    head = [rf"% Needs \usepackage{{{packages}}}", *[_LETTER_MACRO] * (r"\aplletter" in text)]
    return "\n".join([*head, text, ""])


def _row_blocks(groups: Sequence[list[list[Cell]]], lines: int) -> Iterator[list[list[list[Cell]]]]:
    """Cut the rows into blocks of about this many lines, with their groups kept apart."""
    rows = [(number, row) for number, group in enumerate(groups) for row in group]
    ends = itertools.accumulate(_height(row) for _, row in rows)
    for _, block in itertools.groupby(zip(ends, rows, strict=True), lambda each: (each[0] - 1) // lines):
        by_group = itertools.groupby((numbered for _, numbered in block), lambda numbered: numbered[0])
        yield [[row for _, row in group] for _, group in by_group]


def _tabular(header: str, groups: Sequence[list[list[Cell]]]) -> Iterator[str]:
    # The widths are estimates, and the paper's font or column may be another, so the table can still shrink a little.
    yield r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%"
    yield rf"\begin{{tabular}}{{@{{}}{'l' * len(groups[0][0])}@{{}}}}"
    yield from (r"  \toprule", header)
    for group in groups:
        yield r"  \midrule"
        yield from (_row([(_wrap(cell.text), cell.bold) for cell in row], "t") for row in group)
    yield from (r"  \bottomrule", r"\end{tabular}}\par\medskip")


def _row(cells: Sequence[tuple[list[str], bool]], align: str) -> str:
    """Write a row from each cell's lines, and whether it is bold."""
    texts = []
    for lines, is_bold in cells:
        text = r" \\ ".join(rf"\textbf{{{_escape(line)}}}" if is_bold else _escape(line) for line in lines)
        texts.append(rf"\begin{{tabular}}[{align}]{{@{{}}l@{{}}}}{text}\end{{tabular}}" if len(lines) > 1 else text)
    return "  " + " & ".join(texts).replace(r"\allowbreak{}", "") + r" \\"


def _wrap(text: str, width: int = _NAME_CHARACTERS) -> list[str]:
    """Break a cell that is too long into lines, first after a comma."""
    text = printable_line(text)
    parts = re.split("(?<=,) ", text, maxsplit=1) if len(text) > width else [text]
    return [line for part in parts for line in textwrap.wrap(part, width)] or [""]


def _width(text: str) -> float:
    code_points = sum("aplletter" in _escape_sign(sign) for sign in text)
    return len(text) + 0.5 * sum(map(str.isupper, text)) + 0.4 * len(re.findall("[MWmw]", text)) + 8 * code_points


def _caption_inches(exhibit: Exhibit, *, is_wide: bool) -> float:
    return 0.4 + len(" ".join([exhibit.title, *exhibit.notes])) / _CAPTION_CHARACTERS_IN_AN_INCH[is_wide]


def _height(row: Sequence[Cell]) -> int:
    return max(len(_wrap(cell.text)) for cell in row)
