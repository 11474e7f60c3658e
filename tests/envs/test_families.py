"""Hard pools: what each keyword does to an episode, alone and with the others."""

import dataclasses
import pickle

import numpy as np
import pytest
import torch
from support import made_up_bank, made_up_env, play, unit

from apl_gym.errors import InputError

BANK = made_up_bank(n_classes=6, per_class=40)
ALL = {"long_tail": 8, "junk": 0.3, "near_copies": 0.25, "misleading_names": 0.5, "pool_share": 0.8, "noise_rate": 0.2}


def whole_pool(seed=0, bank=BANK, **keywords):
    """Label a whole draw in one round, and return the env with the first observation."""
    env = made_up_env(bank, rounds=1, query_size=1, self_training=False, **keywords)
    obs, _ = env.reset(seed=seed)
    env.episode.tell(env._oracle.ask(obs["indices"]))
    return env, obs


def with_junk(every):
    labels = BANK.pool_labels.copy()
    labels[::every] = -1
    return dataclasses.replace(BANK, pool_labels=labels)


def test_a_long_tail_falls_geometrically_and_each_seed_has_other_rare_classes():
    sizes = [np.bincount(whole_pool(seed, long_tail=32)[0].right_answers) for seed in range(4)]
    assert all(sorted(each) == pytest.approx([1.25, 2.5, 5, 10, 20, 40], abs=0.5) for each in sizes)
    assert len({each.argmin() for each in sizes}) > 1


def test_a_long_tail_has_one_size_on_uneven_classes():
    labels = np.repeat(range(6), [130, 40, 40, 20, 7, 3])
    bank = dataclasses.replace(BANK, pool_labels=labels)
    sizes = [np.bincount(whole_pool(seed, bank, long_tail=10)[0].right_answers) for seed in range(6)]
    assert len({tuple(sorted(each)) for each in sizes}) == 1
    assert sizes[0].max() == pytest.approx(10 * sizes[0].min(), rel=0.1)
    assert len({each.argmax() for each in sizes}) > 1


def test_accuracy_and_validation_scores_are_balanced_with_a_long_tail():
    rows = np.r_[0:40, 40:240:8]
    uneven = {name: BANK.arrays[name][rows] for name in ("val", "val_labels", "test", "test_labels")}
    bank = dataclasses.replace(BANK, **uneven)

    def means(env, part):
        logits = env.episode.learner.logits(torch.tensor(bank.embeddings[part])).log_softmax(dim=1).numpy()
        labels = bank.labels[part]
        values = np.stack([logits.argmax(axis=1) == labels, logits[np.arange(len(labels)), labels]])
        return values.mean(axis=1), np.mean([values[:, labels == each].mean(axis=1) for each in range(6)], axis=0)

    for keywords, is_balanced in [({"long_tail": 4}, 1), ({"balanced": 1}, 1), ({"long_tail": 4, "balanced": 0}, 0)]:
        env = made_up_env(bank, reward="likelihood", initial_labels=3, **keywords)
        env.reset(seed=0)
        before = means(env, "val")[is_balanced][1]
        _, reward, _, _, info = env.step(np.ones(env.task.pool_size))
        assert info["accuracy"] == pytest.approx(means(env, "test")[is_balanced][0])
        assert info["accuracy"] != pytest.approx(means(env, "test")[1 - is_balanced][0])
        assert reward == pytest.approx(means(env, "val")[is_balanced][1] - before, abs=1e-4)


@pytest.mark.parametrize(("share", "n_classes"), [(0.1, 5), (0.3, 4), (0.7, 3)])
def test_junk_comes_from_classes_that_are_set_aside(share, n_classes):
    env, _ = whole_pool(junk=share)
    answers, names = env.right_answers, env.episode.pool.classes.names
    assert (answers == -1).mean() == pytest.approx(share, abs=0.01)
    assert env.task.n_classes == len(names) == n_classes
    assert len(env.bank.test) == len(env.bank.val) == 40 * n_classes
    were = np.array(BANK.class_names)[BANK.pool_labels[env.labelled_rows]]
    assert list(were[answers >= 0]) == [names[label] for label in answers[answers >= 0]]
    assert not set(were[answers < 0]) & set(names)
    assert [BANK.class_names[BANK.test_labels[(row == BANK.test).all(axis=1)][0]] for row in env.bank.test] == [
        names[label] for label in env.bank.test_labels
    ]


@pytest.mark.parametrize(
    ("keywords", "share"),
    [({}, 0.25), ({"junk": 0}, 0), ({"junk": 0.1}, 0.1), ({"junk": 0.4}, 0.4), ({"long_tail": 4}, 0.25)],
)
def test_a_banks_own_junk_is_used_and_no_class_is_set_aside(keywords, share):
    env, _ = whole_pool(bank=with_junk(4), **keywords)
    assert env.task.n_classes == 6
    assert (env.right_answers == -1).mean() == pytest.approx(share, abs=0.01)
    np.testing.assert_array_equal(env.right_answers, env.bank.pool_labels[env.labelled_rows])


def test_junk_costs_a_label_and_is_counted():
    env = made_up_env(BANK, junk=0.5, query_size=8)
    *_, (obs, _, info) = steps = play(env)
    assert info["labels_used"] == 24 == len(obs["labels"]) + info["junk_labels"]
    assert info["junk_labels"] == len(obs["junk_indices"]) == (env.bank.pool_labels[env.labelled_rows] == -1).sum() > 0
    assert list(env.labelled_rows) == [row for _, _, info in steps[1:] for row in info["queried"]]
    assert info["wrong_labels"] == 0


def test_a_confusion_matrix_of_all_the_classes_suits_those_that_stay():
    env, _ = whole_pool(junk=0.3, noise=np.roll(np.eye(6), 1, axis=1))
    names, is_class = env.bank.class_names, env.right_answers >= 0
    for right, given in zip(env.right_answers[is_class], env.episode.labelled.labels, strict=True):
        following = BANK.class_names[(BANK.class_names.index(names[right]) + 1) % 6]
        assert names[given] == (following if following in names else names[right])


def test_near_copies_lie_beside_their_originals_in_bursts():
    env, obs = whole_pool(near_copies=0.5)
    rows, pool = env.labelled_rows, env.episode.pool
    cosines = (obs["features"] * BANK.pool[rows]).sum(axis=1)
    is_copy = cosines < 1 - 1e-5
    assert (is_copy.sum(), env.task.pool_size) == (240, 480)
    assert cosines.min() > 0.93
    np.testing.assert_array_equal(env.right_answers, BANK.pool_labels[rows])
    assert np.sort(np.bincount(rows[is_copy]))[-24:].sum() > 150
    np.testing.assert_allclose(np.linalg.norm(obs["features"], axis=1), 1, atol=1e-5)
    zero_shot = torch.tensor(20 * obs["features"] @ BANK.text.T).softmax(dim=1)
    np.testing.assert_allclose(obs["zero_shot"], zero_shot, atol=1e-4)

    views = pool.views(obs["indices"])
    np.testing.assert_array_equal((views.numpy() * BANK.pool_views[rows]).sum(axis=2)[:, 0] < 1 - 1e-5, is_copy)
    [batch] = pool.view_batches(obs["indices"], with_plain=True)
    torch.testing.assert_close(batch.features, torch.cat([torch.tensor(obs["features"])[:, None], views], dim=1))
    torch.testing.assert_close(batch.zero_shot, (20 * batch.features @ torch.tensor(BANK.text).T).softmax(dim=2))


@pytest.mark.parametrize(("share", "count"), [(0.01, 2), (0.5, 3), (1, 6)])
def test_misleading_names_are_swapped_among_themselves_anew_for_each_seed(share, count):
    swaps = set()
    for seed in range(3):
        env, _ = whole_pool(seed, misleading_names=share)
        pairs = set(zip(BANK.pool_labels[env.labelled_rows], env.episode.answers.labels, strict=True))
        assert len(pairs) == len({new for _, new in pairs}) == 6
        assert sum(old != new for old, new in pairs) == count
        swaps.add(frozenset(pairs))
    assert len(swaps) > 1


def test_labels_overcome_misleading_names_on_the_held_out_sets_too():
    bank = made_up_bank(noise=0.1)
    steps = play(made_up_env(bank, misleading_names=1, query_size=20, reward="accuracy"))
    assert steps[0][2]["accuracy"] < 0.2 < 0.9 < steps[-1][2]["accuracy"]
    assert sum(reward for _, reward, _ in steps) > 0.7


@pytest.mark.parametrize(
    "keywords", [{"learner": "coop"}, {"descriptions": {f"thing {n}": ["x" * n] for n in (1, 2, 3)}}]
)
def test_prompts_and_descriptions_are_misled_too(keywords, tiny_clip):
    names = ("thing 1", "thing 2", "thing 3")
    bank = made_up_bank(n_classes=3, views=0, class_names=names, backbone=str(tiny_clip), template=None)
    keywords = keywords | {"prompt": {"steps": 1}, "precision": "fp32", "rounds": 1, "self_training": False}
    misled = made_up_env(bank, misleading_names=1, **keywords)
    steps = play(misled)
    renaming = np.zeros(3, int)
    renaming[bank.pool_labels[misled.labelled_rows]] = misled.right_answers
    renaming[np.setdiff1d(range(3), bank.pool_labels[misled.labelled_rows])] = np.setdiff1d(
        range(3), misled.right_answers
    )
    assert (renaming != range(3)).all()
    mislabelled = dataclasses.replace(bank, **{f"{part}_labels": renaming[each] for part, each in bank.labels.items()})
    for (obs, _, info), (expected, _, wanted) in zip(steps, play(made_up_env(mislabelled, **keywords)), strict=True):
        np.testing.assert_array_equal(obs["probabilities"], expected["probabilities"])
        assert info["accuracy"] == wanted["accuracy"]


def test_each_seed_keeps_its_own_share_whatever_the_labels_and_the_learner():
    def rows(seed, bank=BANK, **keywords):
        return set(whole_pool(seed, bank, pool_share=0.5, **keywords)[0].labelled_rows)

    assert len(rows(0)) == len(rows(1)) == 120
    assert rows(0) != rows(1)
    assert rows(0) == rows(0, with_junk(3)) == rows(0, learner="transductive", misleading_names=0.5)


@pytest.mark.parametrize("learner", ["residual", "transductive"])
def test_rows_that_were_not_drawn_change_nothing(learner):
    keywords = ALL | {"learner": learner}
    env, _ = whole_pool(**keywords)
    np.testing.assert_allclose(
        env.episode.pool.mean, env.episode.pool.features(np.arange(env.task.pool_size)).mean(0), atol=1e-6
    )
    is_out = ~np.isin(np.arange(240), env.labelled_rows)
    pool, views = BANK.pool.copy(), BANK.pool_views.copy()
    pool[is_out] = views[is_out] = unit(np.ones(16))
    banks = BANK, dataclasses.replace(BANK, pool=pool, pool_views=views)
    one, other = (play(made_up_env(bank, **keywords | {"query_size": 1})) for bank in banks)
    np.testing.assert_equal(one, other)


def test_the_budget_always_fits():
    for keywords in ({}, ALL):
        env = made_up_env(BANK, rounds=5, query_size=10, initial_labels=7, **keywords | {"pool_share": 0.01})
        assert play(env)[-1][2]["labels_used"] == 57
        assert env.task.pool_size <= 60
    assert made_up_env(BANK, rounds=99, pool_share=0.5).task.pool_size == 240
    obs, _ = made_up_env(BANK, shots=38, rounds=0, pool_share=0.8).reset(seed=0)
    assert list(np.bincount(obs["labels"])) == [38] * 6


def test_initial_rows_are_in_every_draw():
    env, rows = made_up_env(BANK, **ALL), [239, 0, 1, 2, 3, 4, 5, 100]
    for seed in range(4):
        obs, _ = env.reset(seed=seed, options={"initial_labels": rows})
        assert list(env.labelled_rows) == rows
        np.testing.assert_allclose(env.episode.pool.features(env.episode.answers.ids), BANK.pool[rows], atol=1e-6)
        assert len(obs["indices"]) == env.task.pool_size - 8
    for too_many in (200, list(range(200))):
        with pytest.raises(InputError, match="initial_labels asks for 200"):
            env.reset(options={"initial_labels": too_many})


def test_all_families_together_keep_their_shares_and_the_spaces():
    env = made_up_env(BANK, **ALL)
    for seed in range(3):
        steps = play(env, seed)
        assert len(steps[0][0]["indices"]) == env.task.pool_size == env.action_space.shape[0]
        assert all(obs in env.observation_space for obs, _, _ in steps)
        whole, obs = whole_pool(seed, **ALL)
        assert (whole.right_answers == -1).mean() == pytest.approx(0.3, abs=0.02)
        assert 1 - len(set(whole.labelled_rows)) / len(obs["indices"]) == pytest.approx(0.25, abs=0.02)
    np.testing.assert_equal(play(env, 2), steps)
    env.reset(seed=5)
    action = np.ones(env.task.pool_size)
    for twin in (env.clone(), pickle.loads(pickle.dumps(env))):
        np.testing.assert_equal(twin.step(action), env.clone().step(action))


def test_a_drawn_pool_is_rendered():
    env = made_up_env(made_up_bank(per_class=2), near_copies=0.2, rounds=1, render_mode="rgb_array")
    play(env)
    assert env.render().shape == (720, 960, 3)


def test_what_the_data_cannot_give_is_warned_of():
    with pytest.warns(UserWarning, match="too few images for long_tail=100: its classes have 40 to 1"):
        made_up_env(BANK, long_tail=100)
    with pytest.warns(UserWarning, match="only 10 images of junk, so junk=0.5 leaves out 96%"):
        made_up_env(with_junk(24), junk=0.5)


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"long_tail": 0.5}, "long_tail=0.5"),
        ({"junk": 1}, "junk=1"),
        ({"near_copies": 30}, "near_copies=30"),
        ({"misleading_names": -1}, "misleading_names=-1"),
        ({"pool_share": 0}, "pool_share=0"),
        ({"junk": 0.2, "data": made_up_bank(n_classes=2)}, "takes three classes"),
        ({"long_tail": 2, "data": with_junk(1)}, "junk"),
    ],
)
def test_bad_settings_are_refused(keywords, message):
    with pytest.raises(InputError, match=message):
        made_up_env(**keywords)
