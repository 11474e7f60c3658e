"""Downloading a named set through torchvision."""

import shutil
from collections.abc import Callable
from pathlib import Path

from rich.console import Console

from apl_gym.data.places import turn_at


def download_set(torchvision_class: str, root: Path, is_there: Callable[[], bool]) -> None:
    """torchvision takes a half-unpacked folder for a whole one, so it works aside, and the result is moved in."""
    from torchvision import datasets

    aside = root / f".download-{torchvision_class}"
    with turn_at(aside.with_suffix(".lock"), f"downloading {torchvision_class}"):
        if is_there():
            return
        Console(stderr=True).print(f"Downloading {torchvision_class} to {root}", markup=False)
        shutil.rmtree(aside, ignore_errors=True)
        try:
            getattr(datasets, torchvision_class)(str(aside), download=True)
            _move_in(aside, root)
        finally:
            shutil.rmtree(aside, ignore_errors=True)


def _move_in(folder: Path, target: Path) -> None:
    """What the user already has there, such as a split file, stays."""
    for child in list(folder.iterdir()):
        if not (target / child.name).exists():
            child.rename(target / child.name)
        elif child.is_dir():
            _move_in(child, target / child.name)
