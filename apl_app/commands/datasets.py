"""`apl data`: show what a data set is understood to hold.

`apl embed`: build a bank ahead of its use, and perhaps write it as an embedding file.
"""

import os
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

    from apl_app.commands.summary import catalogue, summary
    from apl_gym.bank.build import check_usable, inspect_data
    from apl_gym.bank.scan import Screened
    from apl_gym.config.env_settings import BankSettings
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


Size = Annotated[int | None, typer.Option(help="Keep a seeded subset of this size.", show_default="all")]


def embed(
    path: Annotated[str | None, typer.Argument(metavar="[DATA]", help=DATA_HELP, show_default=False)] = None,
    data: Annotated[str | None, typer.Option(help="The same as DATA.")] = None,
    data_root: DataRoot = None,
    backbone: Annotated[
        str | None,
        typer.Option(help="An open_clip name:tag, a transformers id or a folder.", show_default="CLIP ViT-B/32"),
    ] = None,
    template: Annotated[str | None, typer.Option(help='The zero-shot prompt, such as "a photo of a {}."')] = None,
    views: Annotated[int | None, typer.Option(help="Augmented views of each pool image.", show_default="5")] = None,
    train_views: Annotated[
        int | None, typer.Option(help="Crops and flips of each pool image, for the paper's schedule.", show_default="0")
    ] = None,
    pool_size: Size = None,
    val_size: Size = None,
    test_size: Size = None,
    skip_unreadable: Annotated[
        bool, typer.Option("--skip-unreadable", help="Leave out images that are missing or damaged.")
    ] = False,
    device: Annotated[str, typer.Option(help="auto, cpu, cuda or cuda:N.")] = "auto",
    precision: Annotated[str, typer.Option(help="auto, fp32 or bf16.")] = "auto",
    out: Annotated[Path | None, typer.Option(help="Also write this embedding file (.npz).")] = None,
) -> None:
    """Embed a data set's images and their views into the cache. An interrupted run goes on where it stopped."""
    from rich.console import Console

    from apl_app.commands.summary import summary
    from apl_gym.bank.build import check_usable, embed_data, inspect_data
    from apl_gym.bank.npz import save_bank
    from apl_gym.bank.scan import Screened
    from apl_gym.config.env_settings import BankSettings
    from apl_gym.config.overrides import override
    from apl_gym.errors import InputError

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
            "pool_size": pool_size,
            "val_size": val_size,
            "test_size": test_size,
            "skip_unreadable": skip_unreadable,
            "device": device,
            "precision": precision,
        },
    )
    if out:
        _check_out(out.expanduser(), Path(settings.data))
    console = Console(markup=False, highlight=False, emoji=False)
    found = inspect_data(settings, download=True)
    if isinstance(found, Screened):
        check_usable(found)
    elif backbone:
        raise InputError(f"{found.name} is embedded already, so --backbone cannot apply. Give its images instead.")
    console.print(summary(found))
    bank = embed_data(found, settings)
    console.print(f"The bank is ready: {bank.pool.shape[1]} dimensions, from {bank.backbone or 'an unknown backbone'}.")
    if out:
        save_bank(bank, out)
        console.print(f"Wrote {out}", soft_wrap=True)


def _check_out(out: Path, data: Path) -> None:
    """Refuse before the long work what would fail, or lose data, after it."""
    from apl_gym.errors import InputError

    if out.suffix.lower() != ".npz" or out.is_dir():
        raise InputError(f"--out must name a file that ends in .npz, not {out}.")
    if out.resolve() == data.resolve():
        raise InputError(f"--out would overwrite the data itself, {out}. Choose another name.")
    above = next(folder for folder in out.absolute().parents if folder.exists())
    if not above.is_dir() or not os.access(above, os.W_OK):
        raise InputError(f"Cannot write {out}: {above} is not a folder that can be written to.")
