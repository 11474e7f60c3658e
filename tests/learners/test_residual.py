from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy.special import softmax
from support import made_up_bank, made_up_env, play, unit

from apl_gym.core import pool
from apl_gym.training import ridge

FIXED = {"prior": 0.3, "intercept": False}


@pytest.mark.parametrize("count", [1, 10, 16, 100])  # on both sides of D = 16
def test_the_logits_are_weighted_ridge_regression_on_the_zero_shot_error(count, monkeypatch):
    monkeypatch.setattr(ridge, "_GRAM_BLOCK", 6)
    bank = made_up_bank()
    env = made_up_env(bank, residual=FIXED)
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


@pytest.mark.parametrize("count", [10, 100])
def test_the_prior_is_the_faded_generalised_least_squares_estimate_from_the_paid_labels(count, monkeypatch):
    monkeypatch.setattr("apl_gym.learners.residual.NOISY_PRIOR", 0)  # these labels disagree, and would bring the floor
    env = made_up_env(made_up_bank(per_class=40))
    obs, _ = env.reset(seed=0)
    features, guesses = obs["features"][:count], obs["zero_shot"][:count] - 1 / 4
    targets = np.eye(4)[(obs["zero_shot"][: count + 20].argmax(axis=1) + (np.arange(count + 20) % 3 == 0)) % 4]
    weights = np.repeat([1, 0.5], [count, 20])
    env.learner.fit(np.arange(count + 20), torch.tensor(targets).float(), torch.tensor(weights).float())
    inputs = unit(features - env.bank.pool.mean(axis=0))
    weighted = np.linalg.solve(inputs @ inputs.T + 0.5 * np.eye(count), guesses)
    likeliest = ((weighted * targets[:count]).sum() + 0.5) / ((weighted * guesses).sum() + 0.5)
    assert env.learner.prior == pytest.approx(likeliest / (1 + weights.sum() / 20), rel=1e-3)


@pytest.mark.parametrize("count", [5, 20])
def test_leaving_one_out_is_fitting_again_without_that_row(count):
    generator = torch.Generator().manual_seed(0)
    inputs, outputs, weights = (torch.rand(shape, generator=generator) for shape in ((count, 8), (count, 3), (count,)))
    without = [ridge.Ridge(inputs, weights * (torch.arange(count) != row), 0.5) for row in range(count)]
    expected = torch.stack([each.coefficients(outputs) @ row for each, row in zip(without, inputs, strict=True)])
    torch.testing.assert_close(ridge.Ridge(inputs, weights, 0.5).leave_one_out(outputs), expected, atol=1e-4, rtol=0)


def accuracies(bank, seeds=3, **keywords):
    """By round, from zero-shot on, in the mean over seeds."""
    env = made_up_env(bank, **keywords)
    return np.mean([[info["accuracy"] for _, _, info in play(env, seed)] for seed in range(seeds)], axis=0)


@pytest.mark.filterwarnings("ignore:These rows of the pool")
@pytest.mark.parametrize(("name", "query_size"), [("pets", None), ("food101-64px", None), ("dtd-72px", 3)])
def test_the_first_labels_do_not_cost_what_zero_shot_knew(shared_data, name, query_size):
    data = shared_data / "clip" / f"{name}.npz"
    curve = accuracies(data, rounds=2, query_size=query_size, self_training=False, evaluate_on="val")
    assert curve.min() > curve[0] - 0.01


def lopsided_bank(counts):
    bank = made_up_bank(n_classes=len(counts), per_class=counts[0], dim=64, views=0, noise=0.25)
    rows = np.concatenate([counts[0] * label + np.arange(count) for label, count in enumerate(counts)])
    names = [part + suffix for part in ("pool", "val", "test") for suffix in ("", "_labels")]
    return replace(bank, **{name: getattr(bank, name)[rows] for name in names})


@pytest.mark.parametrize("self_training", [False, True])
@pytest.mark.parametrize("counts", [[255] + [5] * 9, [285, 15]], ids=["85%", "95:5"])
def test_where_one_class_fills_the_pool_it_does_as_well_as_naming_that_class(counts, self_training):
    curve = accuracies(lopsided_bank(counts), rounds=4, query_size=10, self_training=self_training)
    assert curve[2:].min() >= counts[0] / sum(counts) - 0.005


def test_the_head_carries_the_prior_and_the_intercept():
    env = made_up_env(lopsided_bank([255] + [5] * 9))
    features = torch.tensor(play(env)[-1][0]["features"])
    assert env.learner.intercept[0] > 0.3
    torch.testing.assert_close(env.learner.head().logits(features), env.learner.logits(features), atol=1e-4, rtol=0)


def test_asking_unevenly_about_an_even_pool_brings_no_intercept():
    bank = made_up_bank(per_class=60, noise=0.1)
    env = made_up_env(bank)
    env.reset(seed=0, options={"initial_labels": np.r_[0:40, 60:63, 120:123, 180:183]})
    assert not env.learner.intercept.any()


@pytest.mark.parametrize("learner", ["residual", "transductive"])
def test_labels_of_one_class_of_an_even_pool_leave_about_zero_shots_accuracy(learner):
    env = made_up_env("demo-clip", learner=learner, self_training=False, evaluate_on="val")
    zero_shot = env.reset(seed=0)[1]["accuracy"]
    told = np.flatnonzero(np.asarray(env.bank.pool_labels) == 0)[:20]
    assert env.reset(seed=0, options={"initial_labels": told})[1]["accuracy"] > zero_shot - 0.08


def test_wrong_labels_do_not_make_it_let_go_of_good_names():
    env = made_up_env("demo-clip", initial_labels=80, noise_rate=0.5, self_training=False)
    env.reset(seed=0)
    assert env.learner.prior > 0.22


def test_names_that_mean_nothing_are_let_go_of():
    bank = made_up_bank(n_classes=20, dim=64, views=0, noise=0.2, logit_scale=100.0)
    bank = replace(bank, text=np.roll(bank.text, 1, axis=0))
    default, alone = (accuracies(bank, self_training=False, residual=each) for each in ({}, {"prior": 0}))
    assert (default > alone - 0.01).all()


def test_a_pool_of_identical_images_gives_finite_probabilities():
    bank = made_up_bank(views=0, pool=np.tile(unit(np.ones(16)), (120, 1)))
    assert np.isfinite(play(made_up_env(bank))[-1][0]["probabilities"]).all()


def test_a_bank_that_is_read_in_pieces_plays_the_same_episode(monkeypatch):
    expected = play(made_up_env())[-1]
    monkeypatch.setitem(pool._RESIDENT_BYTES, "cpu", 0)
    monkeypatch.setitem(pool._BATCH_VECTORS, "cpu", 7)
    obs, _, info = play(made_up_env())[-1]
    np.testing.assert_allclose(obs["probabilities"], expected[0]["probabilities"], atol=1e-4)
    assert info["accuracy"] == expected[2]["accuracy"]
