"""The `rules` keyword, which narrows an episode's candidates to a shortlist."""

import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env
from support import made_up_bank, made_up_env, play

import apl_agents
import apl_gym
from apl_gym.errors import InputError
from apl_gym.wrappers import Shortlist, TaskSampler


class ThreeLowestIds(apl_gym.Rule):
    def rank(self, candidates):
        return np.argsort(candidates.state.indices[candidates.rows])[:3]


def gaps(obs):
    second, first = np.sort(obs["probabilities"], axis=1)[:, -2:].T
    return first - second


def test_the_agent_is_offered_the_rules_best_and_pseudo_labels_still_come_from_the_whole_pool():
    whole, short = made_up_env(), made_up_env(rules="margin", shortlist_size=10)
    everything, offered = whole.reset(seed=0)[0], short.reset(seed=0)[0]
    for _ in range(3):
        assert list(offered["indices"]) == sorted(everything["indices"][np.argsort(gaps(everything))[:10]])
        action = np.isin(np.arange(120), offered["indices"][:4]).astype(float)
        (everything, *_, expected), (offered, *_, info) = whole.step(action), short.step(action)
        assert info["pseudo_labels"] == expected["pseudo_labels"] > 10
        assert info["accuracy"] == expected["accuracy"]


@pytest.mark.parametrize(
    ("keywords", "size"),
    [({}, 64), ({"query_size": 20}, 80), ({"shortlist_size": 2}, 4), ({"max_candidates": 30}, 30)],
)
def test_the_size_of_the_shortlist(keywords, size):
    obs, _ = made_up_env(rules=["entropy", "coverage"], **keywords).reset(seed=0)
    assert len(set(obs["indices"])) == size


@pytest.mark.parametrize("rule", [ThreeLowestIds, ThreeLowestIds()])
def test_a_rule_that_gives_too_few_for_a_query_is_made_up_at_random(rule):
    steps = play(made_up_env(rules=rule))
    assert list(steps[0][0]["indices"][:3]) == [0, 1, 2]
    assert [len(obs["indices"]) for obs, _, _ in steps] == [4] * 4
    assert steps[-1][2]["labels_used"] == 12


def test_the_pool_can_be_used_up():
    steps = play(made_up_env(made_up_bank(per_class=3), rules="balance", shortlist_size=5, query_size=5, rounds=9))
    assert [info["labels_used"] for _, _, info in steps] == [0, 5, 10, 12]


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_it_keeps_gymnasiums_contract_and_works_under_the_wrappers():
    check_env(made_up_env(rules=["margin", "random"], shortlist_size=8), skip_render_check=True)
    tasks = TaskSampler(made_up_bank(), tasks={"classes": (2, 4)}, query_size=2, rules="margin", shortlist_size=6)
    assert len(tasks.reset(seed=0)[0]["indices"]) == 6
    slots = Shortlist(tasks, 16)
    slots.reset(seed=0)
    assert (slots.slots >= 0).sum() == 6


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"rules": "margins"}, "Did you mean 'margin'"),
        ({"rules": ["apl_gym:State"]}, "subclass of apl_gym.Rule"),
        ({"shortlist_size": 8}, "only with `rules`"),
    ],
)
def test_a_wrong_rule_is_refused_when_the_env_is_made(keywords, message):
    with pytest.raises(InputError, match=message):
        made_up_env(**keywords)


def test_rules_leave_the_draws_of_max_candidates_alone():
    whole, short = (
        made_up_env(max_candidates=50, rules=rules, shortlist_size=size) for rules, size in [((), None), ("random", 8)]
    )
    whole.reset(seed=0)
    offered, _ = short.reset(seed=0)
    for _ in range(3):
        action = np.isin(np.arange(120), offered["indices"][:4]).astype(float)
        whole.step(action)
        offered, *_ = short.step(action)
        np.testing.assert_array_equal(short.episode.pseudo_labelled.ids, whole.episode.pseudo_labelled.ids)


def test_pcb_has_half_of_a_shortlist_to_balance():
    class Proposer(apl_agents.Agent):
        def weights(self, state):
            self.asked_for = state.query_size
            return np.ones(len(state.indices))

    env = apl_gym.make_env(data=made_up_bank(), learner="residual", rules=iter(["margin"]), shortlist_size=20)
    agent = apl_agents.PCB(Proposer(env.unwrapped.task))
    agent.compute_action(env.reset(seed=0)[0])
    assert agent.base.asked_for == 10


@pytest.mark.parametrize(
    "make", [lambda rule: made_up_env(rules=rule), lambda rule: Shortlist(made_up_env(), 16, rule)]
)
def test_each_episode_has_a_new_rule(make):
    used = []

    class Remembered(ThreeLowestIds):
        def rank(self, candidates):
            used.append(self)
            return range(len(candidates))

    env = make(Remembered)
    for seed in range(3):
        env.reset(seed=seed)
    assert len(set(used)) == 3
