"""What needs observations of a fixed shape either works, or names the adapter to use."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.wrappers import FlattenObservation, TimeAwareObservation
from support import made_up_bank, play
from tianshou.env import ShmemVectorEnv

from apl_agents import for_tianshou
from apl_gym.errors import InputError
from apl_gym.wrappers import DenseState, Shortlist


def bare():
    return gym.make("APL-Custom-v0", data=made_up_bank(), learner="residual", rounds=2)


@pytest.mark.parametrize("wrapper", [FlattenObservation, TimeAwareObservation])
def test_flattening_names_the_shortlist_and_works_on_it(wrapper):
    for env in (bare(), bare().unwrapped, DenseState(bare()), gym.make("APL-Tasks-v0", data=made_up_bank())):
        with pytest.raises(InputError, match="Shortlist"):
            wrapper(env)
    env = wrapper(Shortlist(bare()))
    assert all(obs in env.observation_space for obs, _, _ in play(env, act=lambda _: np.zeros(64)))


def test_time_can_be_added_as_a_key():
    env = TimeAwareObservation(bare(), flatten=False)
    assert [int(obs["time"][0]) for obs, _, _ in play(env) if obs in env.observation_space] == [0, 1, 2]


def test_the_limit_in_the_spec_truncates_nothing():
    env = gym.make(bare().spec)
    env.reset(seed=0)
    assert [env.step(np.ones(120))[2:4] for _ in range(2)] == [(False, False), (True, False)]
    assert gym.make_vec(gym.make("APL-Tasks-v0", data=made_up_bank()).unwrapped.spec, 2).num_envs == 2


def test_shared_memory_names_the_vector_env_that_works():
    with pytest.raises(InputError, match="SubprocVectorEnv"):
        ShmemVectorEnv([lambda: for_tianshou(bare())])
