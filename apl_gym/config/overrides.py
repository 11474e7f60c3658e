"""What every group of settings shares: frozen, checked when made, and changed by name.

Nested keywords, such as `{"prompt": {"steps": 20}}`, and their dotted form.
"""

import dataclasses
from collections.abc import Mapping
from typing import Any, TypeVar

from pydantic import ConfigDict, ValidationError

from apl_gym.errors import InputError, unknown_name

CHECKED = ConfigDict(extra="forbid", allow_inf_nan=False)
"""Use as `@pydantic.dataclasses.dataclass(frozen=True, kw_only=True, config=CHECKED)`."""

Settings = TypeVar("Settings")


def override(settings: Settings, changes: Mapping[str, Any], prefix: str = "") -> Settings:
    """A copy of `settings` with `changes`. A mapping given for a nested group changes only the keys it names."""
    current: Any = settings
    names = [field.name for field in dataclasses.fields(current)]
    values = {}
    for name, value in changes.items():
        if name not in names:
            raise unknown_name("setting", prefix + name, (prefix + known for known in names))
        group = getattr(current, name)
        nested = isinstance(value, Mapping) and dataclasses.is_dataclass(group)
        values[name] = override(group, value, f"{prefix}{name}.") if nested else value
    try:
        return dataclasses.replace(current, **values)
    except ValidationError as error:
        faults = (
            f"{prefix}{'.'.join(map(str, fault['loc']))}={fault['input']!r}: {fault['msg']}" for fault in error.errors()
        )
        raise InputError(f"Bad setting {'; '.join(faults)}.") from None


def merged(base: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """A group in `changes` changes only the keys that it names."""
    result = dict(base)
    for name, value in changes.items():
        both_groups = isinstance(value, Mapping) and isinstance(result.get(name), Mapping)
        result[name] = merged(result[name], value) if both_groups else value
    return result


def dotted(groups: Mapping[str, Any]) -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for name, value in groups.items():
        inner = dotted(value) if isinstance(value, Mapping) else None
        flat |= {name: value} if inner is None else {f"{name}.{key}": each for key, each in inner.items()}
    return flat


def nested(flat: Mapping[str, Any]) -> dict[str, Any]:
    groups: dict[str, Any] = {}
    for name, value in flat.items():
        module, colon, rest = name.rpartition(":")  # the dots in an agent's `package.module:Class` divide nothing
        first, *others = rest.split(".")
        for part in reversed(others):
            value = {part: value}
        groups = merged(groups, {module + colon + first: value})
    return groups
