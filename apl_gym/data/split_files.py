"""CoOp's `split_zhou_*.json`: for train, val and test, a list of [path, label, class name]."""

import json
from pathlib import Path

from pydantic import BaseModel, NonNegativeInt, ValidationError

from apl_gym.data.layouts import Listing
from apl_gym.data.names import readable
from apl_gym.data.splits import Images
from apl_gym.errors import InputError

Entries = list[tuple[str, NonNegativeInt, str]]
FORM = "It must hold 'train', 'val' and 'test', each a list of [path, label, class name]."


class _SplitFile(BaseModel):
    train: Entries
    val: Entries
    test: Entries


def read_split_file(file: Path) -> Listing:
    try:
        split = _SplitFile.model_validate(json.loads(file.read_bytes()))
    except ValidationError as error:
        fault = error.errors()[0]
        place = "".join(f"[{step!r}]" for step in fault["loc"])
        raise InputError(f"{file.name}{place}: {fault['msg'] if place else 'Not a JSON object'}. {FORM}") from None
    except ValueError as error:
        raise InputError(f"{file.name} is not valid JSON: {error}.") from None
    parts = {"pool": split.train, "val": split.val, "test": split.test}
    return Listing(
        _class_names(file, [entry for entries in parts.values() for entry in entries]),
        {part: Images.of([(path.replace("\\", "/"), n) for path, n, _ in entries]) for part, entries in parts.items()},
    )


def _class_names(file: Path, entries: Entries) -> list[str]:
    names: dict[int, str] = {}
    for path, label, spelling in entries:
        if not (name := readable(spelling)):
            raise InputError(f"{file.name} gives {path} no class name.")
        if names.setdefault(label, name) != name:
            raise InputError(f"{file.name} calls label {label} {names[label]!r}, but {name!r} for {path}.")
    if absent := set(range(len(names))) - names.keys():
        raise InputError(f"{file.name} has no label {min(absent)}. Labels must run from 0 without a gap.")
    return [names[label] for label in range(len(names))]
