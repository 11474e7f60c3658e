"""PSP's checkpoint: a safetensors file of the networks and Adam's state, with the networks' sizes as metadata."""

import dataclasses
import json
import os
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from apl_agents.psp.sac import VectorisedSAC
from apl_gym.errors import InputError
from apl_gym.utils.tensor_files import TensorFormat, load_metadata, load_tensors, save_tensors

FORMAT = TensorFormat("apl-gym psp", 1, "a saved psp agent")
ADAM_KEYS = ("step", "exp_avg", "exp_avg_sq")
NETWORK_SETTINGS = ("hidden", "rank", "q_critic")
OPTIONAL_NETWORK_SETTINGS = {"state": ("features", "statistics"), "alignment": ("vae",)}  # stated only at these values


def save(algorithm: VectorisedSAC, path: str | os.PathLike) -> None:
    """Write a checkpoint, atomically."""
    tensors = dict(_named_weights(algorithm))
    for name, network, optimiser in _trained_networks(algorithm):
        states = optimiser.state_dict()["state"]
        for index, (key, parameter) in enumerate(network.named_parameters()):
            unused = {"step": torch.zeros(())} | {moment: torch.zeros_like(parameter) for moment in ADAM_KEYS[1:]}
            tensors |= {f"adam.{name}.{key}.{part}": value for part, value in states.get(index, unused).items()}
    save_tensors(path, FORMAT, tensors, {"sizes": json.dumps(_sizes(algorithm))})


def load(algorithm: VectorisedSAC, path: str | os.PathLike) -> None:
    """Restore a checkpoint into an algorithm whose networks have the same sizes."""
    tensors, metadata = load_tensors(path, FORMAT)
    if (saved_sizes := _stated_sizes(path, metadata)) != (sizes := _sizes(algorithm)):
        raise InputError(f"{path} holds networks for {saved_sizes}, but this agent has {sizes}.")

    def take(key: str, shape: tuple[int, ...]) -> Tensor:
        if key not in tensors or tensors[key].shape != shape or not tensors[key].isfinite().all():
            raise InputError(f"{path} is damaged: {key} is missing, has the wrong shape or is not finite.")
        return tensors[key]

    # Everything is checked before anything is changed.
    weights = [(weight, take(key, weight.shape)) for key, weight in _named_weights(algorithm)]
    moments = [
        {
            index: {part: take(f"adam.{name}.{key}.{part}", () if part == "step" else own.shape) for part in ADAM_KEYS}
            for index, (key, own) in enumerate(network.named_parameters())
        }
        for name, network, _ in _trained_networks(algorithm)
    ]
    with torch.no_grad():
        for weight, saved in weights:
            weight.copy_(saved)
    for (_, _, optimiser), state in zip(_trained_networks(algorithm), moments, strict=True):
        optimiser.load_state_dict(optimiser.state_dict() | {"state": state})


def network_settings(path: str | os.PathLike) -> dict[str, Any]:
    """Read the settings that an agent must have in order to load a checkpoint."""
    sizes = _stated_sizes(path, load_metadata(path, FORMAT))
    return {name: sizes[name] for name in (*NETWORK_SETTINGS, *OPTIONAL_NETWORK_SETTINGS) if name in sizes}


def _stated_sizes(path: str | os.PathLike, metadata: dict[str, str]) -> dict[str, Any]:
    try:
        sizes = json.loads(metadata.get("sizes", "null"))
    except json.JSONDecodeError as error:
        raise InputError(f"Cannot read the networks' sizes from {path}: {error}") from None
    if not isinstance(sizes, dict):
        raise InputError(f"{path} is damaged: it does not state its networks' sizes.")
    return sizes


def _sizes(algorithm: VectorisedSAC) -> dict[str, Any]:
    task, settings = algorithm.policy.task, dataclasses.asdict(algorithm.policy.settings)
    stated = {name: settings[name] for name in NETWORK_SETTINGS}
    stated |= {name: settings[name] for name, values in OPTIONAL_NETWORK_SETTINGS.items() if settings[name] in values}
    return stated if settings["state"] == "statistics" else {"n_classes": task.n_classes, "dim": task.dim, **stated}


def _trained_networks(algorithm: VectorisedSAC) -> list[tuple[str, torch.nn.Module, Any]]:
    trained: list[tuple[str, torch.nn.Module, Any]] = [
        ("actor", algorithm.policy.actor, algorithm.actor_optimiser),
        ("q", algorithm.q, algorithm.q_optimiser),
        ("v", algorithm.v, algorithm.v_optimiser),
    ]
    return trained if algorithm.vae is None else [*trained, ("vae", algorithm.vae, algorithm.vae_optimiser)]


def _named_weights(algorithm: VectorisedSAC) -> Iterator[tuple[str, Tensor]]:
    for name, network, _ in _trained_networks(algorithm):
        yield from network.named_parameters(name)
    yield from algorithm.target_v.module.named_parameters("target_v")
    yield from algorithm.standardised.named_buffers("rewards")
