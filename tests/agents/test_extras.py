"""A key that a wrapper adds to the observation reaches the agent, by every route."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict
from tianshou.data import Collector, VectorReplayBuffer
from tianshou.env import DummyVectorEnv

import apl_agents
from apl_agents.base import as_state
from apl_gym.core.state import Rows


class Costs(gym.ObservationWrapper):
    """Adds each candidate's cost, which follows from its id, and a budget."""

    def __init__(self, env):
        super().__init__(env)
        added = {"cost": Rows(Box(0, np.inf, ())), "budget": Box(0, np.inf, (2,))}
        self.observation_space = Dict({**env.observation_space.spaces, **added})

    def observation(self, observation):
        return observation | {"cost": observation["indices"].astype(np.float32) + 1, "budget": np.ones(2, np.float32)}


class Cheapest(apl_agents.Agent):
    slower_for_larger_queries = True

    def __init__(self, task, seed=None, **settings):
        super().__init__(task, seed, **settings)
        self.shown, self.observed = [], []

    def weights(self, state):
        self.shown.append(state)
        return state.extras["cost"] <= np.sort(state.extras["cost"])[state.query_size - 1]

    def observe(self, obs, action, reward, next_obs, terminated):
        self.observed += [obs, next_obs]


def assert_aligned(states, count):
    assert len(states) == count
    for state in states:
        np.testing.assert_array_equal(state.extras["cost"], state.indices + 1)
        assert state.extras["budget"].tolist() == [1, 1]


@pytest.mark.parametrize("balanced", [False, True], ids=["alone", "pcb"])
@pytest.mark.parametrize("wrap", [lambda env: env, apl_agents.for_tianshou], ids=["dicts", "states"])
def test_extras_reach_weights_and_observe_in_the_plain_loop(make_env, play, wrap, balanced):
    env = wrap(make_env(wrappers=[Costs]))
    agent = Cheapest(env)
    play(apl_agents.PCB(agent) if balanced else agent, env)
    assert_aligned(agent.shown, 3)
    assert_aligned([as_state(obs) for obs in agent.observed], 6)
    assert env.reset()[0] in env.observation_space


@pytest.mark.parametrize("balanced", [False, True], ids=["alone", "pcb"])
def test_extras_reach_the_agent_and_the_buffer_in_a_collector(make_env, balanced):
    agent = Cheapest(make_env())
    envs = DummyVectorEnv([lambda: apl_agents.for_tianshou(make_env(wrappers=[Costs]))] * 2)
    collector = Collector(apl_agents.PCB(agent) if balanced else agent, envs, VectorReplayBuffer(12, 2))
    collector.reset()
    collector.collect(n_episode=2)
    assert_aligned(agent.shown, 6)
    assert_aligned(collector.buffer[:].obs_next, 6)


def test_pcb_cuts_the_candidates_extras_to_its_subsample(scene):
    extras = {"cost": 2 * np.arange(3500) + 2, "budget": np.ones(2)}
    task, state = scene(rows=3500, extras=extras)
    agent = Cheapest(task)
    action = apl_agents.PCB(agent, seed=0).compute_action(state.to_observation())
    assert_aligned(agent.shown, 1)
    assert len(agent.shown[0].indices) == 3000
    assert set(np.flatnonzero(action)) <= set(agent.shown[0].indices[:300])


@pytest.mark.parametrize("wrappers", [[Costs], Costs], ids=["a list", "one"])
def test_check_agent_takes_the_wrappers_that_an_agent_needs(wrappers):
    apl_agents.check_agent(Cheapest, wrappers=wrappers)
