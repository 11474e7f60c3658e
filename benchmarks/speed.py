"""Measure each piece of work beside its baseline. docs/results.md has the method."""

from pathlib import Path
from typing import Annotated

import typer

from apl_app.cli import run_alone


def speed(
    groups: Annotated[list[str] | None, typer.Argument(help="By default all but the last two.")] = None,
    data_root: Annotated[
        Path | None, typer.Option(help="Holds eurosat/, dtd-72px.npz and eurosat-20pct.npz.", envvar="APL_DATA")
    ] = None,
    seeds: Annotated[int, typer.Option(help="For `schedules`.", min=1)] = 1,
) -> None:
    """Time each fast path beside its baseline.

    The groups are coop, siglip, cars, residual, transductive, heuristics, psp, scaling, scaling-few-classes, embedding,
    imagenet-entropy, imagenet-psp, schedules and psp-accuracy.
    """
    from rich.console import Console

    from apl_perf.speed import suite

    suite.run_groups(suite.all_groups(data_root, seeds), groups or [], Console(markup=False, highlight=False))


if __name__ == "__main__":
    run_alone(speed)
