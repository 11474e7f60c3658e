import numpy as np
import pytest
from support import unit

import apl_agents
from apl_agents.heuristics import herding


def greedy(state, width, power):
    """The objective, recomputed whole for every candidate."""
    both = np.concatenate([state.features, state.labelled_features]).astype(np.float64)
    both = unit(both - both.mean(axis=0))
    rows = len(state.features)
    similar = np.exp(-((both[:, None] - both[None, :rows]) ** 2).sum(axis=2) / width)
    ordered = np.sort(state.probabilities, axis=1)
    worth = (1 - ordered[:, -1] + ordered[:, -2]) ** power if len(state.labels) else np.ones(rows)
    chosen = list(range(rows, len(both)))
    for _ in range(state.query_size):
        free = [row for row in range(rows) if row not in chosen]
        chosen.append(max(free, key=lambda row: similar[[*chosen, row]].max(axis=0) @ worth))
    return sorted(row for row in chosen if row < rows)


def picks(task, state, seed=0, **settings):
    return np.flatnonzero(apl_agents.make("herding", task, seed, **settings).weights(state)).tolist()


@pytest.mark.parametrize("labels", [(), (0, 1, 1)])
@pytest.mark.parametrize(("width", "power"), [(0.6, 1), (2, 0), (1, 3)])
def test_it_picks_what_plain_greedy_coverage_does(scene, labels, width, power):
    task, state = scene(rows=60, dim=4, labels=labels)
    assert picks(task, state, width=width, uncertainty=power) == greedy(state, width, power)


def test_the_first_query_takes_one_image_from_each_cluster(scene):
    clusters = np.repeat(np.arange(4), [40, 20, 10, 10])
    features = unit(np.eye(8)[clusters] + 0.03 * np.random.default_rng(0).normal(size=(80, 8)))
    task, state = scene(rows=80, query_size=4, labels=(), features=features)
    assert clusters[picks(task, state)].tolist() == [0, 1, 2, 3]


def test_copies_and_a_certain_classifier_still_give_a_full_query(scene):
    task, state = scene(features=unit(np.ones((40, 8))), probabilities=np.eye(4)[np.zeros(40, int)])
    assert len(picks(task, state)) == 5


def test_a_large_pool_is_thinned_by_the_seed(scene):
    task, state = scene(rows=300)
    first, again, other = (picks(task, state, seed, most_rows=30) for seed in (0, 0, 1))
    assert len(first) == 5
    assert first == again != other


def test_a_query_above_most_rows_keeps_the_kernel_small_and_still_spreads(scene, monkeypatch):
    sizes, herd = [], herding.herd
    monkeypatch.setattr(herding, "herd", lambda similar, *rest: sizes.append(len(similar)) or herd(similar, *rest))
    clusters = np.arange(400) % 40
    task, state = scene(rows=400, dim=40, query_size=40, labels=(), features=unit(np.eye(40)[clusters]))
    chosen = picks(task, state, most_rows=20)
    assert (len(chosen), max(sizes)) == (40, 20)
    assert len(set(clusters[chosen])) > 30  # 26 at random
