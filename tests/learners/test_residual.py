import numpy as np
import pytest
import torch
from scipy.special import softmax
from support import made_up_bank, made_up_env, play, unit

from apl_gym import vectors
from apl_gym.learners import residual


@pytest.mark.parametrize("count", [1, 10, 16, 100])  # on both sides of D = 16
def test_the_logits_are_weighted_ridge_regression_on_the_zero_shot_error(count, monkeypatch):
    monkeypatch.setattr(residual, "_GRAM_BLOCK", 6)
    bank = made_up_bank()
    env = made_up_env(bank)
    obs, _ = env.reset(seed=0)
    rng = np.random.default_rng(0)
    targets, weights = rng.dirichlet(np.ones(4), count), rng.uniform(0.1, 2, count)
    env.learner.fit(np.arange(count), torch.tensor(targets).float(), torch.tensor(weights).float())

    def parts(features):
        return unit(features - bank.pool.mean(axis=0)), 0.3 * softmax(bank.logit_scale * features @ bank.text.T, axis=1)

    inputs, prior = parts(obs["features"][:count])
    roots = np.sqrt(weights)[:, None]
    coefficients = np.linalg.lstsq(
        np.vstack([roots * inputs, np.sqrt(0.5) * np.eye(16)]),
        np.vstack([roots * (targets - prior), np.zeros((16, 4))]),
    )[0]
    inputs, prior = parts(bank.test)
    np.testing.assert_allclose(
        env.learner.logits(torch.tensor(bank.test)), 15 * (prior + inputs @ coefficients), atol=1e-3
    )


def test_a_pool_of_identical_images_gives_finite_probabilities():
    bank = made_up_bank(views=0, pool=np.tile(unit(np.ones(16)), (120, 1)))
    assert np.isfinite(play(made_up_env(bank))[-1][0]["probabilities"]).all()


def test_a_bank_that_is_read_in_pieces_plays_the_same_episode(monkeypatch):
    expected = play(made_up_env())[-1]
    monkeypatch.setitem(vectors._RESIDENT_BYTES, "cpu", 0)
    monkeypatch.setitem(vectors._BATCH_VECTORS, "cpu", 7)
    obs, _, info = play(made_up_env())[-1]
    np.testing.assert_allclose(obs["probabilities"], expected[0]["probabilities"], atol=1e-4)
    assert info["accuracy"] == expected[2]["accuracy"]
