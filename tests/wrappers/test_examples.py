import importlib
import runpy
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from PIL import Image
from scipy.spatial.distance import cdist
from scipy.stats import ttest_rel
from support import made_up_bank, play

from apl_gym.bank.npz import save_bank
from apl_gym.wrappers import Shortlist

ROOT = Path(__file__).parents[2]


@pytest.fixture
def example(monkeypatch):
    """Imports an example."""
    monkeypatch.syspath_prepend(ROOT / "examples")
    return importlib.import_module


@pytest.fixture
def small(tmp_path):
    save_bank(made_up_bank(), tmp_path / "small.npz")
    return str(tmp_path / "small.npz")


def weights(module):
    return torch.nn.utils.parameters_to_vector(module.parameters())


def test_tianshous_ppo_trains_on_the_demo_bank(example, capsys):
    script = example("ppo_tianshou")
    trained = script.main(steps=32).policy
    assert "80 labels: " in capsys.readouterr().out
    assert 0 < (weights(trained) - weights(script.make_ppo(script.make_env("demo")).policy)).abs().max() < 0.01


def test_stable_baselines_sac_trains_on_a_file(example, small, capsys):
    pytest.importorskip("stable_baselines3")
    sac = example("sac_sb3").main(small, steps=110)
    assert "32 labels: " in capsys.readouterr().out
    assert (sac.num_timesteps, sac.logger.name_to_value["train/n_updates"]) == (110, 10)
    assert weights(sac.actor).isfinite().all()


def test_the_curve_is_drawn_from_policies_that_no_longer_explore(example, small, tmp_path):
    script = example("ppo_curve")
    table = script.main(small, steps=16, seeds=2, out=tmp_path / "out")
    env = script.make_env(small)
    untrained = script.play(env, script.make_ppo(env).policy.compute_action, 2)
    assert table.loc["PPO after 0 steps", "all_rounds"] == untrained.mean()
    assert table.loc["random", "over_random"] == table.loc["PPO after 16 steps", "trained_leads"] == 0
    assert Image.open(tmp_path / "out" / "curve.png").size == (900, 340)


def test_the_interval_is_that_of_a_paired_t_test(example):
    ours, theirs = np.random.default_rng(0).normal(size=(2, 9, 8))
    mean, half = example("ppo_curve").lead(ours, theirs)
    expected = ttest_rel(ours.mean(axis=1), theirs.mean(axis=1)).confidence_interval()
    np.testing.assert_allclose([mean - half, mean + half], expected)


@pytest.mark.parametrize("name", ["own_reward", "own_oracle", "own_wrapper", "own_rule"])
def test_a_plugin_example_runs_as_a_script(name, capsys):
    runpy.run_path(str(ROOT / "examples" / f"{name}.py"), run_name="__main__")
    lines = capsys.readouterr().out.splitlines()
    assert [line.partition(":")[0] for line in lines] == ["10 labels", "20 labels", "30 labels"]


def test_the_plugin_examples_work_together_by_name(monkeypatch):
    monkeypatch.chdir(ROOT / "examples")
    plugins = {"reward": "own_reward:WorstClassGain", "oracle": "own_oracle:Hasty", "wrappers": ["own_wrapper:Novelty"]}
    env = gym.make("APL-Custom-v0", data=made_up_bank(noise=0.5), learner="residual", **plugins)
    steps = play(env)
    assert all(obs in env.observation_space for obs, _, _ in steps)
    assert any(reward for _, reward, _ in steps)
    obs, _, info = steps[-1]
    assert 0 < info["wrong_labels"] < 16
    nearest = cdist(obs["features"], obs["labelled_features"], "cosine").min(axis=1)
    np.testing.assert_allclose(obs["novelty"], nearest, atol=1e-5)
    env = Shortlist(env, 16, rules="own_rule:DenseDoubt")
    slots = env.reset(seed=0)[0][:-5].reshape(16, 7)
    doubt, density = (slots[:, env.SLOT_FEATURES.index(name)] for name in ("doubt", "density"))
    assert (np.diff(doubt * density) <= 1e-6).all()
