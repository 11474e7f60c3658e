"""Junk costs a label, is shown to the agent as junk, and never becomes a class for the learner."""

import dataclasses

import numpy as np
import pytest
import torch
from support import bank_with_junk, made_up_env, play

from apl_gym import Annotator, State
from apl_gym.core.state import OPTIONAL_KEYS
from apl_gym.data.junk import JUNK
from apl_gym.learners.residual import Residual
from apl_gym.learners.upl import most_confident

BANK = bank_with_junk(class_names=("dog", "brown fox", "thing", "quick dog"))
JUNK_ROWS = np.arange(90, 120)


def junk_first(obs):
    """Ask about junk in the first round, and about anything later."""
    is_junk = (obs["features"] @ BANK.pool[JUNK_ROWS].T).max(axis=1) > 1 - 1e-5
    return np.ones(len(is_junk)) if obs["round"] else is_junk.astype(float)


def test_junk_costs_a_label_and_has_its_own_keys():
    env = made_up_env(BANK, query_size=12)
    steps = play(env)
    rows = np.concatenate([info["queried"] for _, _, info in steps[1:]])
    (obs, _, info), is_junk = steps[-1], rows >= 90
    assert 0 < is_junk.sum() < 36
    assert (info["labels_used"], info["wrong_labels"], len(obs["indices"])) == (36, 0, 84)
    np.testing.assert_array_equal(obs["labels"], BANK.pool_labels[rows[~is_junk]])
    np.testing.assert_allclose(obs["junk_features"], BANK.pool[rows[is_junk]], atol=1e-6)
    np.testing.assert_array_equal(obs["junk_features"], steps[0][0]["features"][obs["junk_indices"]])
    np.testing.assert_allclose(obs["class_embeddings"], BANK.text, atol=1e-6)
    assert all(env.observation_space.contains(obs) for obs, _, _ in steps)


def test_known_junk_is_never_an_example_or_a_pseudo_label():
    fits = []

    class Watched(Residual):
        def fit(self, ids, targets, weights):
            fits.append((ids, self.junk))
            super().fit(ids, targets, weights)

    ust = {"per_class": None, "check_names": False}
    steps = play(made_up_env(BANK, learner=Watched, query_size=12, rounds=5, self_training=True, ust=ust))
    for (ids, junk), (obs, _, info) in zip(fits, steps[1:], strict=True):
        assert info["pseudo_labels"] > 0
        np.testing.assert_array_equal(junk, obs["junk_indices"])
        assert not np.isin(junk, ids).any()
    assert np.isin(fits[-1][1], np.concatenate([ids for ids, _ in fits])).any()  # while unknown, some was guessed


@pytest.mark.parametrize(
    "keywords",
    [
        {"reward": "hybrid"},
        {"reward": "likelihood", "training": "joapr"},
        {"learner": "transductive", "reward": "accuracy"},
        *({"learner": name, "prompt": {"steps": 1}} for name in ("coop", "cocoop", "upl")),
        {"learner": "distilled", "distilled": {"steps": 1}},
    ],
    ids=str,
)
def test_a_first_round_of_only_junk_leaves_the_classifier_as_it_was(keywords, tiny_clip):
    env = made_up_env(BANK, rounds=2, query_size=6, backbone=tiny_clip, precision="fp32", device="cpu", **keywords)
    _, (obs, reward, info), (last, *_) = play(env, act=junk_first)
    assert (len(obs["labels"]), len(obs["junk_indices"]), info["pseudo_labels"], reward) == (0, 6, 0, 0)
    assert np.array_equal(obs["probabilities"], obs["zero_shot"]) == env.learner.needs_labels
    assert not np.array_equal(last["probabilities"], last["zero_shot"])
    if mixture := getattr(env.learner, "teacher", env.learner if hasattr(env.learner, "space") else None):
        assert sorted([*mixture.space.ids, *last["junk_indices"]]) == list(range(120))


def test_a_later_round_of_only_junk_is_played_too():
    env = made_up_env(BANK, initial_labels=[0, 30, 60], rounds=1, self_training=False)
    (before, _, _), (after, reward, _) = play(env, act=junk_first)
    kept = np.isin(before["indices"], after["indices"])
    np.testing.assert_allclose(after["probabilities"], before["probabilities"][kept], atol=1e-6)
    assert (len(after["junk_indices"]), reward) == (3, 0)


def test_the_mixture_leaves_out_junk_that_is_found_after_its_first_fit():
    env = made_up_env(BANK, learner="transductive", initial_labels=[0, 30, 60], rounds=1)
    obs, _, _ = play(env, act=junk_first)[-1]
    assert sorted(set(range(120)) - set(env.learner.space.ids)) == sorted(obs["junk_indices"])


def test_upl_takes_the_next_most_confident_in_place_of_junk():
    env = made_up_env(BANK)
    env.reset(seed=0)
    pool = env.episode.pool

    def zero_shot(ids):
        return pool.samples(ids).zero_shot.log()[:, None]

    best, two = (most_confident(pool, zero_shot, count) for count in (1, 2))
    np.testing.assert_array_equal(most_confident(pool, zero_shot, 1, best.ids).ids, two.ids[1::2])


def answers_by_row(**keywords):
    env = made_up_env(BANK, query_size=120, rounds=1, self_training=False, **keywords)
    _, _, info = play(env)[-1]
    return env.episode.answers.labels[np.argsort(info["queried"])], info["wrong_labels"]


class Next(Annotator):
    def answer(self, rows, true_labels):
        return (true_labels + 1) % 3


@pytest.mark.parametrize("keywords", [{"noise": "pair", "noise_rate": 1.0}, {"oracle": Next}])
def test_an_oracle_that_knows_nothing_of_junk_errs_only_among_the_classes(keywords):
    answers, wrong = answers_by_row(**keywords)
    assert (answers.tolist(), wrong) == (np.repeat([1, 2, 0, JUNK], 30).tolist(), 90)


def test_an_annotator_may_see_junk_and_may_answer_it():
    class Confused(Annotator):
        sees_junk = True

        def answer(self, rows, true_labels):
            return np.select([true_labels == JUNK, true_labels == 0], [0, JUNK], true_labels)

    answers, wrong = answers_by_row(oracle=Confused)
    assert (answers.tolist(), wrong) == (np.repeat([JUNK, 1, 2, 0], 30).tolist(), 60)


@pytest.mark.parametrize(("shots", "count"), [(2, 2), ("all", 30)])
def test_shots_are_of_the_classes_only(shots, count):
    obs, info = made_up_env(BANK, shots=shots).reset(seed=0)
    assert (np.bincount(obs["labels"]).tolist(), info["labels_used"]) == ([count] * 3, 3 * count)


def test_junk_that_was_not_paid_for_stays_secret():
    steps = play(made_up_env(BANK, query_size=8))
    paid = np.concatenate([info["queried"] for _, _, info in steps[1:]])
    labels = np.where(BANK.pool_labels == JUNK, 0, JUNK)
    labels[paid] = BANK.pool_labels[paid]
    again = play(made_up_env(dataclasses.replace(BANK, pool_labels=labels), query_size=8))
    torch.testing.assert_close([step[:2] for step in steps], [step[:2] for step in again], rtol=0, atol=0)


def test_a_state_may_be_built_without_the_junk_keys():
    env = made_up_env(BANK)
    obs, _, _ = play(env)[-1]
    state = State.from_observation({key: value for key, value in obs.items() if key not in OPTIONAL_KEYS})
    assert (state.junk_features.shape, state.class_embeddings.shape, state.extras) == ((0, 16), (3, 16), {})
    assert env.observation_space.contains(state.to_observation())
