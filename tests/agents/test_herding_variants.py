"""Each variant of herding mends the fault that it is for, where the same agent without its correction does not."""

import dataclasses

import numpy as np
import pytest
import torch
from support import unit

import apl_agents
from apl_agents.heuristics import herding_variants
from apl_agents.heuristics.herding_variants import chance_of_a_class, doubt_from_labels, herd_by_class

AXES = np.eye(32, dtype=np.float32)
EVERYTHING = {"avoid_junk": True, "discount_copies": True, "check_answers": True, "doubt": "labels", "rarity": 1}


def around(clusters, spread=0.1, seed=0):
    return unit(AXES[clusters] + spread * np.random.default_rng(seed).normal(size=(len(clusters), 32)))


def picks(name, task, state, **settings):
    return np.flatnonzero(apl_agents.make(name, task, 0, **settings).weights(state))


def test_the_lazy_search_picks_what_a_plain_greedy_one_does():
    rng = np.random.default_rng(0)
    similarity, covered, chances = rng.random((50, 50)) ** 4, rng.random(50) / 4, rng.random(50)
    classes, counts = rng.dirichlet([0.2] * 3, 50), np.array([1.0, 2, 4])
    shares = rng.random((50, 1)) * classes
    found = herd_by_class(similarity, covered, shares, chances, classes, counts, balance=2, count=8)
    for row in found:
        assert row == (chances * ((similarity - covered).clip(0) @ (shares / counts**2).sum(axis=1))).argmax()
        covered, counts = np.maximum(covered, similarity[row]), counts + classes[row]


def test_balance_prefers_the_class_without_labels(scene):
    classes = np.arange(40) % 2
    task, state = scene(dim=32, probabilities=0.1 + 0.8 * np.eye(2)[classes], labels=[0] * 8, query_size=4, seed=1)
    assert classes[picks("herding_balanced", task, state)].tolist() == [1] * 4
    assert 0 in classes[picks("herding_balanced", task, state, balance=0)]


def test_rarity_prefers_the_small_class(scene):
    classes = np.repeat([0, 1], [94, 6])
    given = {"features": around(classes, 0.3), "probabilities": 0.02 + 0.96 * np.eye(2)[classes]}
    task, state = scene(dim=32, labels=(0, 1), query_size=6, **given)
    assert (
        classes[picks("herding_tail", task, state)].sum() > classes[picks("herding_tail", task, state, rarity=0)].sum()
    )


def test_it_keeps_away_from_the_cluster_that_was_answered_as_junk(scene):
    clusters = np.arange(80) % 2
    known = {"labelled_features": around([0] * 3, 0.15, 1), "junk_features": around([1] * 3, 0.15, 2)}
    task, state = scene(rows=80, dim=32, features=around(clusters, 0.15), junk_indices=np.arange(3), **known)
    assert not clusters[picks("herding_junk", task, state)].any()
    assert clusters[picks("herding_junk", task, state, avoid_junk=False)].any()


@pytest.mark.parametrize("sign", [1, -1])
def test_the_answers_decide_whether_a_poor_fit_to_the_names_marks_junk(sign):
    axes, fits = torch.eye(12), torch.tensor([1.0, -1] * 6)
    chances = chance_of_a_class(axes[:2], fits[:2], axes[2:], fits[2:], (sign * fits[2:] > 0).float())
    assert sign * (chances[0] - chances[1]) > 0.4


def test_a_burst_of_copies_is_worth_one_image(scene):
    features = np.concatenate([around([0] * 20, 0.005), around([1, 2, 3, 4] * 10, 0.1)])
    task, state = scene(dim=32, features=features, probabilities=np.full((60, 2), 0.5), labels=(), query_size=4)
    assert picks("herding_copies", task, state).min() >= 20
    assert picks("herding_copies", task, state, discount_copies=False).min() < 20


@pytest.mark.parametrize("wrong", [0, 1])
def test_it_asks_again_beside_an_answer_that_nothing_supports(scene, wrong):
    clusters = np.repeat([0, 1, 2], [27, 27, 6])  # the third has no label, but is small
    given = {"features": around(clusters, 0.03), "labelled_features": AXES[:2], "class_embeddings": AXES[:3]}
    labels = np.where(np.arange(2) == wrong, 2, np.arange(2))
    task, state = scene(dim=32, probabilities=np.full((60, 3), 1 / 3), labels=labels, query_size=1, **given)
    assert clusters[picks("herding_noise", task, state)] == [wrong]
    assert clusters[picks("herding_noise", task, state, check_answers=False)] == [2]


def test_doubt_from_the_labels_ignores_the_classifier(scene):
    task, state = scene(rows=80)
    other = dataclasses.replace(state, probabilities=state.probabilities[::-1].copy())
    for doubt, same in (("labels", True), ("classifier", False)):
        one, two = (picks("herding_names", task, each, balance=0, doubt=doubt) for each in (state, other))
        assert np.array_equal(one, two) is same


@pytest.mark.parametrize("count", [5, 50])
def test_both_forms_of_the_ridge_regression_agree_with_its_definition(count):
    points, labelled, targets = around([0, 1] * 4), around(np.arange(count) % 2, seed=1), AXES[np.arange(count) % 2, :2]
    outputs = points @ np.linalg.solve(labelled.T @ labelled + 0.5 * AXES, labelled.T @ targets)
    found = doubt_from_labels(*map(torch.tensor, (points, labelled, targets)))
    np.testing.assert_allclose(found, 1 - np.tanh(1.5 * np.abs(outputs[:, 0] - outputs[:, 1])), atol=1e-4)


def test_all_corrections_work_in_blocks_and_on_a_sample_of_a_large_pool(scene, monkeypatch):
    junk = {"junk_indices": np.arange(9), "junk_features": around([5] * 9), "class_embeddings": AXES[:4]}
    task, state = scene(rows=200, dim=32, labels=np.arange(30) % 4, query_size=25, **junk)
    whole = picks("herding_balanced", task, state, **EVERYTHING)
    monkeypatch.setattr(herding_variants, "BLOCK_ROWS", 7)
    assert np.array_equal(picks("herding_balanced", task, state, **EVERYTHING), whole)
    assert len(picks("herding_balanced", task, state, most_rows=20, **EVERYTHING)) == 25
