"""Agents work on the task's device. Without a GPU, a stand-in that is as strict as one takes its place."""

import dataclasses
import sys

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

import apl_agents
from apl_agents.registry import AGENTS

ELSEWHERE = torch.device("meta")


class Remote(torch.Tensor):
    """Claims to lie on another device, and so refuses `.numpy()`, but holds real numbers."""

    def __new__(cls, held):
        tensor = cls._make_wrapper_subclass(cls, held.shape, held.stride(), dtype=held.dtype, device=ELSEWHERE)
        tensor.held = held
        return tensor

    @classmethod
    def __torch_dispatch__(cls, *_):
        return NotImplemented


class StandIn(TorchDispatchMode):
    operations = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        is_remote = any(isinstance(tensor, Remote) for tensor in tensors)
        self.operations += is_remote
        if is_remote and function is not torch.ops.aten.copy_.default:
            assert all(isinstance(tensor, Remote) or tensor.ndim == 0 for tensor in tensors), (
                f"{function} mixes devices"
            )
        held_args, held_kwargs = tree_map_only(Remote, lambda tensor: tensor.held, (args, kwargs or {}))
        if held_kwargs.get("device") is not None:
            is_remote, held_kwargs["device"] = held_kwargs["device"] == ELSEWHERE, torch.device("cpu")
        result = function(*held_args, **held_kwargs)
        if held_args and result is held_args[0]:  # in place
            return args[0]
        return tree_map_only(torch.Tensor, Remote, result) if is_remote else result


def actions(name, task, state, folder):
    agent = apl_agents.make(name, task, seed=0, **({"hidden": 8} if name.startswith("psp") else {}))
    taken = []
    for step in range(3):
        taken.append(agent.compute_action(state))
        agent.observe(state, taken[-1], -step, state, step == 1)
    if name == "psp":
        assert {weight.device.type for weight in agent.algorithm.parameters()} == {task.device}
        agent.save(folder / "psp")
        agent.load(folder / "psp")
        agent.observe(state, taken[-1], -1.0, state, False)
    return [*taken, agent.compute_action(state)]


NAMES = [name for name in AGENTS if name != "random"] + ["psp_pcb"]


@pytest.mark.parametrize("name", NAMES)
def test_on_a_stand_in_device_the_actions_are_those_on_the_cpu(scene, name, tmp_path, monkeypatch):
    monkeypatch.setattr(sys.modules["torch.optim.adam"], "_device_dtype_check_for_fused", lambda _: None)
    task, state = scene()
    with StandIn() as device:
        found = actions(name, dataclasses.replace(task, device=ELSEWHERE.type), state, tmp_path)
    assert device.operations > 0
    np.testing.assert_allclose(found, actions(name, task, state, tmp_path), rtol=1e-4)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")
@pytest.mark.parametrize("name", NAMES)
def test_on_a_gpu_the_actions_are_those_on_the_cpu(scene, name, tmp_path):
    task, state = scene()
    found = actions(name, dataclasses.replace(task, device="cuda"), state, tmp_path)
    np.testing.assert_allclose(found, actions(name, task, state, tmp_path), rtol=1e-2)
