"""Changing settings by name: merging nested keywords, dotted keys, `NAME=VALUE` text, and validation.

Keywords are nested dicts, such as `{"prompt": {"steps": 20}}`, whose dotted form is `{"prompt.steps": 20}`. They are
merged as dicts, and validated once, when `override` applies them to a frozen dataclass of settings.
"""

import dataclasses
import json
from collections.abc import Iterable, Mapping
from typing import Any, TypeVar

from pydantic import ConfigDict, ValidationError

from apl_gym.errors import InputError, unknown_name

CHECKED = ConfigDict(extra="forbid", allow_inf_nan=False)
"""Use as `@pydantic.dataclasses.dataclass(frozen=True, kw_only=True, config=CHECKED)`."""

Settings = TypeVar("Settings")


def override(settings: Settings, changes: Mapping[str, Any], prefix: str = "") -> Settings:
    """Return a validated copy of a settings dataclass with some fields changed.

    Args:
        settings: A frozen dataclass.
        changes: New values by name. A mapping given for a nested group changes only the keys that it names.
        prefix: Put before each name in error messages, such as "tasks.".

    Returns:
        The changed copy.

    Raises:
        InputError: If a name is unknown or a value is wrong.
    """
    current: Any = settings
    known = {field.name: getattr(current, field.name) for field in dataclasses.fields(current)}
    values = {}
    for name, value in changes.items():
        if name not in known:
            raise unknown_name("setting", prefix + name, (prefix + each for each in known))
        is_group = isinstance(value, Mapping) and dataclasses.is_dataclass(known[name])
        values[name] = override(known[name], value, f"{prefix}{name}.") if is_group else value
    try:
        return dataclasses.replace(current, **values)
    except ValidationError as error:
        faults = (
            f"{prefix}{'.'.join(map(str, fault['loc']))}={fault['input']!r}: {fault['msg']}" for fault in error.errors()
        )
        raise InputError(f"Bad setting {'; '.join(faults)}.") from None


def deep_merge(base: Mapping[str, Any], changes: Mapping[str, Any], schema: type | None = None) -> dict[str, Any]:
    """Merge two sets of nested keywords, so that a group in `changes` changes only the keys that it names.

    Args:
        base: The earlier keywords.
        changes: The keywords that go over them.
        schema: A settings dataclass. A mapping for one of its fields that is not a group, such as the environment's
            `descriptions`, is one value and replaces the earlier one. Any other mapping counts as a group.

    Returns:
        A new dict. Neither argument is changed.
    """
    fields = dataclasses.fields(schema) if schema else ()
    plain_fields = {field.name for field in fields if not dataclasses.is_dataclass(field.default)}
    result = dict(base)
    for name, value in changes.items():
        are_groups = isinstance(value, Mapping) and isinstance(result.get(name), Mapping) and name not in plain_fields
        result[name] = deep_merge(result[name], value) if are_groups else value
    return result


def flatten_keys(keywords: Mapping[str, Any]) -> dict[str, Any]:
    """Turn nested keywords into one dict with dotted keys."""
    flat: dict[str, Any] = {}
    for name, value in keywords.items():
        if isinstance(value, Mapping):
            flat |= {f"{name}.{key}": each for key, each in flatten_keys(value).items()}
        else:
            flat[name] = value
    return flat


def nest_keys(flat: Mapping[str, Any]) -> dict[str, Any]:
    """Turn a dict with dotted keys into nested keywords."""
    keywords: dict[str, Any] = {}
    for key, value in flat.items():
        keywords = deep_merge(keywords, _nest(split_key(key), value))
    return keywords


def split_key(key: str) -> list[str]:
    """Split a dotted key into names. The dots in an agent's `package.module:Class` divide nothing."""
    module, colon, rest = key.rpartition(":")
    first, *others = rest.split(".")
    return [module + colon + first, *others]


def apply_assignments(
    keywords: Mapping[str, Any], assignments: Iterable[str], agents: Iterable[str] = ()
) -> dict[str, Any]:
    """Apply the `NAME=VALUE` texts of `--set` to nested keywords.

    Args:
        keywords: The keywords so far. They are not changed.
        assignments: Such as "prompt.steps=20". A value is JSON if it can be, None for "none", and otherwise text. A
            hyphen in a name stands for an underscore.
        agents: Names that are kept as they are spelt when a key starts with one.

    Returns:
        The new keywords.

    Raises:
        InputError: If an assignment has no "=", or names a key inside something that is not a group.
    """
    result, agents = dict(keywords), list(agents)
    for assignment in assignments:
        key, has_value, text = assignment.partition("=")
        if not has_value:
            raise InputError(f"--set takes NAME=VALUE, such as prompt.steps=20, not {assignment!r}.")
        key = key.strip()
        agent = next((name for name in agents if key.startswith(f"{name}.")), None)
        path = split_key(key.removeprefix(f"{agent}.").replace("-", "_"))
        *groups, name = [agent, *path] if agent else path
        target = result
        for group in groups:
            if not isinstance(inner := target.get(group, {}), Mapping):
                raise InputError(f"--set {assignment}: {group} is not a group of settings.")
            target[group] = dict(inner)
            target = target[group]
        target[name] = _parse_value(text)
    return result


def _nest(path: list[str], value: Any) -> dict[str, Any]:
    return {path[0]: _nest(path[1:], value) if len(path) > 1 else value}


def _parse_value(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError:
        return None if text.lower() == "none" else text
