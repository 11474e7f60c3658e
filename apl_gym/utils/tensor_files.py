"""Safetensors files that state their format and its version."""

import contextlib
import json
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import safetensors.torch
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from apl_gym.errors import InputError
from apl_gym.utils.files import absolute, atomic_write


@dataclass(frozen=True)
class TensorFormat:
    """One kind of safetensors file.

    Attributes:
        name: The `format` entry of the metadata.
        version: The version that is written, and the only one that is read.
        description: What the file holds, for messages, such as "a saved psp agent".
        as_json: Whether the metadata, with the version, is stored as one JSON object under the key `name`.
            Its values may then be any JSON; otherwise they must be strings.
    """

    name: str
    version: int
    description: str
    as_json: bool = False


def save_tensors(
    path: str | os.PathLike[str],
    file_format: TensorFormat,
    tensors: Mapping[str, Tensor | np.ndarray],
    metadata: Mapping[str, Any] | None = None,
) -> None:
    """Write tensors from any device, or arrays, atomically. Missing folders are created.

    Raises:
        InputError: If the file cannot be written.
    """
    if file_format.as_json:
        stored = {file_format.name: json.dumps({"version": file_format.version, **(metadata or {})})}
    else:
        stored = {"format": file_format.name, "version": str(file_format.version), **(metadata or {})}
    copies = {name: _contiguous_copy(tensor) for name, tensor in tensors.items()}
    atomic_write(absolute(path), safetensors.torch.save(copies, stored))


def load_tensors(path: str | os.PathLike[str], file_format: TensorFormat) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """Read a file that `save_tensors` wrote.

    Returns:
        The tensors, on the CPU and independent of the file, and the metadata without the format and version.

    Raises:
        InputError: If the file cannot be read, or has another format or version.
    """
    with _open(path, file_format) as (file, metadata):
        return {name: file.get_tensor(name).clone() for name in file.keys()}, metadata  # noqa: SIM118 (not a dict)


def load_metadata(path: str | os.PathLike[str], file_format: TensorFormat) -> dict[str, Any]:
    """Read only the metadata, with the checks of `load_tensors`."""
    with _open(path, file_format) as (_, metadata):
        return metadata


def has_format(path: str | os.PathLike[str], file_format: TensorFormat) -> bool:
    """Say whether a file can be read, and is of this format and version."""
    try:
        load_metadata(path, file_format)
    except InputError:
        return False
    return True


def _contiguous_copy(tensor: Tensor | np.ndarray) -> Tensor:
    """Safetensors refuses tensors that are strided or share memory."""
    if isinstance(tensor, np.ndarray):
        return torch.from_numpy(np.array(tensor, order="C"))
    return tensor.detach().cpu().clone(memory_format=torch.contiguous_format)


@contextlib.contextmanager
def _open(path: str | os.PathLike[str], file_format: TensorFormat) -> Iterator[tuple[Any, dict[str, Any]]]:
    try:
        with safe_open(absolute(path), "pt") as file:
            yield file, _check_metadata(path, file_format, file.metadata() or {})
    except (OSError, SafetensorError, json.JSONDecodeError) as error:
        hint = " That is a folder: name the .safetensors file in it." if os.path.isdir(absolute(path)) else ""  # noqa: PTH112 (never raises)
        raise InputError(f"Cannot read {file_format.description} from {path}: {error}.{hint}") from None


def _check_metadata(path: str | os.PathLike[str], file_format: TensorFormat, stored: dict[str, str]) -> dict[str, Any]:
    if file_format.as_json:
        metadata = json.loads(stored.get(file_format.name, "null"))
    else:
        metadata = stored if stored.pop("format", None) == file_format.name else None
    if not isinstance(metadata, dict):
        raise InputError(f"{path} is a safetensors file, but not {file_format.description}.")
    if (version := str(metadata.pop("version", None))) != str(file_format.version):
        advice = " It needs a later apl-gym." if version.isdecimal() and float(version) > file_format.version else ""
        raise InputError(f"{path} has format version {version}; this apl-gym reads {file_format.version}.{advice}")
    return metadata
