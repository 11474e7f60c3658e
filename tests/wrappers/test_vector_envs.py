"""Vector envs play what single envs play, and their workers share the bank."""

import contextlib
import dataclasses
import multiprocessing
import re
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.utils.env_checker import data_equivalence
from gymnasium.vector.utils import iterate
from support import made_up_bank, made_up_env, play

from apl_gym.bank import memmap
from apl_gym.bank.npz import load_bank, save_bank
from apl_gym.wrappers import DenseState, Shortlist, TaskSampler


@pytest.fixture(scope="module", autouse=True)
def torch_is_imported_once_for_all_workers():
    multiprocessing.set_forkserver_preload(["apl_gym.wrappers"])


@pytest.fixture(scope="module")
def large():
    """A bank with 17 MB in its pool."""
    pool = np.random.default_rng(1).standard_normal((8400, 512), np.float32)
    return made_up_bank(dim=512, views=0, pool=pool, pool_labels=np.arange(8400) % 4)


def vector_env(mode, wrappers, **keywords):
    options = {"context": "forkserver", "shared_memory": wrappers == [Shortlist]} if mode == "async" else {}
    return contextlib.closing(gym.make_vec("apl_gym:APL-Custom-v0", 2, mode, options, wrappers, **keywords))


def assert_plays_like(envs, single, steps):
    """Also across the automatic reset, which takes a step of its own."""
    action = np.linspace(0.1, 1, single.action_space.shape[0], dtype=np.float32)
    found, expected, ended = envs.reset(seed=7)[0], single.reset(seed=8)[0], False
    for _ in range(steps):
        assert data_equivalence(np.asarray(_main_part(envs, found)), np.asarray(_main_part(None, expected)))
        found, rewards, *_ = envs.step(np.stack([action, action]))
        expected, reward, ended = (single.reset()[0], 0, False) if ended else single.step(action)[:3]
        assert rewards[1] == pytest.approx(reward, abs=1e-4)


def _main_part(envs, obs):
    obs = obs if envs is None else list(iterate(envs.observation_space, obs))[1]
    return obs["residuals"] if isinstance(obs, dict) else obs


@pytest.mark.parametrize("mode", ["sync", "async"])
@pytest.mark.parametrize("wrappers", [[], [Shortlist], [DenseState]], ids=["bare", "shortlist", "dense"])
def test_make_vec_plays_what_a_single_env_plays(mode, wrappers):
    single = made_up_env(rounds=2)
    with vector_env(mode, wrappers, data=made_up_bank(), learner="residual", rounds=2) as envs:
        assert_plays_like(envs, wrappers[0](single) if wrappers else single, 6)


def test_workers_draw_tasks_under_a_shortlist():
    banks = [made_up_bank(), made_up_bank(n_classes=7, dim=24)]

    def make():
        return Shortlist(TaskSampler(banks, tasks={"classes": (2, 7), "rounds": (1, 2)}))

    with contextlib.closing(gym.vector.AsyncVectorEnv([make, make], context="forkserver")) as envs:
        assert_plays_like(envs, make(), 8)


def shared_files(pid, size):
    """The inodes of the files of which the process has `size` bytes in memory, together with another process."""
    pattern = r"^\S+ (?:r.-s|rw-p) \S+ \S+ ([1-9]\d*).*?Shared_Clean: +(\d+) kB\nShared_Dirty: +(\d+) kB"
    found = re.findall(pattern, Path(f"/proc/{pid}/smaps").read_text(), re.M | re.S)
    return {inode for inode, clean, dirty in found if 1024 * (int(clean) + int(dirty)) >= size}


@pytest.mark.skipif(not Path("/proc/self/smaps").exists(), reason="needs Linux's /proc")
@pytest.mark.parametrize("form", ["in memory", "file", "cached"])
def test_workers_read_the_same_pages(form, large, tmp_path):
    save_bank(large, file := tmp_path / "large.npz")
    data = large if form == "in memory" else file if form == "file" else load_bank(file)
    with vector_env("async", [Shortlist], data=data, learner="residual", max_candidates=50) as envs:
        assert_plays_like(envs, Shortlist(made_up_env(data, rounds=8, max_candidates=50)), 2)
        first, second = (shared_files(process.pid, large.pool.nbytes) for process in envs.processes)
    assert len(first & second) == 1


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_an_env_that_reads_the_banks_own_array_plays_the_same_bits(dtype, monkeypatch):
    bank = made_up_bank(views=3)
    views = (3 * bank.pool_views).astype(dtype)[:, :2]
    views.flags.writeable = False
    bank = dataclasses.replace(bank, pool=(2 * bank.pool).astype(dtype), pool_views=views)
    expected = play(made_up_env(bank, query_size=50))
    monkeypatch.setattr(memmap, "MAP_ABOVE_BYTES", 0)
    monkeypatch.setattr("apl_gym.core.pool._PIECE_VALUES", 100)
    env = made_up_env(bank, query_size=50)
    assert data_equivalence(play(env), expected, exact=True)
    bank.pool[...] *= -1  # with a copy, the env would not notice
    np.testing.assert_array_equal(env.reset(seed=0)[0]["features"], -expected[0][0]["features"])
