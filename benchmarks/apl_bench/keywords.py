"""Nested keywords, such as `{"prompt": {"steps": 20}}`, and their dotted form."""

from collections.abc import Mapping
from typing import Any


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
