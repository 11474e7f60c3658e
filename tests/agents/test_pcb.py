import dataclasses
import math

import numpy as np
import pytest
from scipy.stats import multinomial
from support import made_up_bank

import apl_agents
from apl_agents.heuristics.pcb import balance_classes
from apl_gym.errors import InputError


class Spy(apl_agents.Agent):
    """Proposes by fixed weights, or else the first rows, and records what it is told."""

    fixed = None

    def weights(self, state):
        self.asked, self.shown = int(state.query_size), state
        return np.arange(len(state.indices)) < self.asked if self.fixed is None else self.fixed

    def observe(self, obs, action, reward, next_obs, terminated):
        self.action, self.reward = action, reward


class SlowSpy(Spy):
    slower_for_larger_queries = True


def classes_picked(predicted, counts, count, seed=0, fallback="next_rarest"):
    chosen = balance_classes(np.array(predicted), np.array(counts), count, np.random.default_rng(seed), fallback)
    assert len(set(chosen)) == count
    return np.array(predicted)[chosen].tolist()


def test_balance_counts_each_pick():
    assert classes_picked([0, 1, 2] * 5, [5, 0, 2], 4) == [1, 1, 1, 2]


def test_without_a_candidate_for_the_rarest_class_the_default_takes_the_next_and_the_paper_draws():
    predicted, counts = [1] * 3 + [2] * 27, [0, 1, 9]
    assert all(classes_picked(predicted, counts, 3, seed) == [1, 1, 1] for seed in range(20))
    drawn = [classes_picked(predicted, counts, 3, seed, "random") for seed in range(200)]
    assert np.mean(np.equal(drawn, 1)) == pytest.approx(0.1, abs=0.04)


@pytest.mark.parametrize("fallback", ["next_rarest", "random"])
def test_a_tie_between_classes_goes_to_the_lowest_index_and_its_candidate_is_drawn(fallback):
    rng = np.random.default_rng(0)
    seen = {balance_classes(np.array([2, 2, 1, 1, 0]), np.array([1, 0, 0]), 1, rng, fallback)[0] for _ in range(50)}
    assert seen == {2, 3}


@pytest.mark.parametrize(("preset", "fallback"), [("default", "next_rarest"), ("paper", "random")])
def test_the_preset_chooses_the_fallback(scene, preset, fallback):
    task, _ = scene(task={"preset": preset})
    assert apl_agents.make("badge_pcb", task).settings.fallback == fallback
    assert apl_agents.make("badge_pcb", task, fallback="random").settings.fallback == "random"


def test_a_class_missing_from_the_labels_comes_first_and_only_from_the_proposal(scene):
    task, state = scene(probabilities=np.eye(4)[np.arange(200) % 4], labels=[0, 0, 1, 1, 2, 2], query_size=2)
    rows = np.flatnonzero(apl_agents.PCB(Spy(task), seed=0).weights(state))
    assert (rows % 4).tolist() == [3, 3]
    assert rows.max() < 21


def test_the_proposal_stays_a_tenth_of_the_first_pool(make_env):
    env = make_env(rounds=6)
    agent = apl_agents.PCB(Spy(env), seed=0)
    obs, _ = env.reset(seed=0)
    for _ in range(6):
        obs, *_ = env.step(agent.compute_action(obs))
        assert agent.base.asked == 12


@pytest.mark.parametrize(
    ("base", "task", "settings", "shown", "asked"),
    [
        (SlowSpy, {}, {}, 3000, 300),
        (SlowSpy, {"n_classes": 100}, {}, 5000, 500),
        (SlowSpy, {"n_classes": 200}, {}, 7990, 800),
        (SlowSpy, {"preset": "paper"}, {}, 7990, 800),
        (SlowSpy, {}, {"proposal_share": 0.1}, 7990, 800),
        (SlowSpy, {}, {"proposal_size": 700}, 7990, 700),
        (Spy, {}, {}, 7990, 800),
    ],
)
def test_only_the_default_thins_a_large_pool_and_only_for_a_slow_agent(scene, base, task, settings, shown, asked):
    made, state = scene(rows=7990, labels=[0] * 10)
    agent = apl_agents.PCB(base(dataclasses.replace(made, **task)), seed=0, **settings)
    picked, seen = np.flatnonzero(agent.compute_action(state)), agent.base.shown
    assert (len(np.unique(seen.indices)), agent.base.asked, len(picked)) == (shown, asked, 5)
    assert set(picked) <= set(seen.indices[:asked])
    rows = np.searchsorted(state.indices, seen.indices)
    assert rows.mean() == pytest.approx(7990 / 2, rel=0.05)
    for name in ("features", "probabilities", "zero_shot", "residuals"):
        np.testing.assert_array_equal(getattr(seen, name), getattr(state, name)[rows])


def test_the_first_query_is_left_to_the_env_on_a_large_pool_too(scene):
    task, state = scene(rows=4000, labels=[])
    assert apl_agents.make("badge_pcb", task, 0).weights(state).tolist() == [1] * 4000


@pytest.mark.parametrize(("size", "asked"), [(1, 5), (9, 9), (1000, 40)])
def test_the_proposal_lies_between_the_query_and_the_pool(scene, size, asked):
    task, state = scene()
    agent = apl_agents.PCB(Spy(task), proposal_size=size)
    assert np.count_nonzero(agent.compute_action(state)) == 5
    assert agent.base.asked == asked


def test_the_base_agent_gets_its_own_action_and_eq_4_with_its_own_indicator(make_env):
    env = make_env(data=made_up_bank(noise=1.0), query_size=8, residual={"ridge": 50.0})  # so that a gap is left
    agent = apl_agents.PCB(Spy(env), seed=0)
    obs, _ = env.reset(seed=0)
    action = agent.compute_action(obs)
    next_obs, reward, terminated, _, info = env.step(action)
    agent.observe(obs, action, reward, next_obs, terminated)
    assert info["real_gap"] > 0
    assert np.flatnonzero(agent.base.action).tolist() == list(range(12))
    assert agent.base.reward == pytest.approx(multinomial.logpmf([1] * 12, 12, [1 / 12] * 12) * info["real_gap"])


def test_the_indicator_of_a_soft_proposal_counts_repeated_draws(scene):
    task, state = scene(query_size=2)
    agent = apl_agents.PCB(Spy(task), seed=0, proposal_size=3)
    agent.base.fixed = np.r_[3.0, 1.0, np.zeros(38)]
    seen = set()
    for _ in range(100):
        agent.observe(state, agent.compute_action(state), math.log(0.5), state, False)  # a gap of 1
        seen.add(round(math.exp(agent.base.reward) * 64, 4))
    assert seen == {27, 9, 1}


def test_other_rewards_and_other_actions_pass_unchanged(scene):
    task, state = scene(task={"reward_has_indicator": False})
    agent = apl_agents.PCB(Spy(task), proposal_size=20)
    agent.observe(state, agent.compute_action(state), 0.25, state, False)
    assert agent.base.reward == 0.25

    agent = apl_agents.PCB(Spy(scene()[0]), proposal_size=20)
    agent.compute_action(state)
    agent.observe(state, np.ones(40), -2.0, state, False)
    assert (agent.base.reward, len(agent.base.action)) == (-2.0, 40)


def test_settings_reach_the_wrapper_and_the_agent_inside(scene):
    agent = apl_agents.make("psp_pcb", scene()[0], proposal_share=0.5, gamma=0.25)
    assert (agent.settings.proposal_share, agent.base.settings.gamma) == (0.5, 0.25)


def test_only_an_agent_can_be_wrapped():
    with pytest.raises(InputError, match="wraps an agent"):
        apl_agents.PCB("badge")
