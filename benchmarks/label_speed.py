"""Time the labelling page's server on a large pool. docs/results.md has the method."""

import statistics
from typing import Annotated

import typer

from apl_app.cli import run_alone
from apl_app.commands.options import option


def label_speed(
    images: Annotated[int, option("In the pool.", True, min=1000)] = 100_000,
    classes: Annotated[int, option("In the list.", True, min=2)] = 10,
    batches: Annotated[int, option("Of ten answers.", True, min=1, max=90)] = 8,
) -> None:
    """Print the waits for an answer and for a batch, with the defaults of `apl label`."""
    from apl_perf.labelling import BATCH, measure_latency

    for work, seconds in measure_latency(images, classes, batches).items():
        median, longest, target = 1000 * statistics.median(seconds), 1000 * max(seconds), 2000 if work == BATCH else 100
        typer.echo(
            f"{work:25} median {median:5.0f} ms, longest {longest:5.0f} ms of {len(seconds)}; target {target} ms"
        )


if __name__ == "__main__":
    run_alone(label_speed)
