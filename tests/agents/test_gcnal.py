"""GCNAL against the paper written out: a dense graph, autograd and every hidden unit."""

import copy

import numpy as np
import pytest
import torch
from scipy.spatial.distance import cdist
from support import unit

from apl_agents.heuristics.gcnal import GCNAL, Graph, GraphNetwork, dropout_mask, train_network
from apl_agents.settings import GCNALSettings
from apl_gym.errors import DivergenceError


def embeddings(rows, dim=8, seed=0):
    return unit(np.random.default_rng(seed).normal(size=(rows, dim)) + 2)


def dense_graph(similarity):
    others = similarity - torch.eye(len(similarity))
    return others / others.sum(dim=1, keepdim=True) + torch.eye(len(similarity))


def dense_training(nodes, unlabelled, settings, rng):
    """The hidden layer and the scores. Only the first weights and the masks come from the code under test."""
    weights = [weight.double().requires_grad_() for weight in GraphNetwork(nodes, settings.width, rng).weights]
    first, bias, second, last_bias = weights
    nodes = nodes.double()
    graph = dense_graph(nodes @ nodes.T)

    def forward(mask):
        hidden = (graph @ (nodes @ first.T) + bias).relu() * mask
        return hidden, (graph @ (hidden @ second) + last_bias).sigmoid()

    adam = torch.optim.Adam(weights, 1e-3, weight_decay=5e-4)
    for _ in range(settings.steps):
        _, scores = forward(dropout_mask(settings.width, len(nodes), 0.3, rng).T.double() / 0.7)
        adam.zero_grad()
        (-scores[unlabelled:].log().mean() - 1.2 * (1 - scores[:unlabelled]).log().mean()).backward()
        adam.step()
    return [part.detach() for part in forward(1)]


def test_training_agrees_with_the_dense_network_although_units_are_left_out():
    nodes, settings = torch.nn.functional.normalize(torch.tensor(embeddings(50)).double()), GCNALSettings(width=32)
    network = train_network(nodes, 42, settings, np.random.default_rng(0))
    hidden, scores = dense_training(nodes, 42, settings, np.random.default_rng(0))
    assert len(network.bounds.active_units(*network.weights[:2])) < 28
    torch.testing.assert_close(network.hidden(), hidden)
    torch.testing.assert_close(network.scores(network.hidden())[:, 0], scores)
    assert scores[42:].mean() > scores[:42].mean()


@pytest.mark.parametrize("pick", ["coreset", "uncertain"])
def test_the_picks_are_those_of_the_dense_network(scene, pick):
    task, state = scene(features=embeddings(40), labelled_features=embeddings(3, seed=1))
    agent = GCNAL(task, 0, pick=pick, steps=20, margin=0.45)
    nodes = torch.tensor(np.concatenate([state.features, state.labelled_features]))
    hidden, scores = dense_training(nodes, 40, agent.settings, copy.deepcopy(agent.rng))
    expected = [40, 41, 42]
    for _ in range(6):
        expected.append(cdist(hidden, hidden[expected]).min(axis=1).argmax())
    if pick == "uncertain":
        expected[3:] = (scores[:40] - 0.45).abs().argsort()[:6].tolist()
    assert agent.select(state, 6).tolist() == expected[3:]


def test_centred_embeddings_get_a_graph_without_negative_edges():
    half = torch.tensor(unit(np.random.default_rng(0).normal(size=(6, 4))))
    nodes = torch.cat([half, -half])
    graph, expected = Graph(nodes), dense_graph((1 + nodes @ nodes.T) / 2)
    torch.testing.assert_close(graph.propagate(torch.eye(12)), expected)
    torch.testing.assert_close(graph.propagate_back(torch.eye(12)), expected.T)


def test_dropout_keeps_its_share():
    assert dropout_mask(127, 999, 0.3, np.random.default_rng(0)).float().mean() == pytest.approx(0.7, abs=0.005)
    assert dropout_mask(3, 5, 0, np.random.default_rng(0)).all()


def test_a_thinned_pool_gives_positions_in_the_whole_pool(scene):
    features = np.tile(embeddings(1), (400, 1))
    features[300:] = embeddings(100, seed=1)
    task, state = scene(rows=400, features=features, labelled_features=features[:3])
    assert GCNAL(task, 0, most_rows=60, steps=3).select(state, 5).min() >= 300
    assert len(set(GCNAL(task, 0, most_rows=1, steps=3).select(state, 70))) == 70


def test_one_unit_that_is_never_positive_still_gives_a_query(scene):
    task, state = scene(features=embeddings(40), labelled_features=embeddings(3, seed=1))
    assert [len(set(GCNAL(task, seed, width=1, steps=4).select(state, 5))) for seed in range(6)] == [5] * 6


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_divergence_is_named(scene):
    task, state = scene()
    with pytest.raises(DivergenceError, match="Lower learning_rate"):
        GCNAL(task, 0, learning_rate=1e30, steps=3).select(state, 5)
