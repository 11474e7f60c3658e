"""A project's settings: the defaults, changed by those that it remembers, changed by those that are given."""

import os
from collections.abc import Mapping
from typing import Any

from pydantic_core import to_jsonable_python

from apl_gym.backbones import canonical_name
from apl_gym.errors import InputError

BACKBONE = "google/siglip-base-patch16-224"
DEFAULTS = {"learner": "transductive", "query_size": 10, "max_candidates": 10_000, "self_training": False}
_FOR_SIMULATION = (
    *("data_root", "pool_size", "val_size", "test_size", "skip_unreadable", "evaluate_on"),
    *("rounds", "initial_labels", "shots", "reward", "noise", "noise_rate", "oracle"),
)


def chosen(remembered: Mapping[str, Any], given: Mapping[str, Any], *, is_embedded: bool) -> dict[str, Any]:
    if refused := [name for name in given if name in _FOR_SIMULATION]:
        raise InputError(f"{refused[0]!r} is a setting of simulated episodes, and means nothing when a person labels.")
    choices = merged({**DEFAULTS, **remembered}, given)
    if backbone := choices.get("backbone") or (None if is_embedded else BACKBONE):
        is_name = isinstance(backbone, str | os.PathLike)  # the settings refuse anything else
        choices["backbone"] = canonical_name(os.fspath(backbone)) if is_name else backbone
    if isinstance(file := choices.get("descriptions"), str | os.PathLike) and os.path.isfile(file):  # noqa: PTH113
        choices["descriptions"] = os.path.abspath(file)  # noqa: PTH100
    return choices


def merged(remembered: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """A group, such as `prompt`, keeps the values that are not given again. Descriptions are no group."""
    groups = {
        name: {**remembered[name], **value}
        for name, value in given.items()
        if name != "descriptions" and isinstance(value, Mapping) and isinstance(remembered.get(name), Mapping)
    }
    return {**remembered, **given, **groups}


def plain(choices: Mapping[str, Any]) -> dict[str, Any]:
    """As JSON holds them, without the device, which may differ next time. A learner object becomes its type's name."""
    kept = {name: value for name, value in choices.items() if name != "device"}
    return to_jsonable_python(kept, fallback=lambda value: getattr(value, "__name__", type(value).__name__))


def to_remember(choices: Mapping[str, Any]) -> dict[str, Any]:
    is_named = isinstance(choices["learner"], str)
    return plain({name: value for name, value in choices.items() if is_named or name != "learner"})
