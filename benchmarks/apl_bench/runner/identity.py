"""The identity of a run: digests of its bank, settings, files and plug-ins.

A setup's id is a digest of all that decides its results, so a results folder plays a run again exactly when one of
those has changed. It has two halves, `SETTINGS-CODE`. Settings count by their difference from the defaults, and files
by their content. `runner.code` says which code counts.
"""

import dataclasses
import functools
import hashlib
import importlib.metadata
import json
import platform
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from pydantic_core import to_jsonable_python

from apl_agents.registry import SKACTIVEML_PREFIX
from apl_gym.backbones.loading import backbone_identity
from apl_gym.bank.bank import FILES, LABELS, TEACHER_LOGITS, VECTORS, Bank
from apl_gym.config.env_settings import BankSettings, EnvSettings
from apl_gym.config.names import plugin_names
from apl_gym.config.overrides import flatten_keys
from apl_gym.errors import InputError
from apl_gym.utils.plugins import is_plugin, module_file, source_files

HARDWARE = ("device", "precision")
"""The keywords whose "auto" is resolved where the runs are played."""
BANK_KEYWORDS = tuple(
    field.name for field in dataclasses.fields(BankSettings) if field.name not in ("backbone", *HARDWARE)
)
"""The keywords whose whole effect is in a bank's fingerprint."""

_DIGEST_LENGTH = 16
_CODE_LENGTH = 8
_BLOCK_ROWS = 4096
_LIBRARIES = ("apl-gym", "torch", "numpy", "scipy", "scikit-learn", "tianshou", "open_clip_torch", "transformers")


@dataclass(frozen=True, kw_only=True)
class Setup:
    """All that decides a run's results, except its seed. It is stored as `runs/ID/setup.json`.

    Attributes:
        id: Its name in a results folder. It stays the same when a file moves.
        bank: The bank's fingerprint.
        source: The keywords that opened the bank.
        env: Every other keyword of the environment, defaults included.
        agent: The agent's name.
        agent_settings: The agent's settings, defaults included.
        agent_changes: The agent's settings as they were given.
        files: A digest for each path that a setting names.
        modules: A digest for each source file of its plug-ins, by relative path. Installed packages have none.
        threads: The number of threads of each run.
        code: A digest for each source file that decides its results. It is empty if it is not recorded.
        test_copies: The number of the bank's test images that have copies in its other parts, if it is recorded.
        view_counts: The bank's `views` and `train_views` of each image. It is empty if they are not recorded.
    """

    id: str
    bank: str
    source: dict[str, Any]
    env: dict[str, Any]
    agent: str
    agent_settings: dict[str, Any]
    agent_changes: dict[str, Any]
    files: dict[str, str]
    modules: dict[str, str]
    threads: int
    code: dict[str, str] = dataclasses.field(default_factory=dict)
    test_copies: int | None = None
    view_counts: dict[str, int] = dataclasses.field(default_factory=dict)

    @property
    def has_users_agent(self) -> bool:
        """Whether the agent is a `module:Class` of the user's."""
        return is_plugin(self.agent) and not self.agent.startswith(SKACTIVEML_PREFIX)

    @property
    def plugins(self) -> list[str]:
        """The names of the users' classes that the environment and the agent need."""
        return [*plugin_names(self.env), *([self.agent] if self.has_users_agent else [])]


def digest(*facts: object) -> str:
    """Return a short hash of values that JSON can hold."""
    return hashlib.sha256(json.dumps(facts, sort_keys=True, default=str).encode()).hexdigest()[:_DIGEST_LENGTH]


def setup_id(settings: str, code: Mapping[str, str]) -> str:
    """Join the digests of some settings and of the code that plays them."""
    return f"{settings}-{digest(code)[:_CODE_LENGTH]}"


def file_digest(path: Path) -> str:
    """Return a short hash of a file's content."""
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()[:_DIGEST_LENGTH]
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None


def bank_fingerprint(bank: Bank) -> str:
    """Return a digest of all that an episode can read from a bank. The bank's name and place do not count."""
    contents, arrays = hashlib.sha256(), bank.arrays
    arrays |= {name: np.array(arrays[name][:, 1].tolist()) for name in FILES if name in arrays}  # not the paths
    for name in (*VECTORS, *LABELS, TEACHER_LOGITS, *FILES):
        if (array := arrays.get(name)) is not None:
            contents.update(f"{name} {array.dtype} {array.shape}".encode())
            for start in range(0, len(array), _BLOCK_ROWS):
                contents.update(np.ascontiguousarray(array[start : start + _BLOCK_ROWS]).data)
    return digest(contents.hexdigest(), bank.class_names, bank.backbone, bank.template, bank.logit_scale)


def as_json(settings: object) -> dict[str, Any]:
    """Convert a dataclass of settings to JSON's types. Anything else, such as None, gives an empty dict."""
    return to_jsonable_python(settings, fallback=repr) if dataclasses.is_dataclass(settings) else {}


def changes_from(defaults: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """Return the settings that differ from the defaults, by dotted name."""
    usual = flatten_keys(defaults)
    return {name: value for name, value in flatten_keys(given).items() if name not in usual or usual[name] != value}


def env_changes(keywords: Mapping[str, Any]) -> dict[str, Any]:
    """Return those of the environment's keywords that differ from the defaults, by dotted name."""
    changes = changes_from(_env_defaults(), keywords)
    if changes.get("backbone"):
        changes["backbone"] = backbone_identity(changes["backbone"])
    return changes


def replace_paths(settings: Mapping[str, Any], replacements: Mapping[str, str]) -> dict[str, Any]:
    """Return nested settings in which each path among `replacements` is replaced, by a digest or another path."""
    return {
        name: replace_paths(value, replacements)
        if isinstance(value, Mapping)
        else (replacements.get(value, value) if isinstance(value, str) else value)
        for name, value in settings.items()
    }


def plugin_sources(names: Iterable[str]) -> dict[str, str]:
    """Digest the source code of plug-ins of any kind.

    Args:
        names: `module:Class` names whose modules have been imported.

    Returns:
        A digest for each of `plugin_files`, by relative path. An installed module, or the running script, has one for
        its own file, by the module's name. A class in a notebook has none.
    """
    digests: dict[str, str] = {}
    for name in names:
        if files := source_files(name):
            digests |= {relative: file_digest(path) for relative, path in files.items()}
        elif file := module_file(name):
            digests[name.partition(":")[0]] = file_digest(file)
    return digests


def plugin_files(names: Iterable[str]) -> dict[str, Path]:
    """Find the files of imported plug-ins, with the modules beside them that they import, by relative path.

    An installed package has none, since a worker must have it installed too.
    """
    return {relative: path for name in names for relative, path in source_files(name).items()}


def library_version(name: str) -> str:
    """Return the version of an installed distribution."""
    return importlib.metadata.version(name)


@functools.cache
def versions() -> dict[str, str]:
    """Return the versions of Python and the libraries."""
    return {"python": platform.python_version()} | {name: library_version(name) for name in _LIBRARIES}


def plugin_versions(setup: Setup) -> dict[str, str]:
    """Return the version of each installed package that a setup's plug-ins use, and a digest of each other source."""
    packages = [name.partition(":")[0].partition(".")[0] for name in setup.plugins]
    installed = [*packages, *(name for name in setup.code if "/" not in name and not name.endswith(".py"))]
    found = {name: version for name in installed if (version := _installed_version(name))}
    return found | {f"plug-in {file}": f"source {file_id}" for file, file_id in setup.modules.items()}


@functools.cache
def _installed_version(name: str) -> str | None:
    return next((each.version for each in importlib.metadata.distributions(name=name)), None)


@functools.cache
def _env_defaults() -> dict[str, Any]:
    return as_json(EnvSettings())
