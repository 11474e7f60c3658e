"""Copies of the files that setups name, for a machine that lacks the originals."""

import importlib
import sys
from collections.abc import Callable, Iterable
from pathlib import Path

from apl_bench.runner.setup import Setup
from apl_bench.storage import write_whole


def lay_out_files(setups: Iterable[Setup], content_of: Callable[[str], bytes], folder: Path) -> dict[str, str]:
    """Write them into `folder`, under their own names. Gives the copy's path for each original's."""
    paths = {}
    for original, digest in {path: digest for setup in setups for path, digest in setup.files.items()}.items():
        copy = folder / digest / Path(original.replace("\\", "/")).name
        write_whole(copy, content_of(digest))
        paths[original] = str(copy)
    return paths


def import_agents(setups: Iterable[Setup], content_of: Callable[[str], bytes], folder: Path) -> None:
    """Import users' agents from their copies, in the place of any that an earlier comparison left."""
    setups = [setup for setup in setups if setup.modules]
    for relative, digest in {name: digest for setup in setups for name, digest in setup.modules.items()}.items():
        write_whole(folder / relative, content_of(digest))
        parts = relative.removesuffix(".py").removesuffix("/__init__").split("/")
        for depth in range(len(parts)):
            sys.modules.pop(".".join(parts[: depth + 1]), None)
    sys.path.insert(0, str(folder))  # it stays, for what an agent imports late
    importlib.invalidate_caches()
    for setup in setups:
        importlib.import_module(setup.agent.partition(":")[0])
