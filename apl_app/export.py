"""`apl export`: take away what `apl label` has gathered."""

from pathlib import Path
from typing import Annotated

import typer

from apl_app.label import Device, Folder, Store
from apl_gym.data.names import shown
from apl_gym.errors import InputError


def export(
    folder: Folder = Path(),
    out: Annotated[Path, typer.Option(help="The folder to write in.")] = Path("export"),
    store: Store = None,
    device: Device = "auto",
) -> None:
    """Write the labels, a prediction for every image, and the classifier. `apl label` may be running."""
    from apl_gym.labelling.opening import Place
    from apl_gym.labelling.project import Project

    if not (place := Place.of(folder, store)).is_begun:
        raise InputError(f"There are no answers in {place.store}. Give the folder and --store as for `apl label`.")
    with Project(folder, store=store, device=device) as project:
        files, progress = project.export(out), project.progress()
    typer.echo(
        f"{progress.labelled:,} of {progress.images:,} images are labelled, in {len(progress.counts):,} classes."
    )
    for file in files:
        typer.echo(f"{'The earlier labels are now' if file.name.startswith('labels-') else 'Wrote'} {shown(str(file))}")
