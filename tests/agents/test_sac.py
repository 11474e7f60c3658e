"""The networks and the update, against a plain dense version in float64."""

import copy
import dataclasses

import numpy as np
import pytest
import torch
from dense_psp import assert_same_gradients, dense_network, dense_q, scramble, weights_of
from scipy.stats import norm, zscore
from torch.distributions import Normal

import apl_agents
from apl_agents.psp import sac
from apl_agents.psp.actor import centre_scores, log_prior
from apl_agents.psp.networks import Rows
from apl_agents.psp.sac import Standardiser
from apl_agents.psp.soft_dtw import soft_dtw_path


@pytest.mark.parametrize("rank", [None, 3, 32])
@pytest.mark.parametrize(("rows", "hidden"), [(1, 8), (40, 8), (600, 256)], ids=["one row", "small", "oneDNN"])
def test_a_factored_network_agrees_with_its_dense_expansion_in_values_and_gradients(scene, rank, rows, hidden):
    task, state = scene(rows=rows)
    v = apl_agents.make("psp", task, seed=0, rank=rank, hidden=hidden).algorithm.v
    w = weights_of(v)
    found, expected = v(Rows.of(state, "cpu")), dense_network(w, state)[:, 0]
    torch.testing.assert_close(found.double(), expected, rtol=1e-4, atol=1e-8)
    slopes = torch.linspace(-1, 2, rows)
    (found @ slopes).backward()
    assert_same_gradients(v, expected @ slopes.double(), w)


def test_the_losses_on_a_worked_case():
    values, q_values, log_pi = torch.tensor([1.0, 2.0]), torch.tensor([3.0, -1.0]), torch.tensor(-2.0)
    assert sac.value_loss(values, q_values, log_pi) == (4**2 + 1**2) / 2
    assert sac.q_target(-1, 0.5, values).tolist() == [-0.5, 0]
    assert sac.q_loss(q_values, values) == (2**2 + 3**2) / 2
    assert sac.actor_loss(log_pi, q_values) == -2 - 1


@pytest.mark.parametrize("last", [False, True], ids=["bootstraps", "last step"])
@pytest.mark.parametrize("preset", ["default", "paper"])
def test_a_gradient_step_agrees_with_algorithm_1_written_out(scene, preset, last):
    task, state = scene(task={"preset": preset})
    next_state = scene(rows=35, seed=1)[1]
    agent = apl_agents.make("psp", task, seed=0, hidden=16, learning_rate=0.02)
    algorithm, is_paper = agent.algorithm, preset == "paper"
    scramble(agent)
    action = agent.compute_action(state)
    for earlier in (1.0, 4.0):
        algorithm.standardised(earlier)
    actor, q, v, target = map(weights_of, (agent.actor, algorithm.q, algorithm.v, algorithm.target_v.module))
    noise = torch.tensor(copy.deepcopy(agent.rng).standard_normal(40, np.float32))

    losses = algorithm.step(state, action, -3.0, None if last else next_state)

    mean, log_std = dense_network(actor, state).T
    u = mean + noise * log_std.exp()
    log_pi = Normal(mean, log_std.exp()).log_prob(u).mean()
    if not is_paper:
        log_pi = 0.03 * (log_pi - Normal(0, 1).log_prob(u).mean())
    j_v = ((dense_network(v, state)[:, 0] - (dense_q(q, state, u) - log_pi).detach()) ** 2).sum() / 2
    taken = dense_q(q, state, torch.tensor(action[state.indices]).double().log())
    wanted = -3.0 if is_paper else zscore([1, 4, -3])[-1]
    if not last:
        wanted = wanted + 0.9 * dense_network(target, next_state)[:, 0].detach()
        i, j = soft_dtw_path(taken.detach().numpy(), wanted.numpy(), 1.0, banded=False).T
        taken, wanted = taken[i], wanted[j]
    j_q = ((taken - wanted) ** 2).sum() / 2
    j_pi = log_pi - dense_q(weights_of(algorithm.q), state, u).mean()  # line 9 comes after Q's update

    assert losses == pytest.approx([j_v.item(), j_q.item(), j_pi.item()], rel=1e-4)
    for network, loss, before in [(algorithm.v, j_v, v), (algorithm.q, j_q, q), (agent.actor, j_pi, actor)]:
        assert_same_gradients(network, loss, before)
        for name, weight in network.named_parameters():  # Adam's first step is the rate times the gradient's sign
            moved = before[name] - 0.02 * weight.grad / (weight.grad.abs() + 1e-8)
            torch.testing.assert_close(weight, moved.float())
    new_v = weights_of(algorithm.v)
    for name, weight in weights_of(algorithm.target_v.module).items():
        torch.testing.assert_close(weight, 0.1 * new_v[name] + 0.9 * target[name], rtol=1e-5, atol=1e-7)


@pytest.mark.parametrize(("bias", "log_std"), [(-50, -5), (0.5, 0.5), (50, 2)])
def test_the_draw_is_gaussian_with_a_bounded_spread(scene, bias, log_std):
    task, state = scene(rows=4000)
    agent = apl_agents.make("psp", task, seed=0, hidden=8)
    with torch.no_grad():
        agent.actor.last.weight.zero_()
        agent.actor.last.bias.copy_(torch.tensor([3.0, bias]))
        scores, log_pi = agent.actor.sample(Rows.of(state, "cpu"), agent.rng)
    assert scores.std().item() == pytest.approx(np.exp(log_std), rel=0.05)
    assert log_pi.item() == pytest.approx(norm.logpdf(scores, 3, np.exp(log_std)).mean(), rel=1e-4)
    assert log_prior(scores).item() == pytest.approx(norm.logpdf(scores).mean(), rel=1e-4)


def test_q_is_trained_on_the_scores_that_made_the_action(scene):
    task, state = scene()
    agent = apl_agents.make("psp", task, seed=0)
    scores = agent.actor.sample(Rows.of(state, "cpu"), copy.deepcopy(agent.rng)).scores.detach()
    action = torch.tensor(agent.compute_action(state)[state.indices])
    torch.testing.assert_close(action / action.sum(), scores.softmax(dim=0))
    torch.testing.assert_close(sac.scores_from_weights(action), centre_scores(scores))


def test_the_networks_treat_each_row_alone(scene):
    task, state = scene()
    actor = apl_agents.make("psp", task, seed=0).actor
    some = dataclasses.replace(state, residuals=state.residuals[[7, 2]], features=state.features[[7, 2]])
    torch.testing.assert_close(actor(Rows.of(some, "cpu"))[0], actor(Rows.of(state, "cpu"))[0][[7, 2]])


def test_standardised_rewards_agree_with_scipy_and_constant_ones_are_zero():
    rewards, standardised = [-100, -100, -100.5, 3, 0.25], Standardiser()
    expected = [0, 0, *(zscore(rewards[:count])[-1] for count in (3, 4, 5))]
    assert [standardised(reward) for reward in rewards] == pytest.approx(expected)


def test_a_pool_of_several_blocks_gives_the_values_and_gradients_of_one(scene, monkeypatch):
    task, state = scene()
    found = []
    for size in (40, 16):
        monkeypatch.setattr("apl_agents.psp.networks.BLOCK_ROWS", size)
        v = apl_agents.make("psp", task, seed=0).algorithm.v
        values = v(Rows.of(state, "cpu"))
        found.append([values, *torch.autograd.grad(values @ torch.arange(40.0), list(v.parameters()))])
    torch.testing.assert_close(*found)
