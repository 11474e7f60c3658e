"""What holds for every wrapper, over the env and over the task sampler."""

import dataclasses
import pickle
import warnings
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.error import ResetNeeded
from gymnasium.utils.env_checker import check_env, data_equivalence
from support import made_up_bank, made_up_env, play

from apl_gym.errors import InputError
from apl_gym.wrappers import DenseState, Shortlist, TaskSampler

WRAPPERS = {
    "shortlist": partial(Shortlist, size=16, rules=["coverage", "margin", "random"]),
    "dense": DenseState,
    "dense, padded": partial(DenseState, padded=True),
}


@pytest.fixture(params=WRAPPERS)
def wrap(request):
    return WRAPPERS[request.param]


@pytest.fixture(params=["env", "task sampler"])
def env(request, wrap):
    if request.param == "env":
        return wrap(gym.make("APL-Custom-v0", data=made_up_bank(), learner="residual", rounds=3))
    return wrap(TaskSampler([made_up_bank(), made_up_bank(n_classes=7, dim=24)], tasks={"classes": (2, 7)}))


def ramp(env):
    return lambda _: np.linspace(0.1, 1, env.action_space.shape[0])


def test_the_checker_only_remarks_that_it_is_wrapped(env):
    with warnings.catch_warnings(record=True) as remarks:
        warnings.simplefilter("always")
        check_env(env, skip_render_check=True)
    assert all("different from the unwrapped" in str(remark.message) for remark in remarks)


def test_every_observation_is_in_the_space_the_last_one_too(env):
    for seed in range(4):
        assert all(obs in env.observation_space for obs, _, _ in play(env, seed, ramp(env)))


def test_a_pickle_made_midway_goes_on_alike(env):
    env.reset(seed=0)
    env.step(action := np.ones(env.action_space.shape))
    twin = pickle.loads(pickle.dumps(env))
    assert data_equivalence(twin.step(action), env.step(action), exact=True)


def test_the_spec_makes_it_again(wrap):
    env = wrap(gym.make("APL-Custom-v0", data=made_up_bank(), learner="residual", rounds=2))
    again = gym.make(env.spec)
    assert data_equivalence(play(again, 1, ramp(env)), play(env, 1, ramp(env)), exact=True)


def test_held_out_data_and_unpaid_labels_change_nothing(wrap):
    def episode(bank):
        env = wrap(made_up_env(bank))
        steps = play(env, 0, ramp(env))
        return [step[:2] for step in steps], [step[2]["accuracy"] for step in steps], env.unwrapped.labelled_rows

    bank = made_up_bank(noise=0.5)
    seen, accuracies, paid = episode(bank)
    labels = (bank.pool_labels + np.random.default_rng(1).integers(1, 4, 120)) % 4
    labels[paid] = bank.pool_labels[paid]
    other = dataclasses.replace(bank, pool_labels=labels, test=-bank.test, val=-bank.val)
    again, other_accuracies, _ = episode(other)
    assert data_equivalence(seen, again, exact=True)
    assert accuracies != other_accuracies
    labels[paid[0]] ^= 1
    assert not data_equivalence(seen, episode(other)[0], exact=True)


@pytest.mark.parametrize("keywords", [{"shots": "all"}, {"shots": 2, "rounds": 0}], ids=str)
def test_an_episode_that_is_over_at_reset_has_an_observation_and_no_step(wrap, keywords):
    env = wrap(made_up_env(**keywords))
    for _ in range(2):  # before the reset, and after it
        with pytest.raises(ResetNeeded):
            env.step(np.ones(env.action_space.shape))
        assert env.reset(seed=0)[0] in env.observation_space


def test_a_pool_that_runs_out_is_labelled_whole(wrap):
    env = wrap(made_up_env(made_up_bank(per_class=3), query_size=5, rounds=8))
    steps = play(env, 0, ramp(env))
    assert [info["labels_used"] for _, _, info in steps] == [0, 5, 10, 12]
    assert steps[-1][0] in env.observation_space


@pytest.mark.parametrize("inner", [lambda: gym.make("CartPole-v1"), lambda: Shortlist(made_up_env()), str])
def test_another_kind_of_env_is_refused(wrap, inner):
    with pytest.raises(InputError, match="needs one apl-gym environment"):
        wrap(inner())
