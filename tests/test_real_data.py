"""Checks against reference figures on real embeddings."""

import gymnasium as gym
import pytest
from gymnasium.utils.env_checker import check_env
from support import play

import apl_gym  # noqa: F401


@pytest.mark.parametrize(("name", "expected"), [("dtd-72px", 46.7), ("eurosat-20pct", 43.1), ("flowers102", 85.6)])
def test_zero_shot_matches_the_reference(shared_data, name, expected):
    env = gym.make("APL-Custom-v0", data=shared_data / f"{name}.npz", learner="residual")
    assert 100 * env.reset(seed=0)[1]["accuracy"] == pytest.approx(expected, abs=0.1)


def test_the_demo_needs_nothing_and_is_large_enough():
    env = gym.make("APL-Demo-v0", learner="residual")
    check_env(env.unwrapped)
    bank = env.unwrapped.bank
    assert (len(bank.pool), len(bank.val), len(bank.test)) == (1000, 250, 750)
    assert play(env)[-1][2]["labels_used"] == 80


def test_the_demos_class_embeddings_are_the_towers(siglip):
    plain = gym.make("APL-Demo-v0").unwrapped
    context = plain.learner.first_context(plain.np_random)
    cosines = (plain.learner.layout.classifier(context).weights.cpu().numpy() * plain.bank.text).sum(axis=1)
    assert cosines.min() / plain.bank.logit_scale > 0.995


def test_the_demos_classes_have_descriptions(clip):
    described = gym.make("APL-DemoCLIP-v0", learner="residual", descriptions="builtin")
    assert described.reset(seed=0)[1]["accuracy"] > 0.5
