"""The linear form of `learned`, which stored weights still play."""

import dataclasses
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
import torch
from support import made_up_bank, unit

import apl_agents
from apl_agents.learned.linear import (
    FORMAT,
    NAMES,
    STAGES,
    like_herding,
    pick_batch,
    save_weights,
    weights_at_stage,
)
from apl_agents.learned.linear_features import RIDGE, Coverage, LinearModel, PoolFeatures
from apl_agents.settings import HerdingSettings
from apl_bench.studies.train import episode_area
from apl_gym.errors import InputError

FIRST = Path(__file__).with_name("learned-version-1.safetensors")  # shipped with 214020c


def table_of(**weights):
    table = np.zeros((len(STAGES), len(NAMES)), np.float32)
    for name, value in weights.items():
        table[:2, NAMES.index(name)] = value
    return table


def saved(path, table):
    save_weights(path, {"weights": table}, "a test")
    return path


def chosen(task, state, checkpoint=FIRST):
    return np.flatnonzero(apl_agents.make("learned", task, seed=0, checkpoint=checkpoint).weights(state))


def test_the_untrained_policy_is_herding_and_a_trained_one_is_not(make_env, play, tmp_path):
    env = make_env(data=made_up_bank(n_classes=5, per_class=40, noise=0.4))
    start = saved(tmp_path / "start", like_herding(HerdingSettings()))
    herded = play(apl_agents.make("herding", env), env)
    assert play(apl_agents.make("learned", env, checkpoint=start), env) == herded
    assert play(apl_agents.make("learned", env, checkpoint=FIRST), env) != herded


def test_coverage_gains_after_picks_are_those_computed_afresh():
    rng = np.random.default_rng(0)
    points = unit(rng.normal(size=(300, 5)))
    similar, worth = np.exp(points @ points.T - 1), rng.random(300)
    coverage = Coverage(similar, np.zeros(300), worth)
    for row in (3, 200, 17):
        coverage.add(row)
    covered = similar[[3, 200, 17]].max(axis=0)
    expected = [worth @ np.maximum(covered, row) - worth @ covered for row in similar]
    np.testing.assert_allclose(coverage.gains, expected, atol=1e-4)


@pytest.mark.parametrize("labels", [(), (0, 1, 1), (0, 1, 2, 3) * 3])  # none, fewer than the dimensions, and more
def test_the_linear_models_gains_are_those_of_refitting_it(scene, labels):
    _, state = scene(rows=20, labels=labels)
    seen, worth = PoolFeatures.of(state, slice(None), "cpu"), np.linspace(0.1, 1, 20, dtype=np.float32)
    mean = np.concatenate([state.features, state.labelled_features]).mean(axis=0)
    points, anchors = unit(state.features - mean).astype(float), unit(state.labelled_features - mean)
    told = np.eye(4)[list(labels)] - 1 / 4

    def inverse(rows):
        inputs = np.concatenate([anchors, points[rows]])
        return np.linalg.inv(inputs.T @ inputs + RIDGE * np.eye(8)), inputs

    opinion = seen.errors + points @ inverse([])[0] @ anchors.T @ told
    assert (opinion > -1 / 4).all()  # centred probabilities, if the model's predictions were right

    def refitted(rows):
        matrix, inputs = inverse(rows)
        errors = opinion - points @ matrix @ inputs.T @ np.concatenate([told, opinion[rows]])
        return np.array([worth @ (RIDGE * points @ matrix @ points.T).diagonal(), worth @ (errors**2).sum(axis=1)])

    model = LinearModel(seen.covariance, seen.errors, worth, 3)
    for row in (4, 11):
        model.add(row)
    expected = np.array([refitted([4, 11]) - refitted([4, 11, row]) for row in range(20)])
    np.testing.assert_allclose(np.c_[model.variance_gains(), model.error_gains()], expected, atol=1e-4)


def test_a_batch_takes_account_of_its_own_classes(scene):
    predicted = np.repeat([0, 1, 2], [30, 5, 5])
    _, state = scene(probabilities=np.eye(3)[predicted], labels=(0, 0, 0, 1))
    picks = pick_batch(table_of(class_count=-1), PoolFeatures.of(state, slice(None), "cpu"), 5)
    assert np.bincount(predicted[picks], minlength=3).tolist() == [0, 2, 3]


def test_the_stages_blend_by_labels_per_class():
    table = np.outer([1, 10, 100], np.ones(len(NAMES)))
    assert [weights_at_stage(table, labels)["doubt"] for labels in (0, 0.5, 1, 8, 99)] == [1, -44.5, -90, 110, 110]


def test_the_picks_ignore_the_order_of_classes_and_the_basis_and_width_of_embeddings(scene):
    task, state = scene(rows=60, labels=(0, 1, 1, 3, 2))
    basis = np.linalg.qr(np.random.default_rng(1).normal(size=(30, 8)))[0].T.astype(np.float32)
    order = np.array([2, 0, 3, 1])
    other = dataclasses.replace(
        state,
        features=state.features @ basis,
        labelled_features=state.labelled_features @ basis,
        probabilities=state.probabilities[:, order],
        zero_shot=state.zero_shot[:, order],
        labels=np.argsort(order)[state.labels],
    )
    np.testing.assert_array_equal(chosen(task, other), chosen(task, state))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("labels", [(), (0,), (0, 1, 1, 0)])
@pytest.mark.parametrize(("rows", "query_size"), [(1, 1), (2, 1), (3, 2), (5, 9), (30, 29), (30, 1)])
@pytest.mark.parametrize("kind", ["distinct", "identical", "certain"])
def test_any_pool_gives_a_full_query(scene, kind, rows, query_size, labels):
    given = {"probabilities": np.eye(2)[np.zeros(rows, int)]} if kind == "certain" else {}
    if kind == "identical":
        given = {"features": unit(np.ones((rows, 8))), "labelled_features": unit(np.ones((len(labels), 8)))}
    task, state = scene(rows=rows, n_classes=2, query_size=query_size, labels=labels, **given)
    assert len(chosen(task, state)) == min(rows, query_size)


def test_no_copy_is_picked_while_another_image_is_left(scene, tmp_path):
    images = unit(np.random.default_rng(0).normal(size=(6, 8)))
    which = np.repeat(np.arange(6), [20, 15, 2, 1, 1, 1])
    task, state = scene(features=images[which], labelled_features=images[:1], labels=(0,))
    for settings in ({}, {"checkpoint": saved(tmp_path / "dense", table_of(density=5))}):
        assert which[chosen(task, state, **settings)].tolist() == [1, 2, 3, 4, 5]


def test_a_large_pool_is_thinned_by_the_seed(scene, monkeypatch):
    task, state = scene(rows=500)
    sizes, exp = [], torch.Tensor.exp_
    monkeypatch.setattr(torch.Tensor, "exp_", lambda tensor: sizes.append(tensor.shape) or exp(tensor))
    agents = (apl_agents.make("learned", task, seed, checkpoint=FIRST, most_rows=50) for seed in (0, 0, 1))
    first, again, other = (agent.weights(state) for agent in agents)
    assert set(sizes) == {(50, 50)}
    assert first.sum() == 5
    assert np.flatnonzero(first).max() > 50
    assert (first == again).all()
    assert (first != other).any()


def test_the_first_shipped_weights_still_beat_random_queries(make_env):
    env = make_env(data="demo").unwrapped
    by_chance = np.mean([episode_area(apl_agents.make("random", env), env, seed) for seed in range(5)])
    assert episode_area(apl_agents.make("learned", env, checkpoint=FIRST), env, 0) > by_chance + 0.02


def test_the_labelling_tool_lists_junk_as_labelled_for_this_form_alone(scene):
    """It reads no junk keys, so it would ask about the junk's neighbours in every batch."""
    task, _ = scene()
    for name in ("learned", "learned_pcb"):
        assert not apl_agents.make(name, task, checkpoint=FIRST).reads_junk
        assert apl_agents.make(name, task).reads_junk


GOOD = {"format": FORMAT.name, "version": "1"}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "Cannot read"),
        (b"", "Cannot read"),
        (safetensors.numpy.save({"weights": table_of()}, GOOD)[:-9], "Cannot read"),
        (safetensors.numpy.save({"weights": table_of()}, {"format": "apl-gym psp"}), "not the weights of a policy"),
        (safetensors.numpy.save({"other": table_of()}, GOOD), "Cannot read"),
        (safetensors.numpy.save({"weights": table_of()[:2]}, GOOD), "wrong shape"),
        (safetensors.numpy.save({"weights": table_of(doubt=np.nan)}, GOOD), "not finite"),
    ],
    ids=["absent", "empty", "cut", "psp", "no weights", "shape", "nan"],
)
def test_a_bad_weights_file_is_refused_by_name(scene, tmp_path, content, message):
    if content is not None:
        (tmp_path / "mine").write_bytes(content)
    with pytest.raises(InputError, match=message) as caught:
        apl_agents.make("learned", scene()[0], checkpoint=tmp_path / "mine")
    assert "mine" in str(caught.value)
