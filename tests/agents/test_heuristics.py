import dataclasses
from collections import Counter

import numpy as np
import pytest
from scipy.spatial.distance import cdist
from scipy.stats import chisquare, entropy

import apl_agents
from apl_agents.heuristics import diversity
from apl_gym.core.state import gradient_embeddings

SELECTING = ["entropy", "margin", "coreset", "badge"]


def picked(name, task, state, seed=0):
    ids = np.flatnonzero(apl_agents.make(name, task, seed=seed).compute_action(state))
    assert set(ids) <= set(state.indices)
    return set(np.searchsorted(state.indices, ids).tolist())


def test_entropy_agrees_with_scipy_where_some_probabilities_are_zero(scene):
    probabilities = np.random.default_rng(0).dirichlet(np.ones(5), 60)
    probabilities[probabilities < 0.1] = 0
    task, state = scene(probabilities=probabilities / probabilities.sum(axis=1, keepdims=True))
    assert picked("entropy", task, state) == set(np.argsort(-entropy(state.probabilities, axis=1))[:5])


def test_margin_and_entropy_differ_on_a_worked_case(scene):
    task, state = scene(probabilities=[[0.9, 0.1, 0], [0.4, 0.3, 0.3], [0, 0.49, 0.51]], query_size=1)
    assert picked("margin", task, state) == {2}
    assert picked("entropy", task, state) == {1}


@pytest.mark.parametrize("labelled", [1, 300])
@pytest.mark.parametrize(("dim", "shortlist"), [(48, 256), (3, 256), (3, 5), (3, 1000)])
def test_coreset_agrees_with_brute_force(scene, monkeypatch, labelled, dim, shortlist):
    monkeypatch.setattr(diversity, "SHORTLIST", shortlist)
    task, state = scene(rows=400, dim=dim, labels=[0] * labelled, query_size=12)
    expected = []
    for _ in range(12):
        centres = np.concatenate([state.labelled_features, state.features[expected]])
        expected.append(cdist(state.features, centres).min(axis=1).argmax())
    assert picked("coreset", task, state) == set(expected)


def test_factored_distances_agree_with_dense_gradient_embeddings(scene, monkeypatch):
    _, state = scene()
    dense = gradient_embeddings(state)
    monkeypatch.setattr(diversity, "BLOCK", 7)
    gradients, expected = diversity.Points.of(state.residuals, state.features, device="cpu"), cdist(dense, dense) ** 2
    np.testing.assert_allclose(gradients.pairwise_distances(), expected, atol=2e-5)
    np.testing.assert_allclose(
        gradients.distances_to_nearest(gradients[5:20]), expected[:, 5:20].min(axis=1), atol=2e-5
    )


@pytest.mark.parametrize("trials", [2, 256])
def test_badge_draws_as_k_means_plus_plus_does(scene, monkeypatch, trials):
    monkeypatch.setattr(diversity, "MAX_TRIALS", trials)
    # Two pairs of near copies, so that a draw by outdated distances would show.
    probabilities = [[0.5, 0.5, 0], [0.2, 0.8, 0], [0.26, 0.74, 0], [0, 0.3, 0.7], [0, 0.4, 0.6]]
    task, state = scene(probabilities=probabilities, features=np.eye(8, dtype="f")[[0, 1, 1, 2, 2]], query_size=3)
    dense = gradient_embeddings(state).astype(np.float64)
    distances, first = cdist(dense, dense, "sqeuclidean"), np.linalg.norm(dense, axis=1).argmax()
    expected = Counter()
    for second in np.flatnonzero(distances[first]):
        nearest = np.minimum(distances[first], distances[second])
        for third in np.flatnonzero(nearest):
            chance = distances[first, second] / distances[first].sum() * nearest[third] / nearest.sum()
            expected[frozenset([first, second, third])] += 2000 * chance
    agent = apl_agents.make("badge", task, seed=0)
    seen = Counter(frozenset(np.flatnonzero(agent.weights(state))) for _ in range(2000))
    assert seen.keys() == expected.keys()
    assert chisquare([seen[key] for key in expected], list(expected.values())).pvalue > 0.001


@pytest.mark.parametrize("name", SELECTING + [f"{name}_pcb" for name in SELECTING])
@pytest.mark.parametrize("kinds", [1, 3])
@pytest.mark.parametrize("certain", [False, True], ids=["identical rows", "all-zero gradients"])
def test_no_sample_is_picked_twice(scene, name, kinds, certain):
    _, few = scene(rows=kinds, dim=64)
    repeat = np.arange(90) % kinds
    probabilities = np.eye(4)[repeat] if certain else few.probabilities[repeat]
    task, state = scene(probabilities=probabilities, dim=64, features=few.features[repeat], query_size=7)
    assert len(picked(name, task, state)) == 7


def test_badge_takes_a_faint_new_row_before_a_copy_of_a_picked_one(scene):
    _, few = scene(rows=2, dim=768)
    probabilities = [[0.4, 0.3, 0.2, 0.1]] * 30 + [[1 - 1e-5, 1e-5, 0, 0]]
    task, state = scene(probabilities=probabilities, dim=768, features=few.features[[0] * 30 + [1]], query_size=2)
    assert all(30 in picked("badge", task, state, seed) for seed in range(10))


@pytest.mark.parametrize("name", [*SELECTING, "badge_pcb", "psp", "psp_pcb"])
def test_read_only_float64_and_reversed_arrays_give_the_same_action(scene, name):
    task, state = scene()
    odd = {key: getattr(state, key)[::-1].astype(np.float64)[::-1] for key in ("features", "residuals")}
    odd["probabilities"] = np.asfortranarray(state.probabilities)
    for array in odd.values():
        array.flags.writeable = False
    plain, other = (
        apl_agents.make(name, task, seed=0).compute_action(shown)
        for shown in (state, dataclasses.replace(state, **odd))
    )
    np.testing.assert_allclose(plain, other, rtol=1e-5)


def test_the_environment_labels_the_rows_that_were_meant_as_the_pool_shrinks(make_env):
    env = make_env(rounds=6)
    agent = apl_agents.make("entropy", env)
    obs, _ = env.reset(seed=0)
    obs, *_ = env.step(agent.compute_action(obs))
    for _ in range(5):
        meant = obs["indices"][np.argsort(-entropy(obs["probabilities"], axis=1))[:4]]
        obs, *_ = env.step(agent.compute_action(obs))
        assert set(obs["labelled_indices"][-4:]) == set(meant)


def test_all_heuristics_share_the_first_query(make_env, play):
    env = make_env(rounds=1)
    names = [name + suffix for name in ["random", *SELECTING] for suffix in ("", "_pcb")]
    firsts = [play(apl_agents.make(name, env, seed=seed), env, seed=5) for seed, name in enumerate(names)]
    assert all(first == firsts[0] for first in firsts)
    assert play(apl_agents.make("random", env), env, seed=6) != firsts[0]
