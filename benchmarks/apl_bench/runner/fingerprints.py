"""Digests of whatever a result depends on: banks, files, a user's agent, and apl-gym itself."""

import ast
import functools
import hashlib
import importlib.metadata
import json
import platform
import site
import sys
from collections.abc import Iterator
from pathlib import Path

import numpy as np

import apl_agents
import apl_gym
from apl_gym.bank.bank import LABELS, VECTORS, Bank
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
