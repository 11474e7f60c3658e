"""`apl label`: label a folder of images in the browser.

`apl export`: take away what `apl label` has gathered.

`apl predict`: classify images with an exported classifier.
"""

import contextlib
import importlib.util
import os
import shlex
import sys
import threading
import webbrowser
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from apl_app.commands.options import assign, option
from apl_gym.errors import AplError, InputError
from apl_gym.utils.text import first_few, shown

if TYPE_CHECKING:
    from apl_agents.labeller import Labeller

Folder = Annotated[Path, typer.Argument(help="A folder of images, or an embedding file (.npz).", show_default=False)]
Store = Annotated[Path | None, typer.Option(help="The file of answers.", show_default="apl-labels.sqlite in FOLDER")]
Device = Annotated[str, typer.Option(help="auto, cpu, cuda or cuda:N.")]


def label(
    folder: Folder,
    classes: Annotated[str | None, option("Names with commas between, or a file of names.")] = None,
    table: Annotated[
        Path | None, typer.Option("--import", help="Take labels from a table with `path` and `label`.")
    ] = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Let that table replace answers that differ.")] = False,
    template: Annotated[str | None, option("The zero-shot prompt.", "a photo of a {}.")] = None,
    backbone: Annotated[str | None, option("An open_clip name:tag, a transformers id or a folder.", "SigLIP")] = None,
    agent: Annotated[str | None, option("What picks each batch.", "herding")] = None,
    learner: Annotated[str | None, option("What is fitted to the answers.", "transductive")] = None,
    query_size: Annotated[int | None, option("Images in a batch.", "10", min=1, max=200)] = None,
    seed: Annotated[int | None, option("For every random choice.", "0", min=0)] = None,
    finer: Annotated[
        list[str] | None,
        typer.Option("--set", metavar="NAME=VALUE", help="Another setting, as views=2 or herding.width=0.5."),
    ] = None,
    store: Store = None,
    images: Annotated[Path | None, option("Where an embedding file's images are.", "beside it")] = None,
    device: Device = "auto",
    port: Annotated[int | None, option("On 127.0.0.1.", "8765, or a free one", min=0, max=65535)] = None,
    browser: Annotated[bool, option("Open the page.", True)] = True,
) -> None:
    """Label your own images in the browser. Answers and settings are kept, so the same command resumes."""
    if not all(map(importlib.util.find_spec, ("fastapi", "uvicorn"))):
        raise AplError('`apl label` needs the [label] extra: pip install "apl-gym[label]"')
    from apl_app.page.server import listen, serve

    named = {"template": template, "backbone": backbone, "learner": learner, "query_size": query_size}
    named |= {"agent": agent, "seed": seed}
    keywords: dict[str, Any] = {name: value for name, value in named.items() if value is not None}
    with listen(port) as socket:  # first, so that a busy port shows before the long work
        from apl_agents.labeller import DEFAULT_AGENT, Labeller
        from apl_app.page.api import make_app

        for assignment in finer or ():
            assign(keywords, assignment, [agent or DEFAULT_AGENT])
        own: dict[str, Any] = {
            "store": store,
            "images": images,
            "labels": table,
            "overwrite": overwrite,
            "device": device,
        }
        own |= {"data": folder, "classes": classes, "agent_settings": keywords.pop(agent or DEFAULT_AGENT, None)}
        if refused := sorted(keywords.keys() & {*own, "self"}):
            raise InputError(f"{refused[0]!r} is not given with --set. `apl label --help` lists the flags.")
        with Labeller(**own, **keywords) as labeller:
            _introduce(labeller)
            labeller.ask()
            command = shown(shlex.join(["apl", "export", str(folder), *(["--store", str(store)] if store else [])]))
            address = f"http://127.0.0.1:{socket.getsockname()[1]}/"
            app = make_app(labeller, title=shown(folder.absolute().name), export_command=command)
            typer.echo(f"Label at {address}  (Ctrl+C stops; every answer is saved as you give it)")
            if browser:
                threading.Thread(target=webbrowser.open, args=(address,), daemon=True).start()
            with contextlib.suppress(KeyboardInterrupt):
                serve(app, socket)
            typer.echo(f"\n{labeller.progress().labelled:,} images are labelled. To take them away: {command}")


def _introduce(labeller: "Labeller") -> None:
    collection, progress = labeller.collection, labeller.progress()
    if not any(os.path.isfile(file) for image in collection.names for file in collection.files(image)):  # noqa: PTH113
        raise InputError(
            "The page has no images to show. An embedding file needs `pool_names`, as paths from its own folder "
            "or from --images."
        )
    copies = len(collection.ids) - progress.images
    typer.echo(
        f"{progress.images:,} images{f' (and {copies:,} copies)' if copies else ''}, {progress.labelled:,} labelled. "
        f"Answers go to {shown(str(labeller.database.file))}\n"
        f"{len(labeller.classes):,} classes: {first_few(labeller.classes, 12, ' | ')}"
    )


def export(
    folder: Folder = Path(),
    out: Annotated[Path, typer.Option(help="The folder to write in.")] = Path("export"),
    store: Store = None,
    device: Device = "auto",
) -> None:
    """Write the labels, a prediction for every image, and the classifier. `apl label` may be running."""
    from apl_gym.labelling.dataset import Place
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


def predict(
    model: Annotated[Path, typer.Argument(help="A classifier.safetensors, or its folder.", show_default=False)],
    images: Annotated[list[str], typer.Argument(help="Image files and folders.", show_default=False)],
    out: Annotated[Path | None, typer.Option(help="Write this table (.csv) instead of printing it.")] = None,
    backbone: Annotated[str | None, typer.Option(help="Where the classifier's backbone is now, if it moved.")] = None,
    device: Device = "auto",
) -> None:
    """Print each image's class and its probability, as CSV."""
    from apl_gym.labelling.import_export import PREDICTION_HEADER, prediction_row, table_content
    from apl_gym.learners.classifier import Classifier
    from apl_gym.utils.files import absolute, write_whole
    from apl_gym.utils.text import write_table

    if out and out.suffix.lower() != ".csv":
        raise InputError(f"--out must name a file that ends in .csv, not {out}.")
    classifier = Classifier.load(model, backbone=backbone, device=device)
    rows = map(prediction_row, classifier.predict(images))
    if out:
        write_whole(absolute(out), table_content(PREDICTION_HEADER, rows))
        typer.echo(f"Wrote {out}")
    else:
        write_table(sys.stdout, PREDICTION_HEADER, rows)
