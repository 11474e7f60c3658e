"""The commands for labelling your own images: `apl label`, `apl export` and `apl predict`."""

import contextlib
import gc
import importlib.util
import os
import shlex
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from apl_app.commands import options
from apl_app.commands.options import option
from apl_gym.errors import AplError, InputError
from apl_gym.utils.files import absolute, atomic_write, keeping_earlier
from apl_gym.utils.plugins import is_plugin
from apl_gym.utils.text import first_few, shown, write_table

if TYPE_CHECKING:
    from apl_agents.labeller import Labeller

_REMEMBERED = "A built-in name is remembered, but your own module:Class must be given each time."
_NOT_FOR_SET = (
    *("self", "data", "classes", "agent_settings", "store", "images"),
    *("labels", "overwrite", "device", "background"),
)

Folder = Annotated[
    Path,
    typer.Argument(help="A folder, an archive or a table of images, or an embedding file (.npz).", show_default=False),
]
Store = Annotated[Path | None, option("The SQLite file that holds the answers.", "apl-labels.sqlite in FOLDER")]
Device = Annotated[str, option("Where the models run: auto, cpu, cuda, cuda:N or mps.", True)]
LearnerName = Annotated[str | None, option(f"The learner that is fitted to the answers. {_REMEMBERED}", "transductive")]


def label(
    folder: Folder,
    classes: Annotated[str | None, option("The class names, with commas between, or a file that lists them.")] = None,
    table: Annotated[
        Path | None, typer.Option("--import", help="Take labels from a table, or from a labelled folder or archive.")
    ] = None,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Let the imported table replace answers that differ.")
    ] = False,
    path_column: options.PathColumn = None,
    label_column: options.LabelColumn = None,
    sheet: options.Sheet = None,
    pixel_range: options.PixelRange = None,
    template: Annotated[str | None, option("The zero-shot prompt, with {} for the class.", "a photo of a {}.")] = None,
    backbone: Annotated[
        str | None, option("The model: an open_clip name:tag, a transformers id or a folder.", "SigLIP")
    ] = None,
    agent: Annotated[str | None, option(f"The agent that picks each batch. {_REMEMBERED}", "herding")] = None,
    learner: LearnerName = None,
    query_size: Annotated[int | None, option("The number of images in a batch.", "10", min=1, max=200)] = None,
    seed: Annotated[int | None, option("The seed of every random choice.", "0", min=0)] = None,
    assignments: Annotated[
        list[str] | None,
        typer.Option(
            "--set",
            metavar="NAME=VALUE",
            help="Another of the environment's keywords, as views=2, or a setting of the agent, as herding.width=0.5. "
            "Any other agent's needs --agent too. It may be repeated.",
        ),
    ] = None,
    store: Store = None,
    images: Annotated[Path | None, option("The folder of an embedding file's images.", "the file's own")] = None,
    device: Device = "auto",
    port: Annotated[
        int | None, option("The port on 127.0.0.1.", "the last one, 8765, or a free one", min=0, max=65535)
    ] = None,
    browser: Annotated[bool, option("Open the page in the browser.", True)] = True,
) -> None:
    """Label your own images in the browser. Answers and settings are kept, so the same command resumes."""
    if not all(map(importlib.util.find_spec, ("fastapi", "uvicorn"))):
        raise AplError('`apl label` needs the [label] extra: pip install "apl-gym[label]"')
    flags = {"agent": agent, "learner": learner, "backbone": backbone, "template": template, "sheet": sheet}
    flags |= {"path_column": path_column, "label_column": label_column, "pixel_range": pixel_range}
    keywords = _checked_keywords({**flags, "query_size": query_size, "seed": seed}, assignments or [])
    from apl_app.page.address import AddressRecord, opened_in_browser
    from apl_app.page.server import HOST, listen, serve

    with contextlib.ExitStack() as stack:
        # First, so that a busy port shows before the long work.
        given_socket = None if port is None else stack.enter_context(listen(port))
        with _lasting_objects():
            from apl_agents.labeller import Labeller
            from apl_app.page.api import make_app

        labeller = Labeller(
            folder,
            classes,
            store=store,
            images=images,
            labels=table,
            overwrite=overwrite,
            device=device,
            background=True,
            **keywords,
        )
        stack.enter_context(labeller)
        _print_summary(labeller)
        labeller.ask()
        record = AddressRecord(labeller.database.fact("id"))
        socket = given_socket or stack.enter_context(listen(None, record.port))
        secret = record.secret_for(port := socket.getsockname()[1])
        address, command = f"http://{HOST}:{port}/#{secret}", _export_command(folder, store, keywords.get("learner"))
        app = make_app(labeller, secret=secret, title=shown(folder.absolute().name), export_command=command)
        typer.echo(f"Label at {address}  (Ctrl+C stops; every answer is saved as you give it)")
        if browser:
            stack.enter_context(opened_in_browser(address))
        with contextlib.suppress(KeyboardInterrupt):
            serve(app, socket)
        typer.echo(f"\n{labeller.progress().labelled:,} images are labelled. To take them away: {command}")


def export(
    folder: Folder = Path(),
    out: Annotated[Path, option("The folder to write the three files in.", True)] = Path("export"),
    learner: Annotated[
        str | None, option(f"The learner to fit to the answers. {_REMEMBERED}", "that of `apl label`")
    ] = None,
    store: Store = None,
    device: Device = "auto",
) -> None:
    """Write the labels, a prediction for every image, and the classifier. `apl label` may be running."""
    from apl_gym.config.names import check_name

    check_name("learner", learner)
    from apl_gym.labelling.dataset import LabellingKeywords, Location
    from apl_gym.labelling.project import Project

    if not (location := Location.of(folder, store)).store_exists:
        raise InputError(f"There are no answers in {location.store}. Give the folder and --store as for `apl label`.")
    keywords = LabellingKeywords(device=device)
    if learner is not None:
        keywords["learner"] = learner
    with Project(folder, store=store, **keywords) as project:
        files, progress = project.export(out), project.progress()
    typer.echo(
        f"{progress.labelled:,} of {progress.images:,} images are labelled, in {len(progress.counts):,} classes."
    )
    for file in files:
        typer.echo(f"{'An earlier file is kept as' if file in files[1:-2] else 'Wrote'} {shown(str(file))}")


def predict(
    model: Annotated[Path, typer.Argument(help="A classifier.safetensors, or its folder.", show_default=False)],
    images: Annotated[
        list[str], typer.Argument(help="The image files, folders, archives or tables to classify.", show_default=False)
    ],
    out: Annotated[Path | None, option("Write the table to this .csv file instead of printing it.")] = None,
    backbone: Annotated[str | None, option("Where the classifier's backbone is now, if it moved.")] = None,
    head: Annotated[str | None, option("The classifier's head as module:Class, if it is your own.")] = None,
    path_column: options.PathColumn = None,
    sheet: options.Sheet = None,
    pixel_range: Annotated[str | None, option("Black and white in 16-bit and float images.", "as in training")] = None,
    device: Device = "auto",
) -> None:
    """Classify images with an exported classifier, and print each one's class and probability as CSV."""
    if out and out.suffix.lower() != ".csv":
        raise InputError(f"--out must name a file that ends in .csv, not {out}.")
    from apl_gym.labelling.import_export import PREDICTION_HEADER, prediction_row, table_content
    from apl_gym.learners.classifier import Classifier

    classifier = Classifier.load(model, backbone=backbone, device=device, head=head)
    predictions = classifier.predict(images, path_column=path_column, sheet=sheet, pixel_range=pixel_range)
    rows = map(prediction_row, predictions)
    if out:
        content = table_content(PREDICTION_HEADER, rows)
        with keeping_earlier(absolute(out)):
            atomic_write(absolute(out), content)
        typer.echo(f"Wrote {out}")
    else:
        write_table(sys.stdout, PREDICTION_HEADER, rows)


def _checked_keywords(flags: dict[str, Any], assignments: list[str]) -> dict[str, Any]:
    """Turn the flags that were given and `--set` into `Labeller`'s keywords, and check them without loading torch."""
    from apl_agents.registry import check_agent_name, check_agent_settings
    from apl_gym.config.names import check_keywords
    from apl_gym.config.overrides import apply_assignments
    from apl_gym.labelling.settings import DEFAULT_AGENT, DEFAULTS, refuse_simulation_keywords

    agent = flags["agent"] or DEFAULT_AGENT
    given = {name: value for name, value in flags.items() if value is not None}
    keywords = apply_assignments(given, assignments, [agent])
    check_agent_name(keywords.get("agent", agent))
    if isinstance(agent_settings := keywords.pop(agent, None), dict):
        check_agent_settings(agent, agent_settings)
    if refused := [name for name in keywords if name in _NOT_FOR_SET]:
        raise InputError(f"{refused[0]!r} is not given with --set. `apl label --help` lists the flags.")
    refuse_simulation_keywords(keywords)
    check_keywords(DEFAULTS | {name: value for name, value in keywords.items() if name not in ("agent", "seed")})
    return keywords | {"agent_settings": agent_settings}


@contextlib.contextmanager
def _lasting_objects() -> Iterator[None]:
    """Keep the garbage collector off what a block makes. Its passes over the libraries delay starts and answers."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def _export_command(folder: Path, store: Path | None, learner: str | None) -> str:
    words = ["apl", "export", str(folder)]
    if store:
        words += ["--store", str(store)]
    if is_plugin(learner):
        words += ["--learner", learner]
    return shown(shlex.join(words))


def _print_summary(labeller: "Labeller") -> None:
    """Print what the project holds, or refuse it if the page would have no image files to show."""
    collection, progress = labeller.collection, labeller.progress()
    if not any(os.path.isfile(file) for image in collection.names for file in collection.files(image)):  # noqa: PTH113
        raise InputError(
            "The page has no images to show. An embedding file needs `pool_names`, as paths from its own folder "
            "or from --images."
        )
    copies = len(collection.ids) - len(collection.names)
    typer.echo(
        f"{progress.images:,} images{f' (and {copies:,} copies)' if copies else ''}, {progress.labelled:,} labelled. "
        f"Answers go to {shown(str(labeller.database.file))}\n"
        f"{len(labeller.classes):,} classes: {first_few(labeller.classes, 12, ' | ')}"
    )
    if to_come := progress.images - labeller.embeddings.ready:
        typer.echo(f"Embedding {to_come:,} images in the background. They join the page as they are done.")
