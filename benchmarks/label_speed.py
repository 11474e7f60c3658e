"""Time `apl label` on a large pool of vectors, or on a folder of large photos. docs/results.md has the method."""

import statistics
from typing import Annotated

import typer

from apl_app.cli import run_alone
from apl_app.commands.options import option


def label_speed(
    images: Annotated[int, option("Made-up vectors in the pool.", True, min=1000)] = 100_000,
    photos: Annotated[int | None, option("Use this many made-up photos instead, and a real model.", min=1)] = None,
    megapixels: Annotated[float, option("Of each photo.", True, min=0.01, max=100)] = 12,
    backbone: Annotated[str | None, option("For the photos. Download it first.", "that of `apl label`")] = None,
    classes: Annotated[int, option("In the list.", True, min=2)] = 10,
    batches: Annotated[int, option("Of ten answers.", True, min=1, max=90)] = 8,
) -> None:
    """Print the waits for the page, for an answer and for a batch, with the defaults of `apl label`."""
    from apl_perf.label_speed import TARGETS, time_photos, time_vectors

    if photos:
        timings = time_photos(photos, megapixels, classes, batches, backbone)
    else:
        timings = time_vectors(images, classes, batches)
    for wait, seconds in timings.items():
        figures = f"median {statistics.median(seconds):7.3f} s, longest {max(seconds):7.3f} s of {len(seconds)}"
        typer.echo(f"{wait:25} {figures}" + (f"; target {TARGETS[wait]} s" if wait in TARGETS else ""))


if __name__ == "__main__":
    run_alone(label_speed)
