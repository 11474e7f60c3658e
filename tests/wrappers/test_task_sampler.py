import dataclasses
import pickle

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.error import ResetNeeded
from gymnasium.utils.env_checker import check_env, data_equivalence
from support import made_up_bank, play, unit

import apl_agents
from apl_gym.core.oracle import NoisyAnnotator
from apl_gym.envs.task_ranges import TaskRanges
from apl_gym.envs.task_source import TaskSource
from apl_gym.errors import InputError
from apl_gym.wrappers import Shortlist, TaskSampler

BANKS = [made_up_bank(n_classes=9, name="nine"), made_up_bank(n_classes=3, dim=8, seed=1, views=0, name="three")]
TASKS = {"classes": (2, 6), "pool_per_class": (8, 20), "imbalance": (1, 4), "rounds": (1, 3)}


def sampler(banks=BANKS, **keywords):
    return TaskSampler(banks, **{"tasks": TASKS} | keywords)


def test_tasks_vary_over_their_ranges_and_fit_the_spaces():
    env, seen = sampler(), []
    assert (env.task.n_classes, env.task.pool_size, env.task.dim, env.task.rounds) == (6, 120, 16, 3)
    for seed in range(60):
        steps = play(env, seed)
        task, sizes = env.task, np.bincount(env.current.bank.pool_labels)
        assert all(obs in env.observation_space for obs, _, _ in steps)
        assert steps[0][0]["probabilities"].shape == (task.pool_size, task.n_classes)
        assert len(steps) == task.rounds + 1
        assert 8 <= sizes.max() <= 20
        seen.append((steps[0][2]["bank"], task.n_classes, task.rounds, sizes.max() / sizes.min(), task.query_size))
    banks, classes, rounds, imbalance, queries = map(set, zip(*seen, strict=True))
    assert (banks, classes, rounds) == ({0, 1}, {2, 3, 4, 5, 6}, {1, 2, 3})
    assert min(imbalance) < 1.3 < 3 < max(imbalance) <= 4.5
    assert len(queries) > 3


def test_a_tasks_rows_labels_and_names_are_the_banks():
    env, bank = sampler(), BANKS[0]
    env.reset(seed=3, options={"bank": 0})
    obs, _, _, _, info = env.step(np.ones(env.action_space.shape))
    rows, part = info["queried"][: env.task.query_size], env.current.bank
    assert (info["queried"][len(rows) :] == -1).all()
    np.testing.assert_allclose(obs["labelled_features"], bank.pool[rows], atol=1e-6)
    numbers = np.array([bank.class_names.index(name) for name in part.class_names])
    np.testing.assert_array_equal(numbers[obs["labels"]], bank.pool_labels[rows])
    np.testing.assert_array_equal(part.text, bank.text[numbers])
    np.testing.assert_array_equal(numbers[part.val_labels], bank.val_labels[(part.val @ bank.val.T).argmax(axis=1)])


def test_related_classes_are_neighbours():
    two_families = unit(np.repeat(np.eye(16)[:2], 4, axis=0) + 0.1 * np.eye(16)[2:10])
    bank, rng = made_up_bank(n_classes=8, text=two_families), np.random.default_rng(0)
    for related, expected in ((1, {1}), (0, {1, 2})):
        source = TaskSource(bank, TaskRanges(classes=2, related=related), {"val"})
        assert {len(set(source.draw(rng).classes // 4)) for _ in range(30)} == expected


def test_a_class_without_validation_images_is_never_drawn():
    bank = made_up_bank()
    bank = dataclasses.replace(bank, val=bank.val[30:], val_labels=bank.val_labels[30:])
    assert TaskSource(bank, TaskRanges(), {"val"}).draw(np.random.default_rng(0)).classes.tolist() == [1, 2, 3]


def test_the_test_set_changes_nothing_and_need_not_exist():
    expected = play(sampler(BANKS[0]))
    assert any(reward for _, reward, _ in expected)
    for changes in (
        {"test": -BANKS[0].test, "test_labels": BANKS[0].test_labels[::-1]},
        {"test": None, "test_labels": None},
    ):
        assert data_equivalence(play(sampler(dataclasses.replace(BANKS[0], **changes))), expected, exact=True)


def test_a_validation_image_that_is_in_the_test_set_too_is_in_no_task():
    bank = made_up_bank()
    with pytest.warns(UserWarning, match="in the test set too"):
        env = sampler(dataclasses.replace(bank, test=bank.val[::2], test_labels=bank.val_labels[::2]))
    env.reset(seed=0)
    assert env.current.bank.test is None
    assert ((env.current.bank.val @ bank.val.T).argmax(axis=1) % 2 == 1).all()


def test_clones_and_pickles_repeat_a_seed_and_do_not_disturb_each_other():
    env = sampler()
    expected, following = play(env, 5), play(env, None)
    assert not data_equivalence(expected[0], following[0])
    for other in (env.clone(), pickle.loads(pickle.dumps(env))):
        env.reset(seed=5)
        assert data_equivalence([play(other, 5), play(other, None)], [expected, following], exact=True)
        assert data_equivalence(env.step(np.ones(env.task.pool_size))[0], expected[1][0], exact=True)


@pytest.mark.filterwarnings("ignore:.*not having a spec")
def test_it_passes_gymnasiums_checker():
    check_env(sampler(), skip_render_check=True)


@pytest.mark.parametrize("shortlist", [False, True])
def test_sync_and_async_vector_envs_agree_across_episodes(shortlist):
    makers, runs = [lambda: Shortlist(sampler(), size=16) if shortlist else sampler()] * 2, []
    for envs in (gym.vector.SyncVectorEnv(makers), gym.vector.AsyncVectorEnv(makers, shared_memory=False)):
        envs.reset(seed=0)
        envs.action_space.seed(0)
        runs.append([envs.step(envs.action_space.sample())[1:] for _ in range(9)])
        envs.close()
    assert sum(terminated.sum() for _, terminated, _, _ in runs[0]) >= 4
    assert data_equivalence(*runs)


@pytest.mark.parametrize("name", ["learned", "herding", "badge_pcb"])
def test_one_agent_plays_every_task(name):
    env = sampler(rounds=2, query_size=3)
    agent = apl_agents.make(name, env.largest_task, seed=0)
    assert [play(env, seed, agent.compute_action)[-1][2]["labels_used"] for seed in range(4)] == [6] * 4


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"banks": []}, "at least one bank"),
        ({"banks": made_up_bank(val=None, val_labels=None)}, "needs `val`"),
        ({"tasks": {"classes": (5, 3)}}, "lowest value first"),
        ({"tasks": {"classes": 1}}, "tasks.classes"),
        ({"tasks": {"imbalanse": 2}}, "Did you mean 'tasks.imbalance'"),
        ({"initial_labels": [1, 2]}, "as a count"),
        ({"oracle": NoisyAnnotator(np.eye(9), 270)}, "not as an object"),
        ({"round": 3}, "Did you mean 'rounds'"),
        ({"initial_labels": 30}, "smallest task"),
        ({"max_candidates": 5}, "largest query"),
        ({"learner": "nothing"}, "Unknown learner"),
    ],
)
def test_bad_settings_are_refused_at_once(keywords, message):
    with pytest.raises(InputError, match=message):
        sampler(**keywords)


def test_misuse_is_named():
    with pytest.raises(ResetNeeded):
        sampler().step(np.ones(120))
    with pytest.raises(InputError, match="0 to 1"):
        sampler().reset(options={"bank": 2})
