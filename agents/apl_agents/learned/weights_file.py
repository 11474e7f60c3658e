"""The policy's file format: safetensors, with a version and the weights' names in its metadata."""

import json
import os
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import safetensors
import safetensors.numpy

from apl_agents.learned.rule import NAMES, STAGES
from apl_gym.errors import InputError

FORMAT, VERSION = "apl-gym learned", 1
SHIPPED = Path(__file__).with_name("shipped.safetensors")
LARGEST_WEIGHT = 1000  # trained ones are near 1


def to_bytes(tables: Mapping[str, np.ndarray], command: str) -> bytes:
    """`tables` has `weights`, and whatever else training needs to go on. `command` is the one that made them."""
    metadata = {"format": FORMAT, "version": str(VERSION), "names": json.dumps(NAMES), "command": command}
    return safetensors.numpy.save(dict(tables), metadata)


def read(path: str | os.PathLike, key: str = "weights") -> np.ndarray:
    try:
        with safetensors.safe_open(os.path.expanduser(path), "pt") as file:  # noqa: PTH111 (Path's can raise)
            metadata = file.metadata() or {}
            if metadata.get("format") != FORMAT:
                raise InputError(f"{path} is a safetensors file, but not the weights of a `learned` agent.")
            if metadata.get("version") != str(VERSION):
                raise InputError(f"{path} has format version {metadata.get('version')}; this apl-gym reads {VERSION}.")
            if file.get_slice(key).get_shape() != [len(STAGES), len(NAMES)]:
                raise InputError(f"{path} is damaged: {key} has the wrong shape.")
            table = file.get_tensor(key).float().numpy().copy()
    except (OSError, safetensors.SafetensorError) as error:
        hint = " Name the agent.safetensors in that folder." if os.path.isdir(path) else ""  # noqa: PTH112
        raise InputError(f"Cannot read a `learned` agent's weights from {path}: {error}.{hint}") from None
    if not (abs(table) <= LARGEST_WEIGHT).all():
        raise InputError(f"{path} is damaged: {key} holds a number that is not finite, or beyond ±{LARGEST_WEIGHT}.")
    return table
