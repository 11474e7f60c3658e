import itertools

import numpy as np
import pytest
from gymnasium.utils.env_checker import data_equivalence
from scipy.spatial.distance import cdist
from scipy.stats import chisquare, entropy
from support import made_up_bank, made_up_env, play

from apl_gym.core.rules import RULES
from apl_gym.errors import InputError
from apl_gym.wrappers import Rule, Shortlist


def begun(bank=None, size=16, rules=("margin", "coverage", "balance", "random"), **keywords):
    """The wrapper after its reset, its slots' features, the round's, and the inner state."""
    env = Shortlist(made_up_env(bank, **{"initial_labels": 6} | keywords), size, rules)
    obs, _ = env.reset(seed=0)
    return env, obs[:-5].reshape(size, 7), obs[-5:], env.unwrapped.episode.state()


def rows_of(env, state):
    return np.searchsorted(state.indices, env.slots)


def measures(state):
    """Worked out for the whole of a small pool, with other tools."""
    ordered, mean = np.sort(state.probabilities, axis=1), state.features.mean(axis=0)
    similar = (1 - cdist(state.features - mean, state.features - mean, "cosine")).clip(min=0)
    crowding = (similar**2).sum(axis=1) - 1
    counts = np.array([(state.labels == guess).sum() for guess in state.probabilities.argmax(axis=1)])
    even = 1 + len(state.labels) / 4
    return {
        "doubt": 1 - ordered[:, -1] + ordered[:, -2],
        "entropy": entropy(state.probabilities, base=4, axis=1),
        "novelty": cdist(state.features - mean, state.labelled_features - mean, "cosine").min(axis=1).clip(max=1),
        "density": crowding / crowding.max(),
        "rarity": even / (even + 1 + counts),
        "agreement": 1 - np.abs(state.probabilities - state.zero_shot).sum(axis=1) / 2,
    }


@pytest.mark.parametrize(("query_size", "depth"), [(4, 1), (5, 2), (12, 3)])
def test_a_slot_shows_the_mean_measures_of_its_candidates(query_size, depth):
    env, table, overall, state = begun(query_size=query_size)
    assert env.slots.shape == (16, depth)
    assert len(set(env.slots.flat) & set(state.indices)) == 16 * depth
    expected = measures(state) | {"filled": np.ones(114)}
    for name, column in zip(env.SLOT_FEATURES, table.T, strict=True):
        np.testing.assert_allclose(column, expected[name][rows_of(env, state)].mean(axis=1), atol=1e-5, err_msg=name)
    seen = len(set(state.labels)) / 4
    np.testing.assert_allclose(overall, [0, 6 / 22, seen, expected["doubt"].mean(), query_size / 16 / depth], atol=1e-6)


@pytest.mark.parametrize(("rule", "measure"), [("margin", "doubt"), ("entropy", "entropy"), ("novelty", "novelty")])
def test_a_rule_offers_its_best_first(rule, measure):
    env, _, _, state = begun(rules=rule)
    values = measures(state)[measure]
    np.testing.assert_allclose(values[rows_of(env, state)[:, 0]], np.sort(values)[::-1][:16], atol=1e-6)


def test_rules_take_turns_and_pass_over_what_is_taken():
    env, _, _, state = begun(rules=["margin", "entropy"])
    values = measures(state)
    free = list(range(114))
    for slot, row in enumerate(rows_of(env, state)[:, 0]):
        assert row == max(free, key=values[("doubt", "entropy")[slot % 2]].__getitem__)
        free.remove(row)


def test_coverage_visits_every_cluster_without_a_label_first():
    bank = made_up_bank(n_classes=6, per_class=20, noise=0.03)
    env, *_ = begun(bank, 24, "coverage", initial_labels=[0, 20], query_size=4, rounds=1)
    info = env.step(-np.arange(24))[-1]
    assert sorted(bank.pool_labels[info["queried"]]) == [2, 3, 4, 5]


def test_balance_always_offers_the_class_with_the_fewest():
    env, _, _, state = begun(rules="balance")
    counts = np.bincount(state.labels, minlength=4)
    for guess in state.probabilities.argmax(axis=1)[rows_of(env, state)[:, 0]]:
        assert counts[guess] == counts.min()
        counts[guess] += 1


@pytest.mark.parametrize(("query_size", "wanted"), [(3, [(9, 0), (2, 0), (15, 0)]), (5, [9, 2, (15, 0)])])
def test_the_highest_slots_are_labelled_until_the_query_is_full(query_size, wanted):
    env, *_ = begun(query_size=query_size)
    expected = np.hstack([env.slots[place] for place in wanted])
    scores = np.full(16, -1.0)
    scores[[9, 2, 15]] = 0.5, 0, -0.5
    obs = env.step(scores)[0]
    assert sorted(env.unwrapped.episode.labelled.ids[6:]) == sorted(expected)
    assert obs[-5] == pytest.approx(1 / 3)


def test_equal_scores_favour_no_slot():
    env, counts = Shortlist(made_up_env(self_training=False), 16), np.zeros(16)
    for seed in range(60):
        env.reset(seed=seed)
        offered = env.slots[:, 0]
        env.step(np.ones(16))
        counts += np.isin(offered, env.unwrapped.episode.labelled.ids)
    assert chisquare(counts).pvalue > 0.01


@pytest.mark.parametrize("rule", RULES)
def test_empty_slots_are_zeros_and_their_scores_are_ignored(rule):
    env, table, _, state = begun(made_up_bank(per_class=3), rules=rule)
    assert sorted(env.slots[:, 0]) == [-1] * 10 + list(state.indices)
    assert (table[:6, 0] == 1).all()
    assert (table[6:] == 0).all()
    expected = env.slots[2:6, 0]
    env.step(np.arange(16))
    assert sorted(env.unwrapped.episode.labelled.ids[6:]) == sorted(expected)


def test_the_spaces_are_the_same_for_any_data_and_a_query_may_exceed_the_slots():
    small, large = Shortlist(made_up_env(), 8), Shortlist(made_up_env(made_up_bank(40, 15, dim=32)), 8)
    assert (small.observation_space, small.action_space) == (large.observation_space, large.action_space)
    large.reset(seed=0)
    expected = large.slots[-2:].ravel()
    large.step(np.arange(8))
    assert sorted(large.unwrapped.episode.labelled.ids) == sorted(expected)


def test_a_seed_gives_the_same_pools_as_without_the_wrapper():
    env, bare = Shortlist(made_up_env()), made_up_env()
    play(env, 5, lambda _: np.zeros(64))
    play(bare, 5)
    env.reset()
    np.testing.assert_array_equal(env.unwrapped.episode.state().features, bare.reset()[0]["features"])


@pytest.mark.parametrize(
    ("action", "message"),
    [(np.ones(114), "must be 16 scores"), (np.r_[np.ones(15), np.nan], "slot 15"), ("best", "array of numbers")],
)
def test_a_bad_action_is_refused_and_changes_nothing(action, message):
    env, twin = begun()[0], begun()[0]
    with pytest.raises(InputError, match=message):
        env.step(action)
    assert data_equivalence(env.step(np.zeros(16)), twin.step(np.zeros(16)), exact=True)


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"size": 1}, "size=1"),
        ({"size": 2.5}, "size=2.5"),
        ({"size": 10**9}, "65536"),
        ({"rules": []}, "rules"),
        ({"rules": ["margins"]}, "Did you mean 'margin'"),
        ({"rules": ["absent:Mine"]}, "no module 'absent'"),
        ({"rules": ["apl_gym:State"]}, "subclass of apl_gym.Rule"),
        ({"rules": [np.argsort]}, "subclass of apl_gym.Rule"),
    ],
)
def test_bad_settings_are_refused(keywords, message):
    with pytest.raises(InputError, match=message):
        Shortlist(made_up_env(), **keywords)


def rule(rank):
    return type("Mine", (Rule,), {"rank": lambda self, candidates: rank(candidates)})


@pytest.mark.parametrize("form", [lambda kind: kind, lambda kind: kind()], ids=["class", "object"])
def test_a_users_rule_reads_the_state_and_may_stop_early(form):
    lowest_ids = rule(lambda candidates: np.argsort(candidates.state.indices[candidates.rows])[:3])
    env, _, _, state = begun(rules=form(lowest_ids))
    assert env.slots[:, 0].tolist() == [*state.indices[:3], *[-1] * 13]


@pytest.mark.parametrize(
    ("rank", "fault"),
    [
        (lambda candidates: candidates.doubt, "np.float32"),
        (lambda candidates: None, "None"),
        (lambda candidates: candidates.doubt.argmax(), "np.int64"),
        (lambda candidates: candidates.doubt > 0, "np.True_"),
        (lambda candidates: [len(candidates)], "114"),
        (lambda candidates: [-1], "-1"),
        (lambda candidates: itertools.repeat(3), "3 twice"),
    ],
)
def test_a_rules_bad_ranking_is_explained(rank, fault):
    with pytest.raises(
        InputError, match=f"Mine.rank must give distinct integer positions from 0 to 113.* gave {fault}"
    ):
        begun(rules=rule(rank))
