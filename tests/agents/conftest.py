import gymnasium as gym
import numpy as np
import pytest
import torch
from support import made_up_bank, unit

import apl_gym  # noqa: F401 (registers the ids)
from apl_gym.core.state import State, Task, residuals


@pytest.fixture(autouse=True)
def one_thread():
    """These tensors are tiny, and on a busy machine threads spend their time waiting for each other."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.fixture
def make_env():
    def make(**keywords):
        defaults = {"data": made_up_bank(), "learner": "residual", "self_training": False, "rounds": 3}
        return gym.make("APL-Custom-v0", **defaults | keywords)

    return make


@pytest.fixture
def play():
    """The plain loop. Gives the queries, as rows of the bank."""

    def run(agent, env, seed=0):
        obs, _ = env.reset(seed=seed)
        queries, terminated = [], False
        while not terminated:
            action = agent.compute_action(obs)
            assert env.action_space.contains(action)
            next_obs, reward, terminated, _, info = env.step(action)
            agent.observe(obs, action, reward, next_obs, terminated)
            queries.append(sorted(info["queried"].tolist()))
            obs = next_obs
        return queries

    return run


@pytest.fixture
def scene():
    """A task and a state without an environment. Row i has pool id 2i + 1, so ids are never positions."""

    def make(rows=40, n_classes=4, dim=8, query_size=5, labels=(0, 1, 1), seed=0, task=None, **given):
        rng = np.random.default_rng(seed)
        probabilities = np.asarray(given.pop("probabilities", rng.dirichlet(np.ones(n_classes), rows)), np.float32)
        rows, n_classes = probabilities.shape
        fields = {
            "indices": 2 * np.arange(rows) + 1,
            "features": unit(rng.normal(size=(rows, dim))),
            "probabilities": probabilities,
            "zero_shot": probabilities.copy(),
            "residuals": residuals(probabilities),
            "labelled_indices": 2 * np.arange(len(labels)),
            "labelled_features": unit(rng.normal(size=(len(labels), dim))),
            "labels": np.array(labels, np.int64),
            "round": np.int64(1),
            "query_size": np.int64(query_size),
        }
        facts = {"rounds": 8, "preset": "default", "device": "cpu", "sampling": "multinomial"}
        facts |= {"pool_size": 2 * rows + 1, "n_classes": n_classes, "dim": dim, "query_size": query_size}
        return Task(**facts | {"reward_has_indicator": True} | (task or {})), State(**fields | given)

    return make
