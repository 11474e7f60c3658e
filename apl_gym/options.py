"""What every group of settings shares: frozen, checked when made, and changed by name."""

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
