"""`apl report`: statistics, figures and tables from a folder of results."""

from pathlib import Path
from typing import Annotated

import typer

from apl_app.flags import option, split

Results = Annotated[Path, typer.Argument(metavar="DIR", help="The folder that `apl compare` wrote.")]
Rows = Annotated[str | None, option("Only these rows, with commas between.")]


def report(
    folder: Results = Path("results"),
    out: Annotated[Path | None, option("The folder for the page, the figures and the tables.", "DIR/report")] = None,
    baseline: Annotated[str | None, option("The row that the others are tested against.", "random")] = None,
    agents: Rows = None,
) -> None:
    """Test the differences between agents, and write one HTML page, PDF figures, and LaTeX and Markdown tables."""
    from apl_bench.report.writing import PAGE, write_report

    folder = folder.expanduser()
    out = out.expanduser() if out else (folder.parent if folder.is_file() else folder) / "report"
    for chapter in write_report(folder, out, baseline, split(agents or "") or None):
        lines = [f"{data}: {' '.join(sentences)}" for data, sentences in chapter.verdicts.items()]
        typer.echo("".join(f"{line}\n" for line in [chapter.heading, *lines, *chapter.cautions] if line))
    typer.echo(f"Wrote {out / PAGE}, with its figures and tables beside it.")
