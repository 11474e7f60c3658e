"""Digests of whatever a result depends on: banks, files, a user's agent, and apl-gym itself.

All that decides a run's results, but for its seed.
"""

import ast
import dataclasses
import functools
import hashlib
import importlib.metadata
import json
import platform
import site
import sys
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from pydantic_core import to_jsonable_python

import apl_agents
import apl_gym
from apl_gym.backbones.loading import backbone_identity
from apl_gym.bank.bank import LABELS, VECTORS, Bank
from apl_gym.config.env_settings import BankSettings, EnvSettings
from apl_gym.config.overrides import dotted
from apl_gym.errors import InputError

DIGITS = 16
_BLOCK_ROWS = 4096
_OURS = ("apl_gym", "apl_agents", "apl_bench", "apl_app")
_LIBRARIES = ("apl-gym", "torch", "numpy", "scipy", "scikit-learn", "tianshou", "open_clip_torch", "transformers")


def digest(*facts: object) -> str:
    return hashlib.sha256(json.dumps(facts, sort_keys=True, default=str).encode()).hexdigest()[:DIGITS]


def bank_fingerprint(bank: Bank) -> str:
    """Of all that an episode can read. The bank's name and place do not count."""
    contents = hashlib.sha256()
    for name in (*VECTORS, *LABELS):
        if (array := getattr(bank, name)) is not None:
            contents.update(f"{name} {array.dtype} {array.shape}".encode())
            for start in range(0, len(array), _BLOCK_ROWS):
                contents.update(np.ascontiguousarray(array[start : start + _BLOCK_ROWS]).data)
    return digest(contents.hexdigest(), bank.class_names, bank.backbone, bank.template, bank.logit_scale)


def file_digest(path: Path) -> str:
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()[:DIGITS]
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None


def agent_sources(agent: str) -> dict[str, Path]:
    """For `module:Class`, which is imported already: its file and those beside it that it imports, by relative path.

    There are none for an installed package, which a worker must have installed too.
    """
    name = agent.partition(":")[0]
    if (
        ":" not in agent
        or name.partition(".")[0] in _OURS
        or not (file := getattr(sys.modules[name], "__file__", None))
    ):
        return {}
    path = Path(file).absolute()
    root = path.parents[name.count(".") + (path.stem == "__init__")]
    if str(root) in (*site.getsitepackages(), site.getusersitepackages()):
        return {}
    found: dict[str, Path] = {}
    waiting = [name]
    while waiting:
        for source in _files_behind(waiting.pop(), root):
            if (relative := source.relative_to(root)).as_posix() not in found:
                found[relative.as_posix()] = source
                waiting += _imports(source, relative.parent.parts)
    return found


def plugin_sources(names: Iterable[str]) -> dict[str, str]:
    """Digest the source files of plug-ins that are imported already, by relative path or installed module."""
    digests = {}
    for name in names:
        digests |= {relative: file_digest(path) for relative, path in agent_sources(name).items()} or (
            {name.partition(":")[0]: version} if (version := agent_version(name)) else {}
        )
    return digests


def agent_version(agent: str) -> str | None:
    """The digest of an installed agent's own file, which stands in for `agent_sources`."""
    file = getattr(sys.modules[agent.partition(":")[0]], "__file__", None) if ":" in agent else None
    return file_digest(Path(file)) if file else None


def _files_behind(module: str, root: Path) -> Iterator[Path]:
    parts = module.split(".")
    for depth in range(1, len(parts) + 1) if parts[0] not in _OURS else ():
        stem = root.joinpath(*parts[:depth])
        yield from (path for path in (stem / "__init__.py", stem.with_name(f"{stem.name}.py")) if path.is_file())


def _imports(source: Path, package: tuple[str, ...]) -> Iterator[str]:
    for node in ast.walk(ast.parse(source.read_bytes())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            above = package[: len(package) - node.level + 1] if node.level else ()
            yield from (".".join(filter(None, (*above, node.module, alias.name))) for alias in node.names)


@functools.cache
def versions() -> dict[str, str]:
    """`code` is a digest of the environment's and the agents' files, which tells two checkouts of a version apart."""
    folders = [Path(package.__file__ or "").parent for package in (apl_gym, apl_agents)]
    files = sorted(path for folder in folders for kind in ("py", "safetensors") for path in folder.rglob(f"*.{kind}"))
    libraries = {name: importlib.metadata.version(name) for name in _LIBRARIES}
    return {"python": platform.python_version(), **libraries, "code": digest(sorted(map(file_digest, files)))}


HARDWARE = ("device", "precision")
OF_THE_BANK = tuple(
    field.name for field in dataclasses.fields(BankSettings) if field.name not in ("backbone", *HARDWARE)
)
"""The keywords whose whole effect is in a bank's fingerprint."""


@dataclass(frozen=True, kw_only=True)
class Setup:
    """`id` names it in a folder. It stays the same when a file moves, or a release adds a setting."""

    id: str
    bank: str  # its fingerprint
    source: dict[str, Any]  # the keywords that opened the bank
    env: dict[str, Any]  # every other keyword, the defaults too
    agent: str
    agent_settings: dict[str, Any]  # the defaults too
    agent_changes: dict[str, Any]  # as given
    files: dict[str, str]  # a digest for each path that a setting names
    modules: dict[str, str]  # a digest for each of the agent's sources, by relative path
    threads: int


def plain(settings: object) -> dict[str, Any]:
    """A dataclass of settings as JSON's types."""
    return to_jsonable_python(settings, fallback=repr) if dataclasses.is_dataclass(settings) else {}


@functools.cache
def _env_defaults() -> dict[str, Any]:
    return plain(EnvSettings())


def env_changes(keywords: Mapping[str, Any]) -> dict[str, Any]:
    """Of a whole set of the environment's keywords, those that are not the defaults, by dotted name."""
    changes = changes_from(_env_defaults(), keywords)
    if changes.get("backbone"):
        changes["backbone"] = backbone_identity(changes["backbone"])
    return changes


def changes_from(defaults: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    usual = dotted(defaults)
    return {name: value for name, value in dotted(given).items() if name not in usual or usual[name] != value}


def identity(changes: Mapping[str, Any], files: Mapping[str, str]) -> str:
    """A digest in which a file counts by its content."""
    return digest(with_paths(changes, files))


def with_paths(settings: Mapping[str, Any], replacements: Mapping[str, str]) -> dict[str, Any]:
    """The settings with something else in the place of each of these paths."""
    return {
        name: with_paths(value, replacements)
        if isinstance(value, Mapping)
        else (replacements.get(value, value) if isinstance(value, str) else value)
        for name, value in settings.items()
    }
