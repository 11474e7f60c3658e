import dataclasses
from collections import Counter

import numpy as np
import pytest
import torch
from scipy.special import softmax
from support import made_up_bank, made_up_env, play

from apl_gym.core.self_training import balance_classes, is_reliable, score_views
from apl_gym.core.trust import trust_in_names
from apl_gym.learners.residual import Residual


class Recording(Residual):
    def reset(self, pool, rng):
        super().reset(pool, rng)
        self.rounds = []

    def fit(self, ids, targets, weights):
        everything = np.arange(self.pool.size)
        views = torch.cat([self.pool.features(everything)[:, None], self.pool.views(everything)], dim=1)
        teacher = self.logits(views.flatten(0, 1)).unflatten(0, views.shape[:2]).numpy()
        self.rounds.append((teacher, ids, targets.argmax(dim=1).numpy(), weights.numpy()))
        super().fit(ids, targets, weights)


def algorithm_2(view_logits, ids, cap):
    """One sample at a time, as the paper writes it."""
    mean = {i: softmax(view_logits[i].mean(axis=0)) for i in ids}
    spread = {i: np.std([softmax(view).max() for view in view_logits[i]]) for i in ids}
    least, most = np.mean([mean[i].max() for i in ids]), np.mean(list(spread.values()))
    passed = [i for i in ids if mean[i].max() >= least and spread[i] <= most]
    labels, classes = {}, range(view_logits.shape[-1])
    for label in classes:
        members = [i for i in passed if mean[i].argmax() == label]
        labels |= dict.fromkeys(sorted(members, key=lambda i: -mean[i][label])[:cap], label)
    smallest = min(Counter(labels.values()).values())
    for label in [label for label in classes if label not in labels.values()]:
        free = [i for i in ids if i not in labels]
        labels |= dict.fromkeys(sorted(free, key=lambda i: -mean[i][label])[:smallest], label)
    return labels


@pytest.mark.parametrize(("views", "plain_view"), [(0, False), (3, False), (3, True)])
def test_each_rounds_pseudo_labels_are_algorithm_2_with_the_last_rounds_learner(views, plain_view):
    ust = {"per_class": 5, "plain_view": plain_view, "check_names": False}
    env = made_up_env(made_up_bank(views=views, logit_scale=8.0), learner=Recording, ust=ust)
    steps = play(env)
    for (obs, _, info), (teacher, ids, labels, weights) in zip(steps[1:], env.learner.rounds, strict=True):
        paid = info["labels_used"]
        assert list(ids[:paid]) == list(obs["labelled_indices"])
        expected = algorithm_2(teacher if plain_view else teacher[:, 1:], obs["indices"], 5)
        assert dict(zip(ids[paid:], labels[paid:], strict=True)) == expected
        assert info["pseudo_labels"] == len(ids) - paid > 0
        assert list(weights) == [1] * paid + [0.5] * (len(ids) - paid)


def test_without_self_training_the_learner_gets_paid_labels_only():
    env = made_up_env(learner=Recording, self_training=False)
    assert {info["pseudo_labels"] for _, _, info in play(env)} == {0}
    assert [len(ids) for _, ids, _, _ in env.learner.rounds] == [4, 8, 12]


def test_names_that_mean_nothing_bring_no_pseudo_labels_but_for_the_papers_preset():
    bank = made_up_bank(n_classes=12, noise=0.15)
    misnamed = dataclasses.replace(bank, text=np.roll(bank.text, 1, axis=0))

    def last(bank, **keywords):
        return play(made_up_env(bank, **keywords))[-1][2]

    checked, unchecked = last(misnamed), last(misnamed, ust={"check_names": False})
    assert checked["pseudo_labels"] == 0
    assert checked["accuracy"] == last(misnamed, self_training=False)["accuracy"] > unchecked["accuracy"] + 0.1
    assert last(bank)["pseudo_labels"] > 0
    assert last(misnamed, preset="paper")["pseudo_labels"] > 0


def test_wrong_labels_are_not_taken_for_names_that_mean_nothing():
    env = made_up_env("demo-clip", rounds=8, noise_rate=0.5)
    assert np.mean([[info["pseudo_labels"] > 0 for _, _, info in play(env, seed)[2:]] for seed in range(8)]) > 0.75


def test_a_class_that_fills_the_pool_speaks_for_its_name():
    bank = made_up_bank(n_classes=10, per_class=100, dim=64, views=0, noise=0.1)
    rows = np.r_[0:100, 100:1000:100]
    env = made_up_env(dataclasses.replace(bank, pool=bank.pool[rows], pool_labels=bank.pool_labels[rows]))
    obs, _ = env.reset(seed=0, options={"initial_labels": np.arange(30)})
    targets = torch.eye(10, device=env.task.device)[obs["labels"]]
    assert trust_in_names(env.episode.pool, obs["labelled_indices"], targets) > 0.99


def test_the_papers_preset_has_room_for_table_5():
    assert 47 * made_up_env(preset="paper").settings.ust.per_class > 559


def test_confidence_and_uncertainty_by_hand():
    log_probabilities, spread = score_views(torch.tensor([[[0.9, 0.1], [0.5, 0.5]]]).log())
    np.testing.assert_allclose(log_probabilities.exp(), [[0.75, 0.25]], rtol=1e-5)  # √0.45 : √0.05 is 3 : 1
    assert float(spread) == pytest.approx(0.2)


def test_thresholds_are_each_batchs_own_means():
    confidence, uncertainty = np.array([0.9, 0.8, 0.3, 0.2]), np.array([0.0, 0.1, 0.3, 0.4])
    assert list(is_reliable(confidence, uncertainty, np.zeros(4, int))) == [True, True, False, False]
    assert list(is_reliable(confidence, uncertainty, np.array([0, 0, 1, 1]))) == [True, False, True, False]


def test_equal_samples_all_pass():
    assert is_reliable(np.full(7, 0.1), np.full(7, 0.7), np.zeros(7, int)).all()


@pytest.mark.parametrize(("cap", "expected"), [(2, {0: 0, 1: 0, 3: 1, 4: 2}), (None, {0: 0, 1: 0, 2: 0, 3: 1, 4: 2})])
def test_the_cap_and_the_absent_class_by_hand(cap, expected):
    probabilities = [[0.9, 0.05, 0.05], [0.8, 0.1, 0.1], [0.7, 0.1, 0.2], [0.1, 0.8, 0.1], [0.4, 0.25, 0.35]]
    rows, labels = balance_classes(np.log(probabilities), np.array([True, True, True, True, False]), cap)
    assert dict(zip(rows, labels, strict=True)) == expected
