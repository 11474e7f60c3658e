import dataclasses
import pickle

import numpy as np
import pytest
import torch
from scipy.special import softmax
from sklearn.linear_model import Ridge
from sklearn.metrics import roc_auc_score
from support import made_up_bank, made_up_env, play, unit

from apl_gym.bank.npz import load_bank
from apl_gym.core.trust import names_are_meaningful
from apl_gym.mixture import em
from apl_gym.mixture.em import margin_correction, posterior_over_scales
from apl_gym.mixture.space import balanced_responsibilities, expected_shares


def clusters(n_classes=10, per_class=40, noise=0.16, **changes):
    """Clear to the eye, but with too many dimensions for a few labels alone to find."""
    return made_up_bank(n_classes=n_classes, per_class=per_class, dim=128, views=0, noise=noise, **changes)


def with_sizes(bank, sizes, parts=("pool", "test")):
    """Keeps the first `sizes[k]` images of class k."""
    changes = {"pool_names": None, "pool_views": None}
    for part in parts:
        labels = np.asarray(getattr(bank, f"{part}_labels"))
        rows = np.concatenate([np.flatnonzero(labels == label)[:size] for label, size in enumerate(sizes)])
        changes |= {part: np.asarray(getattr(bank, part))[rows], f"{part}_labels": labels[rows]}
    return dataclasses.replace(bank, **changes)


def well_named(bank):
    means = [bank.val[bank.val_labels == label].mean(axis=0) for label in range(len(bank.class_names))]
    return dataclasses.replace(bank, text=unit(np.stack(means)), logit_scale=40.0)


def weigh_two(mixture_scores, ridge_scores, targets):
    scores = torch.stack([mixture_scores, ridge_scores, torch.zeros_like(targets)], dim=2)
    return posterior_over_scales(scores, torch.tensor([0.175, 2.5, 0.25]), targets)


def accuracy(bank, learner="transductive", seeds=(0, 1), **keywords):
    env = made_up_env(bank, learner=learner, **{"shots": 2, "rounds": 0} | keywords)
    return np.mean([env.reset(seed=seed)[1]["accuracy"] for seed in seeds])


def test_the_discriminant_is_fishers_with_the_covariance_inverted_in_full():
    rng = np.random.default_rng(0)
    means, between = rng.normal(size=(3, 6)), 0.15 * rng.normal(size=(3, 6))
    fisher = means @ np.linalg.inv(np.eye(6) - between.T @ between)
    squares = (fisher * means).sum(axis=1)
    stretch = (squares.mean() / squares) ** (1 / 3)
    found = em.discriminant(torch.tensor(means), torch.tensor(between))
    np.testing.assert_allclose(found.weights, stretch[:, None] * fisher, atol=1e-3)
    np.testing.assert_allclose(found.bias, -0.75 * stretch**2 * squares, atol=1e-3)


def test_sizes_are_evened_where_their_spread_could_be_error_and_left_where_it_is_not():
    def sizes(tilt):
        scores = torch.tensor(np.random.default_rng(0).normal(size=(600, 3)) + tilt).float()
        shares, bias = balanced_responsibilities(scores, torch.zeros(3), 0.15)
        np.testing.assert_allclose(shares, softmax(scores + bias, axis=1), atol=1e-5)
        return softmax(scores, axis=1).sum(axis=0), shares.sum(dim=0).numpy()

    before, after = sizes([0.4, 0, 0])
    assert np.ptp(before) > 40
    assert np.ptp(after) < 10
    before, after = sizes([4, 0, 0])
    assert np.ptp(after) > 0.98 * np.ptp(before)


@pytest.mark.parametrize("rate", [0, 0.3, 0.7])
def test_the_noise_rate_is_recovered_from_held_out_scores(rate):
    rng = np.random.default_rng(0)
    logits = 4 * rng.normal(size=(2000, 10))
    truth = (logits + rng.gumbel(size=logits.shape)).argmax(axis=1)
    labels = np.where(rng.random(2000) < rate, (truth + rng.integers(1, 10, 2000)) % 10, truth)
    scores = torch.tensor(logits).float()
    verdict = weigh_two(scores / 0.175, torch.zeros_like(scores), torch.eye(10)[labels])
    assert verdict.noise_rate == pytest.approx(rate, abs=0.04)
    assert float(verdict.clean.mean()) == pytest.approx(1 - rate, abs=0.04)
    assert float(verdict.scales[0]) == pytest.approx(0.175, rel=0.1)
    assert verdict.believed.all() == (rate == 0)


def test_a_mixture_that_the_paid_labels_contradict_gives_way_to_ridge_regression():
    rng = np.random.default_rng(0)
    targets = torch.eye(5).repeat(40, 1)
    useful, useless = (torch.tensor(rng.normal(size=(200, 5))).float() + share * targets for share in (2, 0))
    mixture, ridge, _ = weigh_two(useless / 0.175, useful / 2.5, targets).scales
    assert mixture / 0.175 < 0.15 * ridge / 2.5


def test_the_unlabelled_pool_helps():
    bank = clusters(noise=0.2)
    assert accuracy(bank) > accuracy(bank, "residual") + 0.1


def test_uneven_classes_keep_their_sizes():
    sizes = [200, 200, 50, 25, 25]
    bank = with_sizes(clusters(n_classes=5, per_class=200, noise=0.12), sizes)
    obs, _ = made_up_env(bank, learner="transductive", shots=4).reset(seed=0)
    np.testing.assert_allclose(np.bincount(obs["probabilities"].argmax(axis=1)) + 4, sizes, rtol=0.15)


@pytest.mark.parametrize("sizes", [(190, 10), (200, 0), (170, 20, 10)])
def test_a_class_that_fills_the_pool_is_not_split_nor_its_labels_doubted(sizes):
    bank = clusters(n_classes=len(sizes), per_class=200, noise=0.1)
    env = made_up_env(with_sizes(bank, sizes), learner="transductive", initial_labels=40)
    assert env.reset(seed=0)[1]["accuracy"] > 0.93
    assert (env.learner.clean_probabilities < 0.5).sum() <= 1


def test_the_classifier_is_the_weighted_sum_of_its_parts_intercept_included():
    bank = with_sizes(clusters(n_classes=3, per_class=60), [60, 4, 4])
    env = made_up_env(bank, learner="transductive", initial_labels=30, transductive={"cross_check": False})
    obs, _ = env.reset(seed=0)
    learner, targets = env.learner, torch.eye(3, device=env.task.device)[obs["labels"]]
    problem = em.Mixture(learner.space, obs["labelled_indices"], targets, learner.settings)
    mixture, ridge = problem.fit(targets.sum(dim=1), learner.settings.steps)
    assert ridge.bias.abs().max() > 0.2
    parts = mixture(problem.labelled), ridge(problem.labelled) + problem.labelled_guess, problem.zero_shot
    expected = torch.stack(parts, dim=2) @ problem.default_scales
    found = learner.logits(env.episode.pool.features(obs["labelled_indices"]))
    torch.testing.assert_close(found, expected, atol=1e-3, rtol=1e-3)


def test_label_counts_move_the_expected_sizes_only_beyond_chance():
    def shares(counts, reached):
        return expected_shares(torch.tensor(counts).float(), torch.tensor(reached).float())

    np.testing.assert_allclose(shares([6, 4], [60, 40]), [0.5, 0.5])
    np.testing.assert_allclose(shares([9, 1], [50, 50]), [0.5, 0.5])
    # χ² = 10, so the counts weigh 1 − 1.5 / 10.
    np.testing.assert_allclose(shares([10, 0], [100, 0]), [9.35 / 10.2, 0.85 / 10.2], rtol=1e-5)


def test_many_small_classes_with_good_names_are_not_spoilt():
    bank = clusters(n_classes=60, per_class=5)
    names = unit(np.concatenate([bank.val, bank.test]).reshape(2, 60, 5, -1).mean(axis=(0, 2)))
    bank = dataclasses.replace(bank, text=names, test=bank.pool[::-1].round(2), test_labels=bank.pool_labels[::-1])
    zero_shot = accuracy(bank, shots=0)
    assert zero_shot > 0.8
    assert accuracy(bank, shots=1) >= zero_shot


@pytest.mark.parametrize("labels", [2, 4, 8])
def test_two_well_named_classes_at_95_to_5_stay_at_zero_shot(labels):
    bank = with_sizes(well_named(clusters(n_classes=2, per_class=190, noise=0.12)), [190, 10])
    assert accuracy(bank, shots=0) == 1
    assert accuracy(bank, shots=None, rounds=1, initial_labels=labels, seeds=range(4)) >= 0.99


@pytest.mark.parametrize("labels", [2, 4, 8])
def test_a_class_with_85_percent_of_the_pool_does_as_well_as_naming_it(labels):
    bank = with_sizes(well_named(clusters(n_classes=4, per_class=170, noise=0.2)), [170, 10, 10, 10])
    assert accuracy(bank, shots=None, rounds=1, initial_labels=labels, seeds=range(4)) >= 0.85


@pytest.mark.parametrize(("name", "labels"), [("pets", 3), ("caltech101", 10)])
def test_few_labels_do_not_fall_below_zero_shot_on_clip(name, labels, shared_data):
    env = made_up_env(load_bank(shared_data / "clip" / f"{name}.npz"), learner="transductive", evaluate_on="val")
    zero_shot = env.reset(seed=0)[1]["accuracy"]
    assert env.reset(seed=0, options={"initial_labels": labels})[1]["accuracy"] >= zero_shot


@pytest.mark.filterwarnings("ignore:These rows")
def test_a_pool_of_one_labelled_image_a_class_does_as_well_as_ridge_regression(shared_data):
    bank = with_sizes(load_bank(shared_data / "flowers102.npz"), [1] * 102, parts=["pool"])
    pool, val = unit(bank.pool), unit(np.asarray(bank.val))
    guess, val_guess = (0.3 * softmax(bank.logit_scale * part @ unit(bank.text).T, axis=1) for part in (pool, val))
    ridge = Ridge(alpha=0.5, fit_intercept=False).fit(unit(pool - pool.mean(axis=0)), np.eye(102) - guess)
    expected = ((ridge.predict(unit(val - pool.mean(axis=0))) + val_guess).argmax(axis=1) == bank.val_labels).mean()
    assert expected > 0.94
    assert accuracy(bank, shots=1, seeds=[0], evaluate_on="val") > expected - 0.002


def contradicted(env):
    obs, _ = env.reset(seed=0)
    logits = env.learner.logits(env.episode.pool.features(obs["labelled_indices"]))
    return logits.argmax(dim=1).cpu().numpy() != obs["labels"], obs["labels"]


@pytest.mark.parametrize("cross_check", [True, False])
def test_a_clean_label_is_never_contradicted(cross_check):
    bank = made_up_bank(n_classes=20, per_class=40, dim=48, views=0)
    env = made_up_env(bank, learner="transductive", shots=20, rounds=0, transductive={"cross_check": cross_check})
    assert not contradicted(env)[0].any()


@pytest.mark.parametrize("shots", [1, 2])
@pytest.mark.filterwarnings("ignore:These rows")
def test_a_class_keeps_its_only_labels_on_clip(shots, shared_data):
    bank = with_sizes(load_bank(shared_data / "clip" / "flowers102.npz"), [2] * 102, parts=["pool"])
    assert not contradicted(made_up_env(bank, learner="transductive", shots=shots, rounds=0))[0].any()


def test_wrong_labels_are_overruled_once_the_oracle_is_seen_to_err():
    env = made_up_env(clusters(), learner="transductive", shots=8, rounds=0, noise_rate=0.3)
    overruled, labels = contradicted(env)
    is_wrong = labels != env.bank.pool_labels[env.labelled_rows]
    assert overruled[is_wrong].mean() > 0.8
    assert not overruled[~is_wrong].any()


def test_the_correction_lifts_a_contradicted_label_and_leaves_other_directions_alone():
    rows, logits = torch.eye(3), torch.tensor([[0.0, 2], [5, 0], [0, 5]])
    change = margin_correction(rows, logits, torch.tensor([0, 0, 1]))
    assert (logits + rows @ change.T).argmax(dim=1).tolist() == [0, 0, 1]
    assert not change[:, 1:].any()


def test_copies_with_different_labels_do_not_blow_the_correction_up():
    change = margin_correction(torch.ones(2, 3), torch.tensor([[1.0, 0], [1, 0]]), torch.tensor([0, 1]))
    assert change.abs().max() < 1


def test_one_label_a_class_tells_good_names_from_meaningless_ones():
    rng, targets = np.random.default_rng(0), torch.eye(20)
    chance = torch.tensor(rng.normal(size=(50, 20, 20))).float()
    assert np.mean([names_are_meaningful(logits, targets, torch.ones(20)) for logits in chance]) < 0.1
    # Labels that no others back may be wrong, so they say less against the names.
    assert np.mean([names_are_meaningful(logits, targets, torch.zeros(20)) > 0.9 for logits in chance]) < 0.1
    assert np.mean([names_are_meaningful(logits + 1.5 * targets, targets, torch.zeros(20)) for logits in chance]) > 0.95


def test_names_that_mislead_are_set_aside():
    bank = clusters()
    assert accuracy(dataclasses.replace(bank, text=bank.text[::-1].copy()), shots=4) > 0.9


def test_wrong_labels_are_found_and_do_little_harm():
    env = made_up_env(clusters(), learner="transductive", shots=8, rounds=0, noise_rate=0.3)
    obs, info = env.reset(seed=0)
    is_right = obs["labels"] == env.bank.pool_labels[env.labelled_rows]
    assert roc_auc_score(is_right, env.learner.clean_probabilities) > 0.95
    assert env.learner.noise_rate == pytest.approx(1 - is_right.mean(), abs=0.12)
    assert info["accuracy"] > accuracy(clusters(), shots=8, seeds=[0]) - 0.03


def test_clean_labels_are_believed():
    env = made_up_env(clusters(), learner="transductive", shots=8, rounds=0)
    env.reset(seed=0)
    assert env.learner.clean_probabilities.min() > 0.5


def test_self_training_is_left_to_the_mixture():
    on, off = (play(made_up_env(learner="transductive", self_training=choice))[-1] for choice in (True, False))
    assert on[2]["pseudo_labels"] == 0
    np.testing.assert_array_equal(on[0]["probabilities"], off[0]["probabilities"])


def test_a_thinned_pool_does_nearly_as_well():
    bank = clusters(n_classes=4, per_class=400, noise=0.2)
    assert accuracy(bank, shots=6, transductive={"most_rows": 500}) > accuracy(bank, shots=6) - 0.04


@pytest.mark.parametrize(
    ("bank", "keywords"),
    [
        (made_up_bank(per_class=1), {"query_size": 1, "rounds": 4}),
        (made_up_bank(n_classes=2, dim=2), {}),
        (made_up_bank(n_classes=30, per_class=2, dim=4), {}),
        (made_up_bank(noise=0), {}),
        (made_up_bank(pool=unit(np.ones((120, 16)))), {}),
        (made_up_bank(text=unit(np.ones((4, 16)))), {}),
        (made_up_bank(logit_scale=1000.0), {"noise_rate": 1.0}),
        (made_up_bank(), {"query_size": 60, "transductive": {"text_weight": 0, "balance": 0, "cross_check": False}}),
    ],
)
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_odd_pools_give_finite_probabilities(bank, keywords):
    env = made_up_env(bank, learner="transductive", **keywords)
    play(env)
    assert env.learner.logits(torch.tensor(bank.test)).isfinite().all()
    assert ((env.learner.clean_probabilities >= 0) & (env.learner.clean_probabilities <= 1)).all()


def test_a_test_image_is_scored_on_its_own():
    env = made_up_env(learner="transductive")
    play(env)
    features = torch.tensor(env.bank.test)
    torch.testing.assert_close(env.learner.logits(features[:1]), env.learner.logits(features)[:1], atol=1e-4, rtol=0)


def test_a_clone_and_a_pickle_go_on_as_the_env_does():
    env = made_up_env(learner="transductive", noise_rate=0.3, transductive={"most_rows": 90})
    env.reset(seed=0)
    for _ in range(2):  # before and after the pool is thinned
        copies = [env.clone(), pickle.loads(pickle.dumps(env)), env]
        *found, expected = (each.step(np.ones(120))[0]["probabilities"] for each in copies)
        np.testing.assert_allclose(found, [expected] * 2, atol=1e-5)


def test_it_takes_soft_targets_and_no_examples():
    env = made_up_env(clusters(), learner="transductive", shots=4, rounds=0)
    obs, info = env.reset(seed=0)
    learner, features = env.learner, torch.tensor(env.bank.test, device=env.task.device)
    soft = 0.9 * torch.eye(10, device=features.device)[obs["labels"]] + 0.01
    learner.reset(learner.pool, learner.rng)
    learner.fit(obs["labelled_indices"][:0], soft[:0], soft.new_ones(0))
    torch.testing.assert_close(learner.logits(features), learner.pool.classes.zero_shot.logits(features))
    learner.fit(obs["labelled_indices"], soft, soft.new_ones(40))
    assert (learner.logits(features).argmax(1).cpu().numpy() == env.bank.test_labels).mean() > info["accuracy"] - 0.03
