"""Finds the files that an experiment names."""

import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from apl_bench.keywords import dotted
from apl_bench.runner.fingerprints import file_digest
from apl_bench.runner.setup import with_paths
from apl_gym.data.finding import DEMO_FILES
from apl_gym.data.named import NAMED_SETS
from apl_gym.data.places import data_folder

_NAMED_BY_WORDS = {"noise": ("symmetric", "pair"), "descriptions": ("builtin",)}
_ALWAYS_FILES = ("checkpoint", "weights")
_FOLDERS = ("backbone", "data_root")


class Files:
    """A relative path is tried in `folder` first, which is the experiment's own.

    Attributes:
        sources: the settings' and agents' files so far, by digest.
    """

    def __init__(self, folder: Path | None) -> None:
        self.sources: dict[str, Path] = {}
        self._folder = folder

    def located(self, settings: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, str]]:
        """The settings with absolute paths, and a digest for each of those."""
        found = dict(_named_files(settings, self._folder))
        absolute = {value: str(path) for value, path in found.items()}
        located = with_paths(settings, absolute) | dict(self._folders_beside(settings))
        return located, {str(path): self.keep(path) for path in found.values()}

    def _folders_beside(self, settings: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
        for name in _FOLDERS:
            if self._folder and isinstance(value := settings.get(name), str) and os.path.isdir(self._folder / value):  # noqa: PTH112 (never raises)
                yield name, str(self._folder / value)

    def keep(self, path: Path) -> str:
        self.sources[digest := file_digest(path)] = path
        return digest

    def data(self, data: str, data_root: Any) -> str:
        if data.lower() in (*DEMO_FILES, *NAMED_SETS):
            return data
        path = Path(os.path.expanduser(data))  # noqa: PTH111 (Path's raises on "~" and an unknown user)
        places = [place / path for place in (self._folder, Path.cwd(), data_folder(data_root)) if place is not None]
        return str(next(filter(os.path.exists, places), data))


def _named_files(settings: Mapping[str, Any], folder: Path | None) -> Iterator[tuple[str, Path]]:
    """Each value that names a file, with that file."""
    for name, value in dotted(settings).items():
        if not isinstance(value, str) or value in _NAMED_BY_WORDS.get(name, ()):
            continue
        path = Path(os.path.expanduser(value))  # noqa: PTH111 (Path's raises on "~" and an unknown user)
        if path.suffix or len(path.parts) > 1 or name in (*_NAMED_BY_WORDS, *_ALWAYS_FILES):
            places = [place / path for place in (folder, Path.cwd()) if place is not None]
            if found := next(filter(os.path.isfile, places), None):
                yield value, found
