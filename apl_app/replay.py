"""`apl replay`: recorded runs again, from their queried ids."""

from pathlib import Path
from typing import Annotated

import typer

from apl_app.flags import option, split
from apl_app.report import Results, Rows
from apl_gym.errors import AplError, InputError


def replay(
    folder: Results = Path("results"),
    agents: Rows = None,
    seeds: Annotated[int | None, option("Only the first of each row's seeds.", "all", min=1)] = None,
    data_root: Annotated[Path | None, option("Where the data is now, if it has moved.")] = None,
) -> None:
    """Play a folder's runs again from their recorded queries, and check that every round comes out the same."""
    from apl_bench.runner.replay import replay_folder

    count = different = 0
    runs = replay_folder(folder.expanduser(), only=split(agents or "") or None, seeds=seeds, data_root=data_root)
    for cell, record, difference in runs:
        count, different = count + 1, different + (difference is not None)
        typer.echo(f"{', '.join(filter(None, cell.place))}, seed {record.seed}: {difference or 'the same'}")
    if not count:
        raise InputError(f"No run in {folder} has finished yet.")
    if different:
        raise AplError(
            f"{different} of {count} runs differ. Another processor, GPU or version of torch rounds differently; "
            "each run's file says which it had."
        )
    typer.echo(f"{count} of {count} runs came out the same.")
