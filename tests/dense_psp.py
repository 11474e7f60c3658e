"""PSP's networks in a plain dense form, in float64."""

import torch

from apl_gym.core.state import gradient_embeddings


def weights_of(network):
    return {name: weight.detach().double().requires_grad_() for name, weight in network.named_parameters()}


def dense_network(w, state, scores=None):
    if "first.dense.weight" in w:
        first, bias = w["first.dense.weight"], w["first.dense.bias"]
    else:
        first = torch.einsum("hr,rk,rd->hkd", w["first.mix.weight"], w["first.by_class"], w["first.by_feature"])
        bias = w["first.mix.bias"]
    hidden = torch.tensor(gradient_embeddings(state)).double() @ first.flatten(1).T + bias
    if "by_score" in w:
        hidden = hidden + torch.outer(scores, w["by_score"])
    hidden = (hidden.relu() @ w["second.weight"].T + w["second.bias"]).relu()
    return hidden @ w["last.weight"].T + w["last.bias"]


def dense_q(w, state, scores):
    scores = scores - scores.mean()
    outputs = dense_network(w, state, scores)
    return outputs[:, 0] if "by_score" in w else outputs[:, 0] + outputs[:, 1] * scores


def assert_same_gradients(network, loss, w):
    for (name, own), expected in zip(network.named_parameters(), torch.autograd.grad(loss, [*w.values()]), strict=True):
        assert expected.any(), name
        assert (own.grad - expected).norm() < 2e-3 * expected.norm(), name


def scramble(agent):
    """New networks give nearly 0 everywhere, and the target equals V, which would hide a mix-up."""
    generator = torch.Generator().manual_seed(0)
    with torch.no_grad():
        for weight in [*agent.algorithm.parameters()]:
            weight += 0.1 * torch.randn(weight.shape, generator=generator)
