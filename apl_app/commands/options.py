"""What the commands' flags share."""

import json
import os
from enum import StrEnum
from typing import Annotated, Any

import typer

from apl_gym.errors import InputError


class Switch(StrEnum):
    on = "on"
    off = "off"


def option(text: str, default: str | bool = False, **more: Any) -> Any:
    return typer.Option(help=text, show_default=default, **more)


Backbone = Annotated[str | None, option("An open_clip name:tag, a transformers id or a folder.")]
Template = Annotated[str | None, option('The zero-shot prompt, such as "a photo of a {}."')]
EvaluateOn = Annotated[str | None, option("test, or val for choosing settings.", "test")]
SkipUnreadable = Annotated[bool | None, typer.Option("--skip-unreadable", help="Leave out damaged images.")]
Device = Annotated[str | None, option("auto, cpu, cuda or cuda:N.", "auto")]
Precision = Annotated[str | None, option("auto, fp32 or bf16.", "auto")]


def split(names: str) -> list[str]:
    return [name.strip() for name in names.split(",") if name.strip()]


def split_paths(paths: str) -> list[str]:
    """One path may have a comma in it."""
    return [paths] if os.path.exists(paths) else split(paths)  # noqa: PTH110 (never raises)


def assign(keywords: dict[str, Any], assignment: str, agents: list[str]) -> None:
    """Put `group.name=value` in its place. A value is JSON if it can be, and otherwise text."""
    key, has_value, text = assignment.partition("=")
    if not has_value:
        raise InputError(f"--set takes NAME=VALUE, such as prompt.steps=20, not {assignment!r}.")
    try:
        value = json.loads(text)
    except ValueError:
        value = None if text.lower() == "none" else text
    key = key.strip()
    agent = next((name for name in agents if key.startswith(f"{name}.")), None)
    path = key.removeprefix(f"{agent}.").replace("-", "_").split(".")
    *groups, name = [agent, *path] if agent else path
    for group in groups:
        keywords = keywords.setdefault(group, {})
        if not isinstance(keywords, dict):
            raise InputError(f"--set {assignment}: {group} is not a group of settings.")
    keywords[name] = value


def count_or_all(text: str, flag: str) -> int | str:
    if text.isdecimal():
        return int(text)
    if text.lower() != "all":
        raise InputError(f"{flag} takes a number of labels for each class, or all, not {text!r}.")
    return "all"


def given(context: typer.Context, name: str) -> bool:
    """Whether the user typed this flag."""
    source = context.get_parameter_source(name)
    return source is not None and source.name != "DEFAULT"
