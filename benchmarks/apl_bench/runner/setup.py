"""All that decides a run's results, but for its seed."""

import dataclasses
import functools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from pydantic_core import to_jsonable_python

from apl_bench.keywords import dotted
from apl_bench.runner.fingerprints import digest
from apl_gym.backbones import backbone_identity
from apl_gym.bank.settings import BankSettings
from apl_gym.settings import EnvSettings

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
