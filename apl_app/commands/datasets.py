"""`apl data` shows what a data set is understood to hold, and `apl embed` builds its bank ahead of use.

The bank's modules are imported only when a command runs, so that `apl --help` stays quick.
"""

import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import numpy as np
import typer
from rich import box
from rich.console import Console, Group, RenderableType
from rich.filesize import decimal
from rich.table import Column, Table
from rich.text import Text

from apl_app.commands import options
from apl_app.commands.options import Device, Precision, SkipUnreadable, Template, option, plain_console
from apl_gym.data.junk import JUNK, NONE_OF_THESE
from apl_gym.errors import InputError
from apl_gym.utils.files import keeping_earlier
from apl_gym.utils.text import first_few

if TYPE_CHECKING:
    from apl_gym.bank.bank import Bank
    from apl_gym.bank.scan import ScannedImages
    from apl_gym.data.pixel_scale import PixelScale
    from apl_gym.data.source import Source

_LISTED_CLASSES = 200
_LISTED_FILES = 5

DATA_HELP = "A data set's name, a folder or an archive of images, a table of paths and labels, or an embedding file."
DataRoot = Annotated[Path | None, option("The folder that holds the named data sets.", "$APL_DATA")]
Size = Annotated[int | None, option("Keep a seeded subset with this many images.", "all")]


def data(
    data: Annotated[str | None, typer.Argument(help=DATA_HELP, show_default=False)] = None,
    data_root: DataRoot = None,
    path_column: options.PathColumn = None,
    label_column: options.LabelColumn = None,
    sheet: options.Sheet = None,
    pixel_range: options.PixelRange = None,
    everything: Annotated[bool, typer.Option("--all", help="List every class and every skipped file.")] = False,
) -> None:
    """Show a data set's classes, splits and skipped files. Without DATA, list the named sets and cached banks."""
    from apl_gym.bank.build import check_usable, inspect_data
    from apl_gym.bank.scan import ScannedImages
    from apl_gym.config.env_settings import BankSettings
    from apl_gym.config.overrides import override

    if data is None:
        Console().print(_catalogue(data_root))
        return
    flags = {"path_column": path_column, "label_column": label_column, "sheet": sheet, "pixel_range": pixel_range}
    settings = override(BankSettings(data=data, data_root=data_root, skip_unreadable=True), flags)
    found = inspect_data(settings, download=False)
    Console().print(_describe(found, everything=everything))
    if isinstance(found, ScannedImages):
        check_usable(found)
        if found.unreadable:
            raise InputError("Mend the unreadable images, or leave them out with --skip-unreadable when embedding.")


def embed(
    path: Annotated[str | None, typer.Argument(metavar="[DATA]", help=DATA_HELP, show_default=False)] = None,
    data: Annotated[str | None, option("The same as DATA.")] = None,
    data_root: DataRoot = None,
    backbone: Annotated[
        str | None, option("The model: an open_clip name:tag, a transformers id or a folder.", "CLIP ViT-B/32")
    ] = None,
    template: Template = None,
    views: Annotated[int | None, option("Augmented views of each pool image, for self-training.", "5")] = None,
    train_views: Annotated[
        int | None, option("Crops and flips of each pool image, for the paper's schedule.", "0")
    ] = None,
    local_features: Annotated[
        bool, typer.Option("--local-features", help="Also keep 49 local features of each image and view, for plot.")
    ] = False,
    teachers: Annotated[
        str | None, option("Other backbones, with commas between, whose zero-shot logits upl_star learns from.")
    ] = None,
    pool_size: Size = None,
    val_size: Size = None,
    test_size: Size = None,
    skip_unreadable: SkipUnreadable = False,
    path_column: options.PathColumn = None,
    label_column: options.LabelColumn = None,
    sheet: options.Sheet = None,
    pixel_range: options.PixelRange = None,
    device: Device = "auto",
    precision: Precision = "auto",
    out: Annotated[Path | None, option("Also write the bank to this embedding file (.npz).")] = None,
) -> None:
    """Embed a data set's images and their views into the cache. An interrupted run goes on where it stopped."""
    from apl_gym.bank.build import check_usable, embed_data, inspect_data
    from apl_gym.bank.npz import save_bank
    from apl_gym.bank.scan import ScannedImages
    from apl_gym.config.env_settings import BankSettings
    from apl_gym.config.overrides import override

    if (path is None) == (data is None):
        raise InputError(f"Give the data once, as DATA or as --data. {DATA_HELP}")
    settings = override(
        BankSettings(),
        {
            "data": path or data,
            "data_root": data_root,
            "backbone": backbone,
            "template": template,
            "views": views,
            "train_views": train_views,
            "local_features": local_features,
            "teachers": teachers,
            "pool_size": pool_size,
            "val_size": val_size,
            "test_size": test_size,
            "skip_unreadable": skip_unreadable,
            "path_column": path_column,
            "label_column": label_column,
            "sheet": sheet,
            "pixel_range": pixel_range,
            "device": device,
            "precision": precision,
        },
    )
    if out:
        _check_out(out.expanduser(), Path(settings.data))
    found = inspect_data(settings, download=True)
    if isinstance(found, ScannedImages):
        check_usable(found)
    elif backbone or (local_features and found.pool_local is None) or (teachers and not found.teachers):
        flag = "--backbone" if backbone else "--teachers" if teachers and not found.teachers else "--local-features"
        raise InputError(f"{found.name} is embedded already, so {flag} cannot apply. Give its images instead.")
    Console().print(_describe(found, template=template))
    bank = embed_data(found, settings)
    console = plain_console()
    console.print(f"The bank is ready: {bank.pool.shape[1]} dimensions, from {bank.backbone or 'an unknown backbone'}.")
    if out:
        with keeping_earlier(out.expanduser()):
            save_bank(bank, out)
        console.print(f"Wrote {out}")


def _check_out(out: Path, data: Path) -> None:
    """Refuse before the long work what would fail, or lose data, after it."""
    if out.suffix.lower() != ".npz" or out.is_dir():
        raise InputError(f"--out must name a file that ends in .npz, not {out}.")
    if out.resolve() == data.resolve():
        raise InputError(f"--out would overwrite the data itself, {out}. Choose another name.")
    above = next(folder for folder in out.absolute().parents if folder.exists())
    if not above.is_dir() or not os.access(above, os.W_OK):
        raise InputError(f"Cannot write {out}: {above} is not a folder that can be written to.")


def _describe(found: "Bank | ScannedImages", *, everything: bool = False, template: str | None = None) -> Group:
    from apl_gym.bank.bank import Bank, name_notes

    if not isinstance(found, Bank):
        return Group(*_describe_images(found, everything), *_describe_prompts(found.source, template))
    return Group(*_describe_bank(found, everything), *map(_note, () if template else name_notes(found)))


def _catalogue(data_root: Path | None) -> Group:
    """List the named sets and the cached banks."""
    from apl_gym.bank.cache import cached_banks
    from apl_gym.data.formats import DEMO_FILES
    from apl_gym.data.named import NAMED_SETS
    from apl_gym.utils.files import cache_folder, data_folder

    root = data_folder(data_root)
    sets = _table("name", "classes", "images")
    for name in DEMO_FILES:
        sets.add_row(name, "10", "embedded, inside the package")
    for named in NAMED_SETS.values():
        absent = "absent: downloaded on first use" if named.download else "absent: must be put there by hand"
        found = named.locate(root)
        missing = named.missing_beside(found[0]) if found else None
        state = str(found[1]) + f", but its test set needs {missing}" * bool(missing) if found else absent
        sets.add_row(named.name, str(named.n_classes), _text(state))
    banks = _table("name", "backbone", "pool", "views", "size", "folder")
    for folder, bank in cached_banks():
        size = decimal(sum(file.stat().st_size for file in folder.iterdir()))
        views = " + ".join(map(str, _view_counts(bank))).removesuffix(" + 0")
        extras = " + local" * (bank.pool_local is not None) + " + teachers" * bool(bank.teachers)
        cells = (bank.name, (bank.backbone or "unknown") + extras, f"{len(bank.pool):,}", views, size, folder.name[:8])
        banks.add_row(*map(_text, cells))
    return Group(
        _text(f"Named sets in {root}", "bold"),
        sets,
        _text(f"Cached banks in {cache_folder()}", "bold"),
        banks if banks.row_count else "  None yet.",
    )


def _describe_bank(bank: "Bank", everything: bool) -> Iterator[RenderableType]:
    from apl_gym.data.pixel_scale import PixelScale

    sizes = {part: len(vectors) for part, vectors in bank.embeddings.items()}
    yield from _overview(bank.name, bank.class_names, sizes, bank.split)
    views = "{} views, {} training views".format(*_view_counts(bank))
    yield _text(f"Backbone: {bank.backbone or 'unknown'}; {bank.pool.shape[1]} dimensions, {views}")
    yield _text(f"Template: {bank.template or 'unknown'}")
    yield from (_text(f"It also keeps {extra}.") for extra in _extras(bank))
    yield from _scale(PixelScale.from_text(bank.pixel_scale))
    yield _class_counts(bank.class_names, bank.labels, everything)
    if missing := [name for name in ("pool_labels", "test") if name not in bank.arrays]:
        yield _note(f"It has no {' and no '.join(missing)}, which a simulated episode needs.")
    yield from map(_note, bank.notes)


def _extras(bank: "Bank") -> Iterator[str]:
    if bank.pool_local is not None:
        yield f"{bank.pool_local.shape[1]} local features of each image"
    if bank.teachers:
        yield f"the logits of the teachers {', '.join(bank.teachers)}"


def _describe_images(images: "ScannedImages", everything: bool) -> Iterator[RenderableType]:
    from apl_gym.bank.scan import format_faults

    source = images.source
    sizes = {part: len(listed) for part, listed in images.parts.items()}
    yield from _overview(source.name, source.class_names, sizes, images.split)
    yield _text(f"Images: {source.root}")
    yield from _scale(images.scale)
    groups = [group for part in images.parts for group in images.groups_of(part)]
    if copies := len(groups) - len(set(groups)):
        yield _text(f"Copies and near copies of other images: {copies:,}")
    yield _class_counts(source.class_names, {part: listed.labels for part, listed in images.parts.items()}, everything)
    for reason, names in source.skipped.items():
        yield _text(f"Skipped, {reason}: {first_few(names, len(names) if everything else _LISTED_FILES)}")
    if count := len(images.unreadable):
        yield _text(f"Unreadable: {count:,}{format_faults(images.unreadable, count if everything else 50)}", "red")
    yield from map(_note, images.notes)


def _describe_prompts(source: "Source", template: str | None) -> Iterator[Text]:
    from apl_gym.data.class_names import NO_MEANING, names_mean_nothing, plain_names

    names, template = source.class_names, template or source.template
    if names_mean_nothing(names, template):
        yield _note(NO_MEANING)
    elif changed := [words for name, words in zip(names, plain_names(names), strict=True) if words != name]:
        yield _text(f"Prompts: {first_few([repr(template.replace('{}', words)) for words in changed], 3)}")


def _overview(name: str, class_names: Sequence[str], sizes: Mapping[str, int], split: str) -> Iterator[Text]:
    parts = ", ".join(f"{part} {size:,}" for part, size in sizes.items())
    yield _text(f"{name}: {len(class_names):,} classes; {parts}", "bold")
    yield _text(f"Split: {split}")


def _scale(scale: "PixelScale") -> Iterator[Text]:
    if scale.ranges:
        yield _text(f"Scale of 16-bit and float images: black to white is {scale}")


def _class_counts(class_names: Sequence[str], labels: Mapping[str, np.ndarray], everything: bool) -> Table:
    table = _table("class")
    for part in labels:
        table.add_column(part, justify="right")
    counts = [np.bincount(values[values != JUNK], minlength=len(class_names)) for values in labels.values()]
    listed = class_names if everything else class_names[:_LISTED_CLASSES]
    for label, name in enumerate(listed):
        table.add_row(_text(name), *(f"{column[label]:,}" for column in counts))
    if more := len(class_names) - len(listed):
        table.add_row(f"and {more:,} more (--all)")
    if any(junk := [np.count_nonzero(values == JUNK) for values in labels.values()]):
        table.add_row(NONE_OF_THESE, *(f"{count:,}" for count in junk))
    return table


def _view_counts(bank: "Bank") -> list[int]:
    return [0 if views is None else views.shape[1] for views in (bank.pool_views, bank.pool_train_views)]


def _table(*headings: str) -> Table:
    return Table(*(Column(heading, overflow="fold") for heading in headings), box=box.SIMPLE_HEAD)


def _note(text: str) -> Text:
    return _text(f"Note: {text}", "yellow")


def _text(text: str, style: str = "") -> Text:
    """Wrap users' text so that it is never read as markup, and escape control codes and bytes that are not text."""
    return Text("".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in text), style)
