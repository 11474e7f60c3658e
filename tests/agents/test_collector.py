import pickle
from pathlib import Path

import numpy as np
import pytest
import torch
from support import distinct_agents
from tianshou.algorithm.algorithm_base import Policy
from tianshou.data import Batch, Collector, VectorReplayBuffer
from tianshou.env import DummyVectorEnv
from tianshou.trainer import OffPolicyTrainerParams
from tianshou.utils.torch_utils import policy_within_training_step

import apl_agents
from apl_gym.errors import InputError

NAMES = [name + suffix for name in [*distinct_agents(), "own_agent:Disagreement"] for suffix in ("", "_pcb")]


@pytest.fixture
def collector(make_env):
    def make(agent, wrap=apl_agents.for_tianshou, **keywords):
        envs = DummyVectorEnv([lambda: wrap(make_env(**keywords))] * 3)
        envs.seed(0)
        collector = Collector(agent, envs, VectorReplayBuffer(60, 3), raise_on_nan_in_buffer=True)
        collector.reset()
        return collector

    return make


@pytest.mark.parametrize("name", NAMES)
def test_every_agent_fills_a_buffer_from_several_envs(make_env, collector, name, monkeypatch):
    monkeypatch.chdir(Path(__file__).parents[2] / "examples")
    agent = apl_agents.make(name, make_env(), seed=0, **({"steps": 2} if name.startswith("gcnal") else {}))
    assert isinstance(agent, Policy)
    collecting = collector(agent)
    assert collecting.collect(n_episode=4).lens.tolist() == [3] * 4
    steps = collecting.buffer[:]
    assert sorted({len(state.indices) for state in steps.obs}) == [112, 116, 120]
    for state, action, next_state in zip(steps.obs, steps.act, steps.obs_next, strict=True):
        assert set(next_state.labelled_indices[-4:]) <= set(np.flatnonzero(action)) <= set(state.indices)


def test_a_packed_observation_lies_in_its_space_and_survives_a_trip_between_processes(make_env):
    env = apl_agents.for_tianshou(apl_agents.for_tianshou(make_env()))
    state, _ = env.reset(seed=0)
    assert pickle.loads(pickle.dumps(state)) in env.observation_space
    assert env.observation_space.sample() in env.observation_space
    assert state.to_observation() not in env.observation_space


def test_an_unwrapped_env_names_the_wrapper(make_env, collector):
    with pytest.raises(InputError, match="for_tianshou"):
        collector(apl_agents.make("random", make_env()), wrap=lambda env: env).collect(n_step=3)


@pytest.mark.parametrize("name", ["entropy", "psp", "psp_pcb"])
def test_info_is_never_read(scene, name):
    task, state = scene()
    batch = Batch(obs=np.array([state]))  # reading `info` would raise
    assert apl_agents.make(name, task)(batch).act.shape == (1, task.pool_size)


@pytest.mark.parametrize("name", ["psp", "psp_pcb"])
def test_tianshous_trainer_trains_psp(make_env, collector, name):
    agent = apl_agents.make(name, make_env(), seed=0, hidden=16)
    psp = getattr(agent, "base", agent)
    before = torch.nn.utils.parameters_to_vector(agent.parameters())
    params = OffPolicyTrainerParams(
        training_collector=collector(agent),
        max_epochs=1,
        epoch_num_steps=9,
        collection_step_num_env_steps=3,
        batch_size=2,
        verbose=False,
        show_progress=False,
    )
    assert psp.algorithm.run_training(params).update_step == 3
    assert not torch.equal(before, torch.nn.utils.parameters_to_vector(agent.parameters()))


def test_the_update_takes_pcbs_proposal_and_its_reward_but_a_random_warm_up_as_it_is(make_env, collector, monkeypatch):
    agent = apl_agents.make("psp_pcb", make_env(), seed=0, hidden=16)
    collecting = collector(agent, residual={"ridge": 50.0})
    collecting.collect(n_step=3, random=True)
    collecting.collect(n_step=6)
    steps, given = collecting.buffer[:], []
    monkeypatch.setattr(
        type(agent.base.algorithm), "step", lambda _, *transition: given.append(transition) or [0, 0, 0]
    )
    with policy_within_training_step(agent.base):
        agent.base.algorithm.update(collecting.buffer, sample_size=0)
    assert len(given) == 9
    assert steps.rew.any()
    for step, (state, action, reward, next_state) in zip(steps, given, strict=True):
        assert np.count_nonzero(action) == (120 if state.round == 0 else len(state.indices))
        assert (next_state is None) == (state.round == 2)
        scale = 1 if state.round == 0 else step.policy.reward_scale
        assert reward == pytest.approx(step.rew * scale)
        assert state.round == 0 or scale > 5
