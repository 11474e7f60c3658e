"""The flags that several commands share, and how their text is read."""

import os
from enum import StrEnum
from typing import Annotated, Any

import typer
from rich.console import Console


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
Device = Annotated[str | None, option("auto, cpu, cuda or cuda:N.", "auto")]
Precision = Annotated[str | None, option("The backbone's precision: auto, fp32 or bf16.", "auto")]


def split(names: str) -> list[str]:
    """Split a flag's text at commas, and drop spaces and empty names."""
    return [name.strip() for name in names.split(",") if name.strip()]


def split_paths(paths: str) -> list[str]:
    """Split as `split` does, unless the whole text is one existing path with a comma in it."""
    return [paths] if os.path.exists(paths) else split(paths)  # noqa: PTH110 (never raises)


def plain_console() -> Console:
    """Return a console that prints names as they are, without reading markup or emoji codes in them."""
    return Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
