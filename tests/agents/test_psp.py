"""PSP as an agent: when it learns, what it remembers, and that it learns the right thing."""

import copy

import numpy as np
import pytest
import torch
from torch.nn.utils import parameters_to_vector

import apl_agents
from apl_agents.psp.replay import ReplayBuffer
from apl_agents.settings import PSPSettings
from apl_bench.runner.rollout import rollout
from apl_gym.errors import InputError
from apl_perf.sac_learning import useful_share


def vectors(psp):
    networks = (psp.actor, psp.algorithm.q, psp.algorithm.v, psp.algorithm.target_v)
    return [parameters_to_vector(network.parameters()) for network in networks]


def spy_on_steps(psp):
    given = []
    psp.algorithm.step = lambda *transition: given.append(transition)
    return given


@pytest.mark.parametrize("name", ["psp", "psp_pcb"])
@pytest.mark.parametrize("preset", ["default", "paper"])
def test_every_network_changes_within_an_episode_and_goes_on_in_the_next(make_env, play, name, preset):
    env = make_env(preset=preset, self_training=True)
    agent = apl_agents.make(name, env, seed=0, hidden=16)
    psp = getattr(agent, "base", agent)
    for episode in range(2):
        before = vectors(psp)
        agent.reset(episode)
        assert all(map(torch.equal, before, vectors(psp)))
        play(agent, env, episode)
        assert not any(map(torch.equal, before, vectors(psp)))
    assert len(psp.replay) == 6


def test_it_learns_in_the_comparison(make_env):
    env = make_env()
    agent = apl_agents.make("psp", env, seed=0)
    before = vectors(agent)
    list(rollout(env, agent, 0))
    assert not any(map(torch.equal, before, vectors(agent)))


def test_no_updates_freezes_the_agent(make_env, play):
    env = make_env()
    agent = apl_agents.make("psp", env, seed=0, updates_per_round=0)
    before = vectors(agent)
    play(agent, env)
    assert all(map(torch.equal, before, vectors(agent)))
    assert not agent.learns_from_reward
    assert len(agent.replay) == 0


@pytest.mark.parametrize(
    ("settings", "steps"),
    [
        ({}, [0, 4, 8, 12]),
        ({"buffer_threshold": 0, "updates_per_round": 1}, [1, 2, 3, 4]),
        ({"buffer_threshold": 3, "replay_size": 1}, [0, 0, 0, 4]),
    ],
)
def test_updates_begin_once_the_replay_holds_more_than_tau_b(scene, settings, steps):
    task, state = scene()
    agent = apl_agents.make("psp", task, seed=0, hidden=8, **settings)
    given = spy_on_steps(agent)
    for expected in steps:
        agent.observe(state, np.ones(40), -1.0, state, False)
        assert len(given) == expected


def test_updates_draw_from_the_whole_replay_and_only_the_last_step_has_no_next_state(make_env, play):
    env = make_env()
    agent = apl_agents.make("psp", env, seed=0, hidden=8, updates_per_round=30)
    given = spy_on_steps(agent)
    play(agent, env)
    sizes = {(len(state.indices), after and len(after.indices)) for state, _, _, after in given[-30:]}
    assert sizes == {(120, 116), (116, 112), (112, None)}


@pytest.mark.parametrize("action", [np.zeros(40), np.eye(40)[3], np.arange(81) % 7], ids=["zeros", "one-hot", "by id"])
def test_it_learns_from_the_actions_of_others(scene, action):
    task, state = scene()
    agent = apl_agents.make("psp", task, seed=0, hidden=8)
    before, rewards = vectors(agent), [-1.0, -200.0, 0.0]
    for reward in rewards:
        agent.observe(state, action, reward, state, False)
    assert all(vector.isfinite().all() for vector in vectors(agent))
    assert not any(map(torch.equal, before, vectors(agent)))

    expected = np.zeros(81)
    expected[state.indices] = action[state.indices] if len(action) == 81 else action
    assert [transition.reward for transition in agent.replay.transitions] == rewards
    for transition in agent.replay.transitions:
        np.testing.assert_allclose(transition.action * expected.max(), expected, rtol=1e-6)


def test_the_action_of_another_reaches_the_q_critic(scene):
    task, state = scene()
    agents = [apl_agents.make("psp", task, seed=0, hidden=8) for _ in range(3)]
    for agent, row in zip(agents, (3, 3, 4), strict=True):
        for reward in (-1.0, -2.0):
            agent.observe(state, np.eye(40)[row], reward, state, False)
    first, same, other = (parameters_to_vector(agent.algorithm.q.parameters()) for agent in agents)
    assert torch.equal(first, same)
    assert not torch.equal(first, other)


@pytest.mark.parametrize("name", ["psp", "psp_pcb"])
def test_the_metrics_are_the_mean_losses_since_they_were_last_taken(scene, name):
    task, state = scene()
    agent = apl_agents.make(name, task, seed=0, hidden=8)
    algorithm = (agent.base if name == "psp_pcb" else agent).algorithm
    for rewards in ([-1.0, -3.0, 2.0], [5.0]):
        assert agent.pop_metrics() == {}
        losses = [algorithm.step(state, np.ones(81, np.float32), reward, state) for reward in rewards]
        assert agent.pop_metrics() == dict(zip(("value_loss", "q_loss", "actor_loss"), np.mean(losses, 0), strict=True))


@pytest.mark.parametrize(("action", "reward", "message"), [(np.ones(40), np.nan, "reward"), (np.ones(3), 0, "shape")])
def test_a_bad_transition_is_refused_and_not_stored(scene, action, reward, message):
    task, state = scene()
    agent = apl_agents.make("psp", task, hidden=8)
    with pytest.raises(InputError, match=message):
        agent.observe(state, action, reward, state, False)
    assert len(agent.replay) == 0


def test_a_copy_learns_by_itself(make_env, play):
    env = make_env()
    agent = apl_agents.make("psp", env, seed=0, hidden=16)
    twin, before = copy.deepcopy(agent), vectors(agent)
    queries = play(twin, env)
    assert all(map(torch.equal, before, vectors(agent)))
    assert play(agent, env) == queries
    assert all(map(torch.equal, vectors(twin), vectors(agent)))


def test_the_replay_holds_its_own_copy_of_each_state_once(scene):
    states = [scene(seed=seed)[1] for seed in range(3)]
    replay = ReplayBuffer(PSPSettings())
    for state, after in [(0, 1), (1, 2), (0, 1)]:
        replay.add(states[state], np.ones(81, np.float32), 0.0, states[after], False)
    first, second, third = replay.transitions
    assert second.state is first.next_state
    assert third.state is not second.next_state
    expected = states[0].features.copy()
    states[0].features[:] = 0
    np.testing.assert_allclose(first.state.features, expected, atol=1e-3)


@pytest.mark.parametrize("limit", [{"replay_size": 3}, {"replay_megabytes": 0.006}])
def test_the_replay_drops_the_oldest_to_keep_within_its_limits(scene, limit):
    replay = ReplayBuffer(PSPSettings(**limit))
    for step in range(6):  # each takes 40 × (16 + 2 × 12) + 4 × 81 = 1,924 bytes
        state = scene(seed=step)[1]
        replay.add(state, np.ones(81, np.float32), step, state, True)
    assert [transition.reward for transition in replay.transitions] == [3, 4, 5]


def test_with_the_shipped_settings_the_actor_comes_to_prefer_the_useful_samples():
    """One seed of benchmarks/sac_learning.py, with a quarter of its episodes."""
    assert useful_share(0, 25, updates_per_round=0) < 0.6
    assert useful_share(0, 25) > 0.7
