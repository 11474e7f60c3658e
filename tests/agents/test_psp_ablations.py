"""The variants of PSP's update, against the dense float64 networks and cases worked by hand."""

import copy
import dataclasses

import numpy as np
import pytest
import torch
from dense_psp import assert_same_gradients, dense_network, dense_q, scramble, weights_of
from torch.distributions import Normal, kl_divergence

import apl_agents
from apl_agents.psp.alignment import VAE, bin_means, pad_to_match, targets_by_id
from apl_agents.psp.networks import Rows

REWARD, GAMMA, TAU = -3.0, 0.5, 0.25


def test_padding_and_matching_by_id_on_worked_cases():
    long, short = torch.tensor([1.0, 2, 3, 4]), torch.tensor([5.0, 7])
    assert [vector.tolist() for vector in pad_to_match(long, short)] == [[1, 2, 3, 4], [5, 7, 0, 0]]
    assert targets_by_id(np.array([2, 4, 8, 9]), np.array([4, 8]), short).tolist() == [6, 5, 7, 6]
    assert targets_by_id(np.array([3, 8]), np.array([1, 2, 8, 9]), long).tolist() == [2.5, 3]  # other candidates


def stretch_means(vector):
    edges = np.arange(65) * len(vector) / 64
    return torch.stack([vector[int(edges[k]) : int(np.ceil(edges[k + 1]))].mean() for k in range(64)])


def coder(w, name, inputs):
    return (inputs @ w[f"{name}.0.weight"].T + w[f"{name}.0.bias"]).tanh() @ w[f"{name}.2.weight"].T + w[
        f"{name}.2.bias"
    ]


def pairs_by_id(taken, wanted, algorithm):
    partners = iter(wanted)
    return taken, torch.stack([wanted.mean() if row % 8 == 0 else next(partners) for row in range(40)])


PAIRS = {
    "critics=scalar": lambda taken, wanted, _: (taken.mean(), wanted.mean()),
    "alignment=pad": lambda taken, wanted, _: (taken, torch.cat([wanted, torch.zeros(5)])),
    "alignment=id": pairs_by_id,
    "alignment=vae": lambda taken, wanted, algorithm: [
        coder(weights_of(algorithm.vae), "encoder", stretch_means(vector))[:16] for vector in (taken, wanted)
    ],
}


@pytest.mark.parametrize("variant", PAIRS)
def test_a_variants_step_agrees_with_its_losses_written_out(scene, variant):
    task, state = scene(task={"preset": "paper"})
    next_state = dataclasses.replace(scene(rows=35, seed=1)[1], indices=np.delete(state.indices, slice(None, None, 8)))
    agent = apl_agents.make("psp", task, seed=0, hidden=16, gamma=GAMMA, tau=TAU, **dict([variant.split("=")]))
    algorithm = agent.algorithm
    scramble(agent)
    action = agent.compute_action(state)
    actor, q, v, target = map(weights_of, (agent.actor, algorithm.q, algorithm.v, algorithm.target_v.module))
    noise = torch.tensor(copy.deepcopy(agent.rng).standard_normal(40, np.float32))

    losses = algorithm.step(state, action, REWARD, next_state)

    mean, log_std = dense_network(actor, state).T
    u = mean + noise * log_std.exp()
    soft_q = (dense_q(q, state, u) - Normal(mean, log_std.exp()).log_prob(u).mean()).detach()
    errors = dense_network(v, state)[:, 0] - soft_q
    j_v = (errors.mean() ** 2 if variant == "critics=scalar" else (errors**2).sum()) / 2
    taken = dense_q(q, state, torch.tensor(action[state.indices]).double().log())
    taken, wanted = PAIRS[variant](taken, REWARD + GAMMA * dense_network(target, next_state)[:, 0], algorithm)
    j_q = ((taken - wanted.detach()) ** 2).sum() / 2
    assert losses[:2] == pytest.approx([j_v.item(), j_q.item()], rel=1e-4)
    assert_same_gradients(algorithm.v, j_v, v)
    assert_same_gradients(algorithm.q, j_q, q)
    new_v = weights_of(algorithm.v)
    for name, weight in weights_of(algorithm.target_v.module).items():
        torch.testing.assert_close(weight, TAU * new_v[name] + (1 - TAU) * target[name], rtol=1e-5, atol=1e-7)


def test_the_vaes_loss_is_the_evidence_bound_and_spares_the_critic():
    vae, vectors = VAE(np.random.default_rng(0)), [torch.arange(size).sin().requires_grad_() for size in (200, 3)]
    loss, w = vae.loss(vectors, np.random.default_rng(1)), weights_of(vae)
    inputs = torch.stack([stretch_means(vector.detach().double()) for vector in vectors])
    mean, log_variance = coder(w, "encoder", inputs).chunk(2, dim=1)
    code = Normal(mean, log_variance.exp().sqrt())
    noise = torch.tensor(np.random.default_rng(1).standard_normal((2, 16), np.float32))
    likelihood = Normal(coder(w, "decoder", mean + noise * code.stddev), 1).log_prob(inputs).sum()
    expected = kl_divergence(code, Normal(0, 1)).sum() - likelihood - 64 * np.log(2 * np.pi)
    assert loss.item() == pytest.approx(expected.item(), rel=1e-4)
    loss.backward()
    assert [vector.grad for vector in vectors] == [None, None]
    assert bin_means(torch.arange(128.0))[0, :2].tolist() == [0.5, 2.5]


def test_the_vae_is_trained_by_the_updates(scene):
    task, state = scene()
    agent = apl_agents.make("psp", task, seed=0, hidden=8, alignment="vae")
    before = weights_of(agent.algorithm.vae)
    agent.algorithm.step(state, agent.compute_action(state), REWARD, state)
    assert not any(torch.equal(weight, before[name]) for name, weight in weights_of(agent.algorithm.vae).items())


def test_with_features_as_the_state_the_networks_read_them_and_no_prediction(scene):
    task, state = scene()
    v = apl_agents.make("psp", task, seed=0, hidden=8, state="features").algorithm.v
    w = weights_of(v)
    first = 8**0.5 * torch.tensor(state.features).double() @ w["first.plain.weight"].T + w["first.plain.bias"]
    expected = (first.relu() @ w["second.weight"].T + w["second.bias"]).relu() @ w["last.weight"][0] + w["last.bias"]
    blind = dataclasses.replace(state, residuals=np.full_like(state.residuals, np.nan))
    torch.testing.assert_close(v(Rows.of(blind, "cpu")).double(), expected, rtol=1e-4, atol=1e-8)
