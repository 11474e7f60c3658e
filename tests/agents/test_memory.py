"""The causes of growing memory: cycles that wait for the garbage collector, copies in a buffer, and kernel caches."""

import copy
import gc
import os
import subprocess
import sys
import weakref

import numpy as np
import pytest
from support import distinct_agents, made_up_bank, made_up_env
from tianshou.utils.torch_utils import policy_within_training_step

import apl_agents
from apl_gym.utils.devices import ONEDNN


def play(agent, env, seed=0):
    obs, terminated = env.reset(seed=seed)[0], False
    while not terminated:
        after, reward, terminated, _, _ = env.step(action := agent.compute_action(obs))
        agent.observe(obs, action, reward, after, terminated)
        obs = after


def left_in_cycles(work):
    """Name the classes of ours, and the tensors, that only the garbage collector would free after `work`."""
    work()  # imports and caches
    gc.collect()
    gc.set_debug(gc.DEBUG_SAVEALL)
    try:
        work()
        gc.collect()
        kinds = {f"{type(each).__module__}.{type(each).__name__}" for each in gc.garbage}
    finally:
        gc.set_debug(0)
        gc.garbage.clear()
    return {kind for kind in kinds if kind.startswith(("apl_", "torch.Tensor", "torch.nn"))}


def test_an_agent_is_freed_as_soon_as_it_is_dropped():
    env = made_up_env(rounds=2)

    def work():
        for name in [*distinct_agents(), "psp_pcb"]:
            settings = {"psp": {"hidden": 16}, "gcnal": {"steps": 2}}.get(name.removesuffix("_pcb"), {})
            play(apl_agents.make(name, env, 0, **settings), env)

    assert not left_in_cycles(work)


def test_an_environment_its_episodes_and_its_learner_are_freed_as_soon_as_they_are_dropped(tiny_clip):
    bank = made_up_bank(per_class=6, backbone=tiny_clip, template=None)

    def work():
        for keywords in (
            {"learner": "residual", "training": "joapr", "residual": {"steps": 2}},
            *({"learner": name} for name in ("residual", "transductive")),
            *({"learner": name, "prompt": {"steps": 1}} for name in ("coop", "cocoop", "upl", "distilled")),
        ):
            env = made_up_env(bank, rounds=1, self_training=True, **keywords)
            play(apl_agents.make("random", env, 0), env)

    assert not left_in_cycles(work)


def test_psps_algorithm_keeps_its_agent_and_trains_only_that_one():
    env = made_up_env(rounds=2)
    agent = apl_agents.make("psp", env, 0, hidden=16)
    twin, algorithm, alive = copy.deepcopy(agent), agent.algorithm, weakref.ref(agent)
    play(agent, env)
    assert algorithm.pop_losses()
    assert not agent.pop_metrics()
    assert not twin.algorithm.q.last.weight.equal(algorithm.q.last.weight)
    assert "policy.actor.last.weight" in algorithm.state_dict()
    agent.algorithm.eval().note = "kept"
    assert (agent.algorithm.training, agent.algorithm.note, twin.algorithm.training) == (False, "kept", True)
    del agent
    with policy_within_training_step(algorithm.policy):
        assert alive().is_within_training_step
    del algorithm
    assert alive() is None


def test_the_replay_holds_each_embedding_once_and_forgets_those_that_it_has_dropped():
    first, second = (made_up_env(made_up_bank(dim=512, seed=seed), rounds=3) for seed in range(2))
    agent = apl_agents.make("psp", first, 0, hidden=16, replay_size=6, buffer_threshold=5, updates_per_round=1)
    sizes = []
    for seed, env in enumerate([first, first, second, second]):
        play(agent, env, seed)
        sizes.append(agent.replay.nbytes / (first.unwrapped.task.pool_size * 512 * 2))
    np.testing.assert_allclose(sizes, [1.1, 1.2, 2.2, 1.2], atol=0.1)


@pytest.mark.skipif(not ONEDNN, reason="only oneDNN keeps a kernel for each shape")
def test_onednn_keeps_a_bounded_number_of_kernels():
    code = """
import apl_gym, torch
from apl_gym.utils.devices import onednn_linear

for rows in [*range(2, 200), 199, 2]:
    with torch.backends.mkldnn.verbose(torch.backends.mkldnn.VERBOSE_ON_CREATION):
        onednn_linear(torch.ones(rows, 7), torch.ones(5, 7))
"""
    plain = {name: value for name, value in os.environ.items() if not name.endswith("CACHE_CAPACITY")}
    log = subprocess.run([sys.executable, "-c", code], env=plain, capture_output=True, text=True, check=True).stdout
    built = [line for line in log.splitlines() if "create:cache_miss" in line and "reorder" not in line]
    assert len(built) == 198 + 1  # the latest shape was still there, and the first had to be built again
