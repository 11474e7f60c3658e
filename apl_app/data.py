"""`apl data`: show what a data set is understood to hold."""

from pathlib import Path
from typing import Annotated

import typer

DATA_HELP = "A set's name, a folder of images, a table or an embedding file."
DataRoot = Annotated[Path | None, typer.Option(help="The folder of the named sets.", show_default="$APL_DATA")]


def data(
    data: Annotated[str | None, typer.Argument(help=DATA_HELP, show_default=False)] = None,
    data_root: DataRoot = None,
    everything: Annotated[bool, typer.Option("--all", help="List every class and every skipped file.")] = False,
) -> None:
    """Show a data set's classes, splits and skipped files; or, given none, the named sets and cached banks."""
    from rich.console import Console

    from apl_gym.bank.opening import check_usable, inspect_data
    from apl_gym.bank.screening import Screened
    from apl_gym.bank.settings import BankSettings
    from apl_gym.bank.summary import catalogue, summary
    from apl_gym.errors import InputError

    if data is None:
        Console().print(catalogue(data_root))
        return
    found = inspect_data(BankSettings(data=data, data_root=data_root, skip_unreadable=True), download=False)
    Console().print(summary(found, everything=everything))
    if isinstance(found, Screened):
        check_usable(found)
        if found.unreadable:
            raise InputError("Mend the unreadable images, or leave them out with --skip-unreadable when embedding.")
