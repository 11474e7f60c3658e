"""A comparison in the terminal: the report's table of final accuracy, its verdicts and its cautions."""

from collections.abc import Iterator

from rich.cells import cell_len
from rich.console import Console
from rich.text import Text

from apl_bench.analysis import verdicts
from apl_bench.analysis.comparison import Comparison
from apl_bench.report import captions, tables
from apl_bench.report.exhibits import Table, column_blocks
from apl_bench.results.terminal import new_table

_PADDING = 2


def print_summary(comparison: Comparison, heading: str, console: Console, *, with_conditions: bool = False) -> None:
    """Print the ranked rows and what their tests find. `heading` tells the comparison from others, or is empty."""
    table = tables.accuracy(comparison, "final")
    console.print(f"\n{heading}{': ' * bool(heading)}{table.title}", style="bold")
    for block in _blocks(table, console.width):
        shown = new_table(*(table.header[index] for index in block), justify="left")
        for group in table.groups:
            for row in group:
                shown.add_row(*(Text(row[index].text, "bold" * row[index].bold) for index in block))
            shown.add_section()
        console.print(shown)
    if with_conditions:
        console.print(" ".join(captions.conditions(comparison)))
    for verdict in verdicts.verdicts(comparison):
        console.print("\n  ".join([f"\nFinal accuracy on {verdict.scope}:", verdict.answer, *verdict.details]))
    if notes := list(_notes(comparison, table)):
        console.print("\n".join(["", *notes]))


def _blocks(table: Table, width: int) -> list[list[int]]:
    columns = zip(table.header, *([cell.text for cell in row] for group in table.groups for row in group), strict=True)
    return column_blocks([_PADDING + max(map(cell_len, texts)) for texts in columns], width)


def _notes(comparison: Comparison, table: Table) -> Iterator[str]:
    if any({*cell.text} & {verdicts.BETTER, verdicts.WORSE} for group in table.groups for row in group for cell in row):
        yield verdicts.describe_arrows(comparison.baseline)
    if comparison.is_tested:
        yield verdicts.INTERVALS
    yield from verdicts.bound_notes(comparison)
    yield from verdicts.mark_notes(comparison)
    yield from (f"Caution: {' '.join(caution).strip()}" for caution in verdicts.cautions(comparison))
