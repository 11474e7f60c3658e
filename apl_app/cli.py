"""The `apl` command. Each subcommand imports the heavy libraries only when it runs."""

import functools
import io
import sys
import warnings
from collections.abc import Callable
from typing import Any

import typer

from apl_app.commands.datasets import data, embed
from apl_app.commands.experiments import compare, replay, report
from apl_app.commands.label import export, label, predict
from apl_app.commands.studies import noise, train
from apl_gym.errors import AplError

_OPTIONS: dict[str, Any] = {"add_completion": False, "pretty_exceptions_enable": False, "rich_markup_mode": None}


def _with_plain_errors(command: Callable[..., None]) -> Callable[..., None]:
    """Wrap a command so that an `AplError` or a warning is printed as its message alone, without a traceback."""

    @functools.wraps(command)
    def run(*args: Any, **kwargs: Any) -> None:
        if isinstance(sys.stdout, io.TextIOWrapper):  # a class name may not fit the terminal's encoding
            sys.stdout.reconfigure(errors="backslashreplace")
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: typer.echo(f"Warning: {message}", err=True)
            try:
                command(*args, **kwargs)
            except AplError as error:
                typer.echo(f"Error: {error}", err=True)
                raise typer.Exit(1) from None

    return run


def run_alone(command: Callable[..., None]) -> None:
    """Run one subcommand as a program of its own."""
    alone = typer.Typer(**_OPTIONS)
    alone.command()(_with_plain_errors(command))
    alone()


app = typer.Typer(help="Active prompt learning: which images should be labelled?", no_args_is_help=True, **_OPTIONS)
for _command in (compare, report, replay, train, noise, label, export, predict, data, embed):
    app.command()(_with_plain_errors(_command))
