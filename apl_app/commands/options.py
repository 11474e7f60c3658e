"""The flags that several commands share, and how their text is read."""

import os
from collections.abc import Mapping
from enum import StrEnum
from typing import Annotated, Any

import typer
from rich.console import Console

_MAY_BE_NONE = ("descriptions", "noise", "oracle")


class Switch(StrEnum):
    """The values of a flag that is on or off."""

    on = "on"
    off = "off"


def option(text: str, default: str | bool = False, **more: Any) -> Any:
    """Declare a flag with its help text. `default` is how the help describes its default; True shows the value."""
    return typer.Option(help=text, show_default=default, **more)


Backbone = Annotated[str | None, option("The model: an open_clip name:tag, a transformers id or a folder.")]
Template = Annotated[str | None, option('The zero-shot prompt, such as "a photo of a {}."')]
EvaluateOn = Annotated[str | None, option("Where accuracy is measured: test, or val for choosing settings.", "test")]
SkipUnreadable = Annotated[
    bool | None, typer.Option("--skip-unreadable", help="Leave out missing and damaged images, instead of stopping.")
]
PathColumn = Annotated[str | None, option("A table's column of images, by its heading or its number from 1.")]
LabelColumn = Annotated[str | None, option("A table's column of labels, or its one-hot columns with commas between.")]
Sheet = Annotated[str | None, option("The workbook's sheet that has the table.")]
PixelRange = Annotated[
    str | None, option("Black and white in 16-bit and float images, as 0,4095.", "found from the images")
]
Device = Annotated[str | None, option("auto, cpu, cuda, cuda:N or mps.", "auto")]
Precision = Annotated[str | None, option("The backbone's precision: auto, fp32 or bf16.", "auto")]
Oracle = Annotated[str | None, option("Who answers the queries, as module:Class.", "the true labels")]
Wrappers = Annotated[
    str | None, option("Observation wrappers, as module:Class with commas between. The first is innermost.")
]
Rules = Annotated[
    str | None,
    option(
        "Show agents only a shortlist, which these rules take turns to fill: margin, entropy, novelty, coverage, "
        "balance, random or your own module:Class, with commas between. --set shortlist_size=N gives its length."
    ),
]


def split(names: str) -> list[str]:
    """Split a flag's text at commas, and drop spaces and empty names."""
    return [name.strip() for name in names.split(",") if name.strip()]


def split_paths(paths: str) -> list[str]:
    """Split as `split` does, unless the whole text is one existing path with a comma in it."""
    return [paths] if os.path.exists(paths) else split(paths)  # noqa: PTH110 (never raises)


def split_or_none(names: str | None) -> list[str] | None:
    """Split a flag as `split` does. The word "none" gives an empty list, and a flag that was left out gives None."""
    return None if names is None else [name for name in split(names) if name.lower() != "none"]


def given_flags(flags: Mapping[str, Any]) -> dict[str, Any]:
    """Drop the flags that were left out, which are None, and turn the word "none" into None where it may stand."""
    return {
        name: None if name in _MAY_BE_NONE and value.lower() == "none" else value
        for name, value in flags.items()
        if value is not None
    }


def plain_console() -> Console:
    """Return a console that prints names as they are, without reading markup or emoji codes in them."""
    return Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
