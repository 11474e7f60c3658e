"""`apl predict`: classify images with an exported classifier."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from apl_app.label import Device
from apl_gym.errors import InputError


def predict(
    model: Annotated[Path, typer.Argument(help="A classifier.safetensors, or its folder.", show_default=False)],
    images: Annotated[list[str], typer.Argument(help="Image files and folders.", show_default=False)],
    out: Annotated[Path | None, typer.Option(help="Write this table (.csv) instead of printing it.")] = None,
    backbone: Annotated[str | None, typer.Option(help="Where the classifier's backbone is now, if it moved.")] = None,
    device: Device = "auto",
) -> None:
    """Print each image's class and its probability, as CSV."""
    from apl_gym.data.places import absolute, write_whole
    from apl_gym.data.spreadsheets import write_table
    from apl_gym.exported import Classifier
    from apl_gym.labelling.exporting import PREDICTION_HEADER, prediction_row, table_content

    if out and out.suffix.lower() != ".csv":
        raise InputError(f"--out must name a file that ends in .csv, not {out}.")
    classifier = Classifier.load(model, backbone=backbone, device=device)
    rows = map(prediction_row, classifier.predict(images))
    if out:
        write_whole(absolute(out), table_content(PREDICTION_HEADER, rows))
        typer.echo(f"Wrote {out}")
    else:
        write_table(sys.stdout, PREDICTION_HEADER, rows)
