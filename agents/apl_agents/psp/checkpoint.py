"""PSP's file format: safetensors, with a version and the networks' sizes in its metadata."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch
from torch import Tensor

from apl_agents.psp.sac import VectorisedSAC
from apl_gym.errors import InputError

FORMAT, VERSION = "apl-gym psp", 1
ADAM_KEYS = ("step", "exp_avg", "exp_avg_sq")
SHAPING = ("hidden", "rank", "q_critic")
RARELY_SHAPING = {"state": "features", "alignment": "vae"}  # in the metadata only at these values


def save(algorithm: VectorisedSAC, path: str | os.PathLike) -> None:
    tensors = dict(_weights(algorithm))
    for name, network, optimiser in _trained(algorithm):
        states = optimiser.state_dict()["state"]
        for place, (key, parameter) in enumerate(network.named_parameters()):
            unused = {"step": torch.zeros(())} | {moment: torch.zeros_like(parameter) for moment in ADAM_KEYS[1:]}
            tensors |= {f"adam.{name}.{key}.{part}": value for part, value in states.get(place, unused).items()}
    metadata = {"format": FORMAT, "version": str(VERSION), "sizes": json.dumps(_sizes(algorithm))}
    content = safetensors.torch.save({key: value.detach().cpu() for key, value in tensors.items()}, metadata)
    path = Path(path).expanduser()
    partial = Path(f"{path}.partial")  # an interrupted save must not destroy the last one
    try:
        partial.parent.mkdir(parents=True, exist_ok=True)
        partial.write_bytes(content)
        partial.replace(path)
    except OSError as error:
        if partial.is_file():
            partial.unlink()
        raise InputError(f"Cannot save the agent to {path}: {error.strerror}.") from None


def load(algorithm: VectorisedSAC, path: str | os.PathLike) -> None:
    tensors = _read(path, _sizes(algorithm))

    def take(key: str, shape: tuple[int, ...]) -> Tensor:
        if key not in tensors or tensors[key].shape != shape or not tensors[key].isfinite().all():
            raise InputError(f"{path} is damaged: {key} is missing, has the wrong shape or is not finite.")
        return tensors[key]

    # Everything is checked before anything is changed.
    weights = [(weight, take(key, weight.shape)) for key, weight in _weights(algorithm)]
    moments = [
        {
            place: {part: take(f"adam.{name}.{key}.{part}", () if part == "step" else own.shape) for part in ADAM_KEYS}
            for place, (key, own) in enumerate(network.named_parameters())
        }
        for name, network, _ in _trained(algorithm)
    ]
    with torch.no_grad():
        for weight, saved in weights:
            weight.copy_(saved)
    for (_, _, optimiser), state in zip(_trained(algorithm), moments, strict=True):
        optimiser.load_state_dict(optimiser.state_dict() | {"state": state})


def shaping_settings(path: str | os.PathLike) -> dict[str, Any]:
    """The settings that an agent needs, to load this file."""
    with _opened(path) as (_, sizes):
        return {name: sizes[name] for name in (*SHAPING, *RARELY_SHAPING) if name in sizes}


def _read(path: str | os.PathLike, sizes: dict[str, Any]) -> dict[str, Tensor]:
    with _opened(path) as (file, saved_sizes):
        if saved_sizes != sizes:
            raise InputError(f"{path} holds networks for {saved_sizes}, but this agent has {sizes}.")
        # The copies outlive the mapped file.
        return {key: file.get_tensor(key).clone() for key in file.keys()}  # noqa: SIM118 (not iterable)


@contextmanager
def _opened(path: str | os.PathLike) -> Iterator[tuple[Any, dict[str, Any]]]:
    """The file, and the sizes that it states."""
    try:
        with safetensors.safe_open(Path(path).expanduser(), "pt") as file:
            yield file, _stated_sizes(path, file.metadata() or {})
    except (OSError, json.JSONDecodeError, safetensors.SafetensorError) as error:
        raise InputError(f"Cannot read a saved agent from {path}: {error}") from None


def _stated_sizes(path: str | os.PathLike, metadata: dict[str, str]) -> dict[str, Any]:
    if metadata.get("format") != FORMAT:
        raise InputError(f"{path} is a safetensors file, but not a saved psp agent.")
    if metadata.get("version") != str(VERSION):
        raise InputError(f"{path} has format version {metadata.get('version')}; this apl-gym reads {VERSION}.")
    if not isinstance(sizes := json.loads(metadata.get("sizes", "null")), dict):
        raise InputError(f"{path} is damaged: it does not state its networks' sizes.")
    return sizes


def _sizes(algorithm: VectorisedSAC) -> dict[str, Any]:
    task, settings = algorithm.policy.task, algorithm.policy.settings
    shaping = {name: getattr(settings, name) for name in SHAPING}
    shaping |= {name: value for name, value in RARELY_SHAPING.items() if getattr(settings, name) == value}
    return {"n_classes": task.n_classes, "dim": task.dim, **shaping}


def _trained(algorithm: VectorisedSAC) -> list[tuple[str, torch.nn.Module, Any]]:
    trained: list[tuple[str, torch.nn.Module, Any]] = [
        ("actor", algorithm.policy.actor, algorithm.actor_optimiser),
        ("q", algorithm.q, algorithm.q_optimiser),
        ("v", algorithm.v, algorithm.v_optimiser),
    ]
    return trained if algorithm.vae is None else [*trained, ("vae", algorithm.vae, algorithm.vae_optimiser)]


def _weights(algorithm: VectorisedSAC) -> Iterator[tuple[str, Tensor]]:
    for name, network, _ in _trained(algorithm):
        yield from network.named_parameters(name)
    yield from algorithm.target_v.module.named_parameters("target_v")
    yield from algorithm.standardised.named_buffers("rewards")
