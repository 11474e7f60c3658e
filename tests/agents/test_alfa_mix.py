"""ALFA-Mix against the published procedure, which is given the classifier itself and builds every mixed row."""

import dataclasses

import numpy as np
import pytest
import torch
from scipy.special import softmax
from support import made_up_env, play, unit

from apl_agents.heuristics.alfa_mix import (
    AlfaMix,
    fit_linear_map,
    flipped_rows,
    flipping_epsilons,
    pick_cluster_centres,
)
from apl_gym.core.state import State


def published_flips(classifier, state, epsilon):
    features = torch.tensor(state.features).double().requires_grad_()
    logits = classifier(features)
    predicted = logits.argmax(dim=1)
    (slopes,) = torch.autograd.grad(torch.nn.functional.cross_entropy(logits, predicted), features)
    flips = torch.zeros(len(features), dtype=torch.bool)
    for label in range(logits.shape[1]):
        own = state.labelled_features[state.labels == label]
        anchor = torch.tensor((own if len(own) else state.labelled_features).mean(axis=0))
        delta = anchor - features
        length = epsilon / features.shape[1] ** 0.5 * delta.norm(dim=1, keepdim=True)
        alpha = length * slopes / slopes.norm(dim=1, keepdim=True) / delta
        flips |= classifier((1 - alpha) * features + alpha * anchor).argmax(dim=1) != predicted
    return np.flatnonzero(flips)


@pytest.fixture
def linear_scene(scene):
    """Features that share a direction, as image embeddings do. Classes 2 and 4 have no label."""

    def make(scale, rows=300, dim=24):
        rng = np.random.default_rng(0)
        features = unit(rng.normal(size=(rows, dim)) * np.geomspace(1, 0.05, dim) + 0.5)
        weights = scale * rng.normal(size=(5, dim))
        bias = -weights @ features.mean(axis=0)
        probabilities = softmax(features @ weights.T + bias, axis=1)
        task, state = scene(dim=dim, labels=(0, 1, 1, 3), features=features, probabilities=probabilities)
        return task, state, lambda mixed: mixed @ torch.tensor(weights).T + torch.tensor(bias)

    return make


@pytest.mark.parametrize("scale", [1, 12], ids=["unsure", "p rounds to 1"])
@pytest.mark.parametrize("epsilon", [0.03, 0.1, 0.2])
def test_the_rows_that_flip_are_those_of_the_published_procedure(linear_scene, scale, epsilon):
    _, state, classifier = linear_scene(scale)
    expected = published_flips(classifier, state, epsilon)
    assert 10 < len(expected) < 290
    np.testing.assert_array_equal(np.flatnonzero(flipping_epsilons(state, "cpu") <= epsilon), expected)


@pytest.mark.filterwarnings("ignore:These rows of the pool")
@pytest.mark.parametrize("name", ["dtd-72px", "eurosat-20pct"])
@pytest.mark.parametrize(("prior", "least"), [(0.3, 0.7), ("auto", 0.5)])  # a heavier prior is more curved
def test_with_the_curved_residual_learner_most_candidates_are_still_the_published_ones(shared_data, name, prior, least):
    env = made_up_env(shared_data / f"{name}.npz", self_training=False, residual={"prior": prior})
    state = State.from_observation(play(env)[-1][0])

    def classifier(mixed):
        return env.learner.head().logits(mixed.float())

    expected, found = published_flips(classifier, state, 0.2), np.flatnonzero(flipping_epsilons(state, "cpu") <= 0.2)
    assert len(np.intersect1d(expected, found)) > least * max(len(expected), len(found))


def test_rows_whose_probabilities_underflow_do_not_bend_the_map(linear_scene):
    _, state, classifier = linear_scene(70)
    assert 30 < (state.probabilities.min(axis=1) == 0).sum() < 200
    weights = (classifier(torch.eye(24).double()) - classifier(torch.zeros(1, 24).double())).T
    found = fit_linear_map(torch.tensor(state.features), torch.tensor(state.probabilities))
    assert (found - (weights - weights.mean(dim=0))).norm() < 1e-3 * weights.norm()


def test_epsilon_rises_in_steps_until_there_are_enough_and_stops_at_one():
    epsilons = np.array([0.5, 0.1, 0.39, 0.21, 1.1, np.inf, 0.95, 0.0])
    found = {count: flipped_rows(epsilons, 0.2, count).tolist() for count in (1, 3, 5, 7, 8)}
    assert found == {1: [1, 7], 3: [1, 2, 3, 7], 5: [0, 1, 2, 3, 7], 7: [0, 1, 2, 3, 6, 7], 8: [0, 1, 2, 3, 6, 7]}


def test_each_cluster_gives_its_most_central_member_and_copies_pull_the_centre():
    along = [0, 1, 2, 3, 4] + [1000, 1001, 1005] + [2000, 2001] + [2004] * 6
    points = np.float32([[place, 1] for place in along])
    assert sorted(points[pick_cluster_centres(points, 3, np.random.default_rng(0), "cpu"), 0]) == [2, 1001, 2004]


def test_the_picks_are_candidates_and_too_few_are_filled_up(linear_scene):
    task, state, classifier = linear_scene(12)
    first = set(published_flips(classifier, state, 0.2))
    assert set(AlfaMix(task, 0).select(state, 10)) < first
    near = dataclasses.replace(state, labelled_features=np.tile(state.features.mean(axis=0), (4, 1)))
    widest = set(published_flips(classifier, near, 1))
    assert len(widest) < 299
    assert set(AlfaMix(task, 0).select(near, len(widest) + 1)) > widest
