"""What `apl data` and `apl embed` print. Users' text goes in as `Text`, so that it is never read as markup."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np
from rich import box
from rich.console import Group, RenderableType
from rich.filesize import decimal
from rich.table import Column, Table
from rich.text import Text

from apl_gym.bank.bank import PARTS, VIEWS, Bank
from apl_gym.bank.cache import cached_banks
from apl_gym.bank.scan import Screened, fault_list
from apl_gym.data.formats import DEMO_FILES
from apl_gym.data.named import NAMED_SETS
from apl_gym.utils.files import cache_folder, data_folder
from apl_gym.utils.text import first_few

SHOWN_CLASSES = 200
SHOWN_FILES = 5


def summary(found: Bank | Screened, *, everything: bool = False) -> Group:
    lines = _of_bank(found, everything) if isinstance(found, Bank) else _of_images(found, everything)
    return Group(*lines)


def catalogue(data_root: Path | None) -> Group:
    """The named sets and the cached banks."""
    root = data_folder(data_root)
    sets = _table("name", "classes", "images")
    for name in DEMO_FILES:
        sets.add_row(name, "10", "embedded, inside the package")
    for named in NAMED_SETS.values():
        absent = "absent: downloaded on first use" if named.torchvision else "absent: must be put there by hand"
        found = named.locate(root)
        sets.add_row(named.name, str(named.n_classes), _text(str(found[1]) if found else absent))
    banks = _table("name", "backbone", "pool", "views", "size", "folder")
    for folder, bank in cached_banks():
        size = decimal(sum(file.stat().st_size for file in folder.iterdir()))
        views = " + ".join(map(str, _views(bank))).removesuffix(" + 0")
        cells = (bank.name, bank.backbone or "unknown", f"{len(bank.pool):,}", views, size, folder.name[:8])
        banks.add_row(*map(_text, cells))
    return Group(
        _text(f"Named sets in {root}", "bold"),
        sets,
        _text(f"Cached banks in {cache_folder()}", "bold"),
        banks if banks.row_count else "  None yet.",
    )


def _of_bank(bank: Bank, everything: bool) -> Iterator[RenderableType]:
    sizes = {part: len(vectors) for part in PARTS if (vectors := getattr(bank, part)) is not None}
    labels = {part: values for part in PARTS if (values := getattr(bank, f"{part}_labels")) is not None}
    yield from _overview(bank.name, bank.class_names, sizes, bank.split)
    views = "{} views, {} training views".format(*_views(bank))
    yield _text(f"Backbone: {bank.backbone or 'unknown'}; {bank.pool.shape[1]} dimensions, {views}")
    yield _text(f"Template: {bank.template or 'unknown'}")
    yield _counts(bank.class_names, labels, everything)
    if missing := [name for name in ("pool_labels", "test") if getattr(bank, name) is None]:
        yield _note(f"It has no {' and no '.join(missing)}, which a simulated episode needs.")
    yield from map(_note, bank.notes)


def _of_images(images: Screened, everything: bool) -> Iterator[RenderableType]:
    source = images.source
    sizes = {part: len(listed) for part, listed in images.parts.items()}
    yield from _overview(source.name, source.class_names, sizes, images.split)
    yield _text(f"Images: {source.root}")
    yield _counts(source.class_names, {part: listed.labels for part, listed in images.parts.items()}, everything)
    for reason, names in source.skipped.items():
        yield _text(f"Skipped, {reason}: {first_few(names, len(names) if everything else SHOWN_FILES)}")
    if count := len(images.unreadable):
        yield _text(f"Unreadable: {count:,}{fault_list(images.unreadable, count if everything else 50)}", "red")
    yield from map(_note, images.notes)


def _overview(name: str, class_names: Sequence[str], sizes: Mapping[str, int], split: str) -> Iterator[Text]:
    parts = ", ".join(f"{part} {size:,}" for part, size in sizes.items())
    yield _text(f"{name}: {len(class_names):,} classes; {parts}", "bold")
    yield _text(f"Split: {split}")


def _counts(class_names: Sequence[str], labels: Mapping[str, np.ndarray], everything: bool) -> Table:
    table = _table("class")
    for part in labels:
        table.add_column(part, justify="right")
    counts = [np.bincount(values, minlength=len(class_names)) for values in labels.values()]
    shown = class_names if everything else class_names[:SHOWN_CLASSES]
    for label, name in enumerate(shown):
        table.add_row(_text(name), *(f"{column[label]:,}" for column in counts))
    if more := len(class_names) - len(shown):
        table.add_row(f"and {more:,} more (--all)")
    return table


def _views(bank: Bank) -> list[int]:
    return [0 if (views := getattr(bank, name)) is None else views.shape[1] for name in VIEWS]


def _table(*headings: str) -> Table:
    return Table(*(Column(heading, overflow="fold") for heading in headings), box=box.SIMPLE_HEAD)


def _note(text: str) -> Text:
    return _text(f"Note: {text}", "yellow")


def _text(text: str, style: str = "") -> Text:
    # A file's name may hold bytes that are not text, or a terminal's control codes.
    return Text("".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in text), style)
