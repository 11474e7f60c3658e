import dataclasses

import numpy as np
import pytest
from support import made_up_bank, play, unit

from apl_gym.data.junk import JUNK
from apl_gym.envs import task_source
from apl_gym.envs.tasks import FAMILIES, task_sources
from apl_gym.errors import InputError
from apl_gym.wrappers import TaskSampler

BANK = made_up_bank(n_classes=30, per_class=125, dim=24, views=1)
TEN = made_up_bank(n_classes=10, per_class=80, views=0)


def draws(tasks, count=20, bank=BANK, **keywords):
    (source,), rng = task_sources(bank, tasks, **keywords), np.random.default_rng(0)
    return [source.draw(rng) for _ in range(count)]


def sizes(task):
    return sorted(np.bincount(task.labels[task.labels != JUNK]).tolist(), reverse=True)


def test_a_clean_task_is_even_and_shuffled_and_its_classes_are_among_the_twenty_nearest_to_one():
    nearest = [set(row) for row in np.argsort(-BANK.text @ BANK.text.T)[:, :20]]
    for task in draws(FAMILIES["clean"]):
        assert (sizes(task), task.rounds, task.query_size, task.faults) == ([32] * 10, 8, 10, {})
        assert len(set(task.rows)) == 320
        assert np.count_nonzero(np.diff(task.labels)) > 250
        np.testing.assert_array_equal(task.classes[task.labels], BANK.pool_labels[task.rows])
        assert any(near >= set(task.classes) for near in nearest)


def test_a_long_tail_falls_geometrically_and_a_class_gives_no_more_than_it_has():
    tasks = draws(FAMILIES["long_tail"])
    assert sizes(tasks[0]) == [120, 80, 53, 35, 23, 15, 10, 7, 5, 3]
    assert len({np.bincount(task.labels).argmax() for task in tasks}) > 5
    assert sizes(draws(FAMILIES["long_tail"], 1, TEN)[0])[:3] == [80, 80, 53]


def test_junk_comes_from_few_or_many_classes_outside_the_task():
    counts = set()
    for task in draws(FAMILIES["junk"]):
        origins = BANK.pool_labels[task.rows[task.labels == JUNK]]
        assert (sizes(task), len(origins), len(set(task.rows))) == ([20] * 10, 200, 400)
        assert not set(origins) & set(task.classes)
        counts.add(len(set(origins)))
    assert min(counts) <= 3 < 10 < max(counts)


def test_a_bank_of_ten_classes_leaves_three_for_junk_unless_it_has_its_own():
    (task,) = draws(FAMILIES["junk"], 1, TEN)
    assert (sizes(task), (task.labels == JUNK).sum()) == ([20] * 7, 140)
    labels = np.where(np.arange(800) % 2, JUNK, TEN.pool_labels)
    bank = dataclasses.replace(TEN, pool_labels=labels)
    (task,) = draws(FAMILIES["junk"], 1, bank)
    assert sizes(task) == [20] * 10
    np.testing.assert_array_equal(task.labels, labels[task.rows])
    assert (draws(FAMILIES["clean"], 1, bank)[0].labels != JUNK).all()


def test_near_copies_come_in_bursts_and_lie_beside_their_originals():
    (task,) = draws(FAMILIES["near_copies"], 1)
    places, others, blends = task.copies
    is_original = np.isin(np.arange(320), places, invert=True)
    assert np.bincount(task.labels[is_original]).tolist() == [16] * 10
    assert set(task.rows[places]) | set(others) <= set(task.rows[is_original])
    assert (others != task.rows[places]).all()
    assert 0.05 <= blends.min() < blends.max() <= 0.25
    assert np.sort(np.bincount(task.rows[places]))[-16:].sum() > 80
    expected = unit((1 - blends[:, None]) * BANK.pool[task.rows[places]] + blends[:, None] * BANK.pool[others])
    np.testing.assert_allclose(task.bank.pool[places], expected, atol=1e-6)
    assert (task.bank.pool_views[places, 0] * expected).sum(axis=1).min() > 0.9
    np.testing.assert_array_equal(task.classes[task.labels], BANK.pool_labels[task.rows])


def test_wrong_answers_name_any_other_class_and_spare_junk():
    tasks = draws(FAMILIES["wrong_answers"], junk=0.2)
    labels, answers = (np.concatenate([getattr(task, name) for task in tasks]) for name in ("labels", "answers"))
    np.testing.assert_array_equal(answers == JUNK, labels == JUNK)
    assert (answers != labels)[labels != JUNK].mean() == pytest.approx(0.2, abs=0.02)
    assert set(answers[labels == 0]) == set(range(10))


def test_misleading_names_swap_half_the_names_with_their_embeddings():
    (task,) = draws(FAMILIES["misleading_names"], 1)
    borne = np.array([BANK.class_names.index(name) for name in task.bank.class_names])
    assert ((borne != task.classes).sum(), set(borne)) == (5, set(task.classes))
    np.testing.assert_array_equal(task.bank.text, BANK.text[borne])


def test_merged_classes_join_neighbours():
    pairs = unit(np.repeat(np.eye(24)[:15], 2, axis=0) + 0.05 * np.random.default_rng(0).normal(size=(30, 24)))
    tasks = draws(
        {"classes": 2, "merged": 2, "pool_per_class": 200, "imbalance": 1, "related": 0},
        bank=dataclasses.replace(BANK, text=pairs),
    )
    assert np.mean([task.members[:, 0] // 2 == task.members[:, 1] // 2 for task in tasks]) > 0.8
    for task in tasks:
        assert (sizes(task), len(set(task.members.ravel()))) == ([200, 200], 4)
        assert (task.members[task.labels] == BANK.pool_labels[task.rows, None]).any(axis=1).all()
        np.testing.assert_allclose(task.text, unit(pairs[task.members].mean(axis=1)), atol=1e-6)


def test_families_are_drawn_as_often_as_they_are_listed_and_may_be_mixed():
    tasks = draws({"families": "junk,junk,junk,long_tail", "mixed": 0.5, "classes": 3}, 300)
    assert np.mean([task.family == "junk" for task in tasks]) == pytest.approx(0.75, abs=0.07)
    assert np.mean([len(task.faults) == 2 for task in tasks]) == pytest.approx(0.5, abs=0.08)
    assert {name for task in tasks for name in task.faults} == {"junk", "long_tail"}
    assert {task.family for task in draws({"families": "all"}, 60)} == set(FAMILIES)


def test_strengths_without_families_give_every_task_those_faults():
    for task in draws({"junk": 0.5, "noise_rate": (0.1, 0.2)}):
        assert (task.faults.keys(), task.faults["junk"]) == ({"junk", "wrong_answers"}, 0.5)
    assert not any(task.faults for task in draws({"junk": 0.5, "families": "clean"}))


def test_initial_labels_may_nearly_fill_a_pool_and_a_rare_one_that_is_too_small_is_skipped(monkeypatch):
    assert all(len(task.rows) == 320 for task in draws(FAMILIES["near_copies"], initial_labels=319))
    monkeypatch.setattr(task_source, "_TRIAL_DRAWS", 1)
    ranges = {"classes": 2, "pool_per_class": (1, 12), "imbalance": 1}
    assert min(len(task.rows) for task in draws(ranges, 60)) == 2
    assert min(len(task.rows) for task in draws(ranges, 60, initial_labels=2)) == 4


def test_an_env_keyword_fixes_its_fault_for_every_task():
    fixed = {"long_tail": 8, "junk": 0.25, "near_copies": 0.1, "misleading_names": 0.3}
    for task in draws({"families": "all"}, noise_rate=0.4, **fixed):
        assert task.faults == fixed | {"wrong_answers": 0.4}
    assert not any(task.faults for task in draws({"families": "junk"}, junk=0))
    env = TaskSampler(
        TEN, tasks={"classes": 4, "pool_per_class": 20, "imbalance": 1}, junk=0.25, noise_rate=1, rounds=2
    )
    info = play(env)[-1][2]
    assert (env.task.pool_size, (env.current.bank.pool_labels == JUNK).sum()) == (80, 20)
    assert info["wrong_labels"] == info["labels_used"] - info["junk_labels"] > 0


@pytest.mark.parametrize(
    "ranges",
    [
        {"classes": (2, 12), "pool_per_class": (1, 9), "merged": (1, 3), "long_tail": (1, 100)},
        {"classes": (2, 4), "pool_per_class": (60, 400), "junk": (0, 0.95), "near_copies": (0, 0.95)},
        {"classes": "all", "pool_per_class": (2, 30)},
    ],
)
def test_every_task_lies_within_its_sources_bounds(ranges):
    for task in draws({"families": "all", "mixed": 0.4} | ranges, 150, TEN):
        source, count = task.source, len(task.members)
        assert source.class_counts[0] <= count <= source.class_counts[1]
        assert count <= len(task.rows) <= source.largest_pool
        assert len(task.held_out["val"][0]) <= source.largest_held_out("val")
        assert task.query_size <= source.largest_query
        assert set(task.labels) - {JUNK} == set(range(count))


@pytest.mark.parametrize(
    ("tasks", "keywords", "message"),
    [
        ({"families": "long_tale"}, {}, "Did you mean 'long_tail'"),
        ({"families": []}, {}, "tasks.families"),
        ({"junk": 1}, {}, "tasks.junk"),
        ({"families": "junk"}, {"bank": made_up_bank(n_classes=2)}, "a third class"),
        ({"families": "wrong_answers"}, {"noise": "pair", "noise_rate": 0.1}, "symmetric noise"),
        ({"merged": 2, "classes": "all"}, {}, "tasks.merged"),
        ({}, {"pool_share": 0.5}, "pool_share"),
        ("junk", {}, "must be a dict"),
        ({"long_tail": True}, {}, "such as 20"),
        ({}, {"long_tail": True}, "such as 20"),
        ({}, {"wrong_answers": 0.2}, "that family is noise_rate"),
        ({}, {"families": "junk"}, "also take tasks.families"),
        (FAMILIES["near_copies"], {"initial_labels": 320}, "must be below 320"),
    ],
)
def test_bad_ranges_are_refused(tasks, keywords, message):
    with pytest.raises(InputError, match=message):
        draws(tasks, **{"bank": TEN} | keywords)
