import dataclasses
import os
import pickle

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.error import ResetNeeded
from gymnasium.utils.env_checker import data_equivalence
from stand_in_device import ELSEWHERE, StandIn, send_envs_elsewhere
from support import made_up_bank, unit

from apl_gym.core.batch_state import UNASKED
from apl_gym.envs import task_cosines, vector
from apl_gym.envs.task_batch import TaskBatch, unsupported_settings
from apl_gym.envs.tasks import FAMILIES, task_settings
from apl_gym.envs.vector import TaskVectorEnv, batch_state
from apl_gym.errors import InputError
from apl_gym.wrappers import TaskSampler


def uneven_validation(bank):
    rows = np.flatnonzero(np.arange(len(bank.val)) % 30 < 5 + 2 * bank.val_labels)
    return dataclasses.replace(bank, val=bank.val[rows], val_labels=bank.val_labels[rows])


BANKS = [
    uneven_validation(made_up_bank(n_classes=12, dim=32, views=0)),
    made_up_bank(n_classes=5, dim=8, seed=1, views=0, logit_scale=50.0),
]
TASKS = {"classes": (3, 6), "pool_per_class": (10, 20), "rounds": (2, 4), "query_per_class": (0.5, 2)}
MIXED = TASKS | {"families": "all", "mixed": 0.3, "merged": (1, 2)}


def make(count=4, **keywords):
    return gym.make_vec("APL-Tasks-v0", count, **{"data": BANKS, "tasks": MIXED} | keywords)


def scores(envs, seed=0):
    return np.random.default_rng(seed).random(envs.action_space.shape)


def history(envs, steps=6, **reset):
    return [envs.reset(**{"seed": 0} | reset), *(envs.step(scores(envs, step)) for step in range(steps))]


def check_against_the_single_env(tasks, count=4, data=BANKS, **keywords):
    """Half the tasks are asked at random, and half about one class, which the learner treats apart."""
    envs = make(count, data=data, tasks=tasks, full_state=True, autoreset_mode="Disabled", **keywords)
    obs, info = envs.reset(seed=7)
    played = [(obs, None, None, None, info)]
    while (running := envs.batch.running).any():
        favour = obs["probabilities"][:, :, 0] * (np.arange(count) % 2)[:, None]
        played.append(envs.advance(scores(envs, len(played)) + 3 * favour, running))
        obs = played[-1][0]

    sampler = TaskSampler(data, tasks=tasks, **keywords)
    for slot, task in enumerate(envs.batch.tasks):
        assert sampler.reset(seed=7 + slot)[1]["bank"] == info["bank"][slot]
        env, asked = sampler.current, played[0][0]["answers"][slot] != UNASKED
        single, single_info = env.reset(seed=0, options={"initial_labels": np.flatnonzero(asked)})
        for obs, rewards, terminated, _, batch_info in played:
            if rewards is not None:
                picked, asked = (obs["answers"][slot] != UNASKED) & ~asked, obs["answers"][slot] != UNASKED
                single, reward, is_over, _, single_info = env.step(picked[env._rows] * 1.0)
                assert (rewards[slot], terminated[slot]) == (pytest.approx(reward, abs=2e-4), is_over)
            rows = env._rows[single["indices"]]
            assert set(rows) == set(np.flatnonzero(obs["mask"][slot]))
            found = obs["probabilities"][slot, rows, : len(task.members)]
            np.testing.assert_allclose(found, single["probabilities"], atol=5e-4)
            np.testing.assert_array_equal(obs["answers"][slot, env._rows[single["labelled_indices"]]], single["labels"])
            assert batch_info["accuracy"][slot] == pytest.approx(single_info["accuracy"], abs=1e-5)
            assert batch_info["labels_used"][slot] == single_info["labels_used"]
            if not env.is_running:
                break
        assert not env.is_running


@pytest.mark.parametrize("family", FAMILIES)
def test_it_gives_the_single_envs_results_in_every_family(family):
    check_against_the_single_env(TASKS | {"families": family})


@pytest.mark.parametrize(
    ("tasks", "keywords"),
    [
        (MIXED, {"reward": "accuracy", "evaluate_on": "test", "initial_labels": 1}),
        (MIXED, {"residual": {"prior": 0.4, "intercept": False, "ridge": 0.1, "scale": 8}}),
        (TASKS | {"pool_per_class": 30}, {"long_tail": 30, "query_size": 12}),  # uneven enough for an intercept
        (TASKS, {"junk": 0.8, "query_size": 1}),  # the first answers are all junk
        (TASKS | {"pool_per_class": 4}, {"query_size": 7, "rounds": 5}),  # the pool runs out
    ],
)
def test_it_gives_the_single_envs_results_under_other_settings(tasks, keywords):
    check_against_the_single_env(tasks, **keywords)


@pytest.mark.filterwarnings("ignore:The class names carry no meaning")
@pytest.mark.parametrize("names", ["012345", ("ba", "di", "fo", "gu", "ke", "li")])
def test_it_gives_the_single_envs_results_where_the_names_mean_nothing(names):
    text = unit(np.random.default_rng(9).normal(size=(6, 32)))
    bank = made_up_bank(n_classes=6, dim=32, views=0, text=text, class_names=tuple(names), backbone="a model")
    check_against_the_single_env(TASKS | {"merged": (1, 2)}, data=[bank], initial_labels=1)


@pytest.mark.parametrize("way", ["table", "table on two threads", "product"])
def test_the_state_and_hindsight_are_those_of_the_embeddings_even_in_a_slot_that_is_used_again(way, monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2 if "two" in way else 1)
    if way == "product":
        monkeypatch.setattr(task_cosines, "TABLE_BYTES", 0)
        monkeypatch.setattr(task_cosines, "_RESIDENT_BYTES", 0)
    envs = make(8, full_state=True, hindsight=True)
    envs.reset(seed=0)
    state, hindsight = batch_state(envs.reset()[0]), envs.hindsight()

    def check(found, expected, padding=0):
        whole = np.full(found.shape, float(padding))
        whole[tuple(map(slice, expected.shape))] = expected
        np.testing.assert_allclose(found, whole, atol=2e-5)

    for slot, task in enumerate(envs.batch.tasks):
        bank = task.bank
        pool, val = (unit(each - bank.pool.mean(axis=0)) for each in (bank.pool, bank.val))
        check(state.cosines[slot], pool @ pool.T)
        check(state.text_cosines[slot], bank.pool @ bank.text.T)
        check(hindsight.val_cosines[slot], val @ pool.T)
        check(hindsight.labels[slot], task.labels, -1)
        check(hindsight.answers[slot], task.answers, -1)
        check(hindsight.val_labels[slot], bank.val_labels)
        check(hindsight.val_weights[slot], 1 / (len(bank.text) * np.bincount(bank.val_labels)[bank.val_labels]))
        for found, features in ((hindsight.zero_shot, bank.pool), (hindsight.val_zero_shot, bank.val)):
            check(found[slot], torch.tensor(bank.logit_scale * features @ bank.text.T).softmax(dim=1).numpy())


def test_classes_with_one_name_are_not_both_counted_as_right():
    bank = dataclasses.replace(BANKS[1], text=BANKS[1].text[[0, 0, 0, 3, 4]])
    keywords = {"data": bank, "tasks": TASKS | {"classes": 5}}
    single = TaskSampler(**keywords).reset(seed=0)[1]["accuracy"]
    assert make(1, **keywords).reset(seed=0)[1]["accuracy"][0] == pytest.approx(single, abs=1e-5)


def test_copied_observations_count_towards_the_memory(monkeypatch):
    sizes = make().sizes
    just_enough = 4 * 4 * sizes.rows * (sizes.rows + sizes.held_out["val"])
    monkeypatch.setattr(os, "sysconf", {"SC_PAGE_SIZE": 1, "SC_PHYS_PAGES": just_enough}.get, raising=False)
    make(full_state=True, copy=False, device="cpu")
    with pytest.raises(InputError, match="Play fewer"):
        make(full_state=True, device="cpu")


def likeness(row, classes, cosines):
    peers = np.flatnonzero(classes == classes[row])
    peers = [*peers[peers < row][-8:], *peers[peers > row][:8]]
    return cosines[row, peers].mean() if peers else 0


def test_the_features_are_as_defined():
    envs = make(6, full_state=True, initial_labels=1, junk=0.3)
    obs = history(envs, 5)[-1][0]
    assert ((obs["answers"] == -1).any(), len(set(envs.batch.round.tolist())) > 1) == (True, True)
    for slot, task in enumerate(envs.batch.tasks):
        size, count = len(task.rows), len(task.members)
        mask, answers, cosines = (
            obs["mask"][slot, :size],
            obs["answers"][slot, :size],
            obs["cosines"][slot, :size, :size],
        )
        p, text = (obs[name][slot, :size, :count] for name in ("probabilities", "text_cosines"))
        labels, shares = np.bincount(answers[answers >= 0], minlength=count), count * p[mask].mean(axis=0)

        def relative(values):
            return 1 / (1 + np.exp((values.mean() - values) / values.std()))

        expected = {
            "confidence": p.max(axis=1),
            "margin": p.max(axis=1) - np.sort(p)[:, -2],
            "entropy": -(p * np.log(p + 1e-30)).sum(axis=1) / np.log(count),
            "zero_shot_agreement": p[np.arange(size), text.argmax(axis=1)],
            "name_fit": relative(text.max(axis=1)),
            "typicality": relative(np.array([likeness(row, text.argmax(axis=1), cosines) for row in range(size)])),
            "nearest_label": cosines[:, answers >= 0].max(axis=1, initial=0),
            "nearest_junk": cosines[:, answers == -1].max(axis=1, initial=0),
            "class_labels": p @ ((labels + 1) / (labels + labels.mean() + 2)),
            "class_size": p @ (shares / (shares + 1)),
        }
        table = np.column_stack([expected[name] for name in envs.ROW_FEATURES])
        np.testing.assert_allclose(obs["features"][slot, :size][mask], table[mask], atol=1e-3)
        assert not obs["features"][slot][~obs["mask"][slot]].any()
        overall = {
            "progress": int(envs.batch.round[slot]) / task.rounds,
            "shots": labels.sum() / (labels.sum() + 4 * count),
            "classes_seen": (labels > 0).mean(),
            "junk_rate": (answers == -1).sum() / (answers != UNASKED).sum(),
            "pool_confidence": p[mask].max(axis=1).mean(),
            "share_wanted": obs["query_size"][slot, 0] / mask.sum(),
        }
        np.testing.assert_allclose(obs["task"][slot], [overall[name] for name in envs.TASK_FEATURES], atol=1e-5)


@pytest.mark.parametrize("families", ["long_tail,junk", "all"])
def test_cosines_on_demand_give_the_same_episodes_as_all_of_them(families, monkeypatch):
    if families == "all":  # only the second bank has a table, and near copies are in none
        monkeypatch.setattr(task_cosines, "TABLE_BYTES", 400_000)
    keywords = {"tasks": MIXED | {"families": families}, "initial_labels": 1, "evaluate_on": "test"}
    envs = make(8, **keywords)
    for found, expected in zip(history(envs), history(make(8, full_state=True, **keywords)), strict=True):
        for name, values in found[0].items():
            np.testing.assert_allclose(values, expected[0][name], atol=1e-3)
        np.testing.assert_allclose(found[1:-1], expected[1:-1], atol=1e-3)
        np.testing.assert_allclose(found[-1]["accuracy"], expected[-1]["accuracy"], atol=1e-6)
    assert not envs.batch.state().cosines.numel()


def test_the_best_scored_candidates_are_labelled():
    envs = make(tasks=TASKS, query_size=3)
    first = envs.reset(seed=0)[0]["mask"]
    action = np.where(first, -np.arange(first.shape[1]) - 5.0, np.nan)
    second = envs.step(action)[0]["mask"]
    assert [np.flatnonzero(row).tolist() for row in first & ~second] == [[0, 1, 2]] * 4
    third = envs.step(torch.full(first.shape, -torch.inf))[0]["mask"]
    assert (second & ~third).sum(axis=1).tolist() == [3] * 4


def test_the_three_autoreset_modes_play_the_same_episodes():
    def episodes(mode):
        envs = make(autoreset_mode=mode, full_state=True)
        assert envs.metadata["autoreset_mode"] is gym.vector.AutoresetMode(mode)
        action, ends, was_over = scores(envs), [[] for _ in range(4)], np.zeros(4, bool)
        envs.reset(seed=3)
        while min(map(len, ends)) < 2:
            obs, rewards, terminated, truncated, info = envs.step(action)
            assert (obs in envs.observation_space, truncated.any()) == (True, False)
            if mode == "NextStep":
                assert not any(each[was_over].any() for each in (rewards, terminated, info["labels_used"]))
            for slot in np.flatnonzero(terminated):
                last, last_info = {name: values[slot] for name, values in obs.items()}, info
                if mode == "SameStep":
                    assert (info["labels_used"][slot], info["_final_obs"].tolist()) == (0, terminated.tolist())
                    last, last_info = info["final_obs"][slot], info["final_info"]
                assert last in envs.single_observation_space
                ends[slot].append([rewards[slot], last_info["accuracy"][slot], *last["features"].ravel()])
            if mode == "Disabled" and terminated.any():
                with pytest.raises(ResetNeeded, match="reset_mask"):
                    envs.step(action)
                envs.reset(options={"reset_mask": terminated})
            was_over = terminated
        return [each[:2] for each in ends]

    expected = episodes("NextStep")
    for mode in ("SameStep", "Disabled"):
        np.testing.assert_allclose(episodes(mode), expected, atol=1e-4)


def test_a_seed_repeats_and_pickles_and_tensors_agree_with_it():
    envs = make()
    expected = history(envs)
    assert not data_equivalence(expected[0], envs.reset())
    assert data_equivalence(history(envs, seed=[0, 1, 2, 3]), expected, exact=True)
    assert data_equivalence(pickle.loads(pickle.dumps(envs)).step(scores(envs)), envs.step(scores(envs)), exact=True)
    obs, *results, _ = history(make(tensors=True))[-1]
    as_arrays = ({name: value.numpy() for name, value in obs.items()}, *(each.numpy() for each in results))
    assert data_equivalence(as_arrays, expected[-1][:4], exact=True)


def test_gymnasiums_wrappers_and_the_single_form_work():
    envs = gym.wrappers.vector.RecordEpisodeStatistics(make(rounds=2))
    steps = history(envs, 2)
    assert steps[2][4]["episode"]["r"] == pytest.approx(steps[1][1] + steps[2][1], abs=1e-4)
    env = gym.make("APL-Tasks-v0", data=BANKS, tasks=MIXED)
    env.reset(seed=0)
    env.step(env.action_space.sample())
    assert isinstance(env.unwrapped, TaskSampler)


@pytest.mark.parametrize("full_state", [False, True])
def test_no_observation_depends_on_an_unpaid_label_or_on_held_out_data(full_state):
    keywords = {"full_state": full_state, "evaluate_on": "test", "rounds": 3}
    envs = make(**keywords)
    expected, tasks = history(envs, 3), envs.batch.tasks

    def changed(task, is_paid, sources):
        labels = np.where(is_paid[: len(task.rows)], task.answers, (task.answers + 1) % len(task.members))
        source = sources[envs.sources.index(task.source)]
        return dataclasses.replace(task, source=source, labels=labels, answers=labels)

    for parts, shown in ((["test"], slice(4)), (["test", "val"], slice(1))):
        others = make(
            data=[dataclasses.replace(b, **{p: -b.arrays[p][::-1] for p in parts}) for b in BANKS], **keywords
        )
        paid = ~expected[-1][0]["mask"]
        found = history(
            others, 3, options={"tasks": [changed(*each, others.sources) for each in zip(tasks, paid, strict=True)]}
        )
        assert data_equivalence(found[0][0], expected[0][0], exact=True)
        assert data_equivalence([step[shown] for step in found[1:]], [step[shown] for step in expected[1:]], exact=True)
        assert (found[-1][4]["accuracy"] != expected[-1][4]["accuracy"]).any()


def test_without_evaluating_on_it_the_test_set_need_not_exist():
    bare = [dataclasses.replace(bank, test=None, test_labels=None) for bank in BANKS]
    assert data_equivalence(history(make(data=bare)), history(make()), exact=True)


def test_hindsight_must_be_asked_for_and_is_in_no_observation():
    envs = make(full_state=True)
    assert data_equivalence(history(make(full_state=True, hindsight=True)), history(envs), exact=True)
    with pytest.raises(InputError, match="hindsight=True"):
        envs.hindsight()
    with pytest.raises(InputError, match="evaluate_on"):
        make(hindsight=True, evaluate_on="test")
    with pytest.raises(InputError, match="evaluate_on"):
        TaskBatch(envs.batch.tasks, task_settings(evaluate_on="test"), hindsight=True)


def test_on_a_stand_in_device_the_episodes_are_the_cpus(monkeypatch):
    keywords = {"initial_labels": 1, "autoreset_mode": "SameStep", "rounds": 2}
    expected = history(make(**keywords), 2)
    send_envs_elsewhere(monkeypatch)
    monkeypatch.setattr(vector, "choose_device", lambda _: ELSEWHERE)
    with StandIn() as device:
        found = history(make(**keywords), 2)
    assert device.operations > 100
    for step, other in zip(found[1:], expected[1:], strict=True):
        np.testing.assert_allclose(step[0]["features"], other[0]["features"], atol=1e-3)
        np.testing.assert_allclose(step[1], other[1], atol=1e-3)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")
def test_on_a_gpu_it_gives_the_single_envs_results():
    check_against_the_single_env(MIXED, device="cuda")


@pytest.mark.parametrize(
    "keywords",
    [
        {"learner": "transductive"},
        {"training": "gce"},
        {"self_training": True},
        {"reward": "hybrid"},
        {"balanced": False},
        {"noise": "pair", "noise_rate": 0.1},
        {"descriptions": "builtin"},
        {"shots": 1},
        {"max_candidates": 50},
        {"rules": "margin"},
    ],
)
def test_settings_that_a_batch_cannot_honour_are_named(keywords):
    (need,) = unsupported_settings(task_settings(**keywords))
    assert next(iter(keywords)) in need
    with pytest.raises(InputError, match="one task at a time"):
        make(**keywords)


def test_misuse_is_named_and_changes_nothing():
    for keywords, message in (
        ({"autoreset_mode": "next"}, "NextStep"),
        ({"render_mode": "rgb_array"}, "cannot be drawn"),
        ({"ful_state": True}, "ful_state"),
        ({"max_episode_steps": 2}, "Give rounds=2"),
        ({"count": 0}, "num_envs"),
        ({"count": 10**10}, "Play fewer"),
    ):
        with pytest.raises(InputError, match=message):
            make(**keywords)
    envs = make()
    action = scores(envs)
    for call in (lambda: envs.step(action), lambda: envs.reset(options={"reset_mask": np.arange(4) > 0})):
        with pytest.raises(ResetNeeded):
            call()
    obs, _ = envs.reset(seed=0)
    small = TaskBatch([min(envs.batch.tasks, key=lambda task: len(task.rows))])
    for call, message in (
        (lambda: envs.step(action[:, 1:]), "a score for each row"),
        (lambda: envs.step(action * np.nan), "NaN"),
        (lambda: envs.step("high"), "array of numbers"),
        (lambda: envs.reset(seed=[1, 2]), "list of 4"),
        (lambda: envs.reset(seed=-1), "non-negative"),
        (lambda: envs.reset(options={"bank": 0}), "reset_mask"),
        (lambda: envs.reset(options={"reset_mask": [0, 1]}), "4 booleans"),
        (lambda: envs.reset(options={"tasks": envs.batch.tasks[:1]}), "4 tasks"),
        (lambda: envs.batch.step(torch.zeros(4, envs.sizes.query, dtype=torch.int64)), "distinct candidates"),
        (lambda: envs.batch.step(torch.zeros(4, 2)), "row numbers"),
        (lambda: small.replace([0], [max(envs.batch.tasks, key=lambda task: len(task.rows))]), "These tasks need"),
        (lambda: TaskBatch(envs.batch.tasks, task_settings(evaluate_on="test")), "no `test` images"),
        (lambda: batch_state(obs), "full_state=True"),
    ):
        with pytest.raises(InputError, match=message):
            call()
    assert data_equivalence(envs.step(action), history(TaskVectorEnv(4, BANKS, tasks=MIXED), 1)[1], exact=True)
