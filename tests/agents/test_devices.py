"""Agents work on the task's device. Without a GPU, a stand-in that is as strict as one takes its place."""

import dataclasses
import sys

import numpy as np
import pytest
from stand_in_device import ELSEWHERE, GPUS, StandIn

import apl_agents
from apl_agents.registry import AGENTS


def actions(name, task, state, folder, /, **more):
    settings = {"psp": {"hidden": 8}, "gcnal": {"steps": 2}}.get(name.removesuffix("_pcb"), {}) | more
    agent = apl_agents.make(name, task, seed=0, **settings)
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
VARIANTS = [
    ("psp", {"alignment": "vae", "state": "features"}),
    ("psp", {"alignment": "id"}),
    ("gcnal", {"pick": "uncertain"}),
]


@pytest.mark.parametrize(("name", "settings"), [(name, {}) for name in NAMES] + VARIANTS, ids=str)
def test_on_a_stand_in_device_the_actions_are_those_on_the_cpu(scene, name, settings, tmp_path, monkeypatch):
    monkeypatch.setattr(sys.modules["torch.optim.adam"], "_device_dtype_check_for_fused", lambda _: None)
    task, state = scene()
    with StandIn() as device:
        found = actions(name, dataclasses.replace(task, device=ELSEWHERE.type), state, tmp_path, **settings)
    assert device.operations > 0
    np.testing.assert_allclose(found, actions(name, task, state, tmp_path, **settings), rtol=1e-4)


@pytest.mark.parametrize("gpu", GPUS)
@pytest.mark.parametrize("name", NAMES)
def test_on_a_gpu_the_actions_are_those_on_the_cpu(scene, name, gpu, tmp_path):
    task, state = scene()
    found, again = (actions(name, dataclasses.replace(task, device=gpu), state, tmp_path) for _ in range(2))
    np.testing.assert_allclose(found, actions(name, task, state, tmp_path), rtol=1e-2)
    assert gpu != "cuda" or np.array_equal(found, again)
