"""PLOT: its plan against the POT library, its logits by hand, and its training, also under JoAPR."""

from dataclasses import replace

import numpy as np
import ot
import pytest
import torch
from support import made_up_bank, made_up_env, play, unit
from torch.nn.functional import normalize

from apl_gym.learners import plot
from apl_gym.learners.plot import TransportHead, transport_plan
from apl_gym.training import losses

NAMES = ("dog", "brown fox", "thing", "quick dog")


def pots_plan(cosines, epsilon=0.1):
    places, prompts = cosines.shape
    return ot.sinkhorn(ot.unif(places), ot.unif(prompts), 1 - cosines.double().numpy(), epsilon, stopThr=1e-12)


def with_places(bank, noise=0.1):
    rng = np.random.default_rng(0)
    arrays = {name: array for name, array in bank.arrays.items() if name in ("pool", "pool_views", "val", "test")}
    places = {f"{name}_local": array[..., None, :].repeat(5, axis=-2) for name, array in arrays.items()}
    return replace(bank, **{name: unit(array + noise * rng.normal(size=array.shape)) for name, array in places.items()})


@pytest.mark.parametrize(("epsilon", "tolerance", "error"), [(0.1, 0, 1e-4), (0.03, 0, 1e-3), (0.1, 0.01, 0.01)])
def test_the_plan_is_pots(epsilon, tolerance, error):
    cosines = 0.2 + 0.1 * torch.randn(6, 49, 4, generator=torch.Generator().manual_seed(0))
    for plan, own in zip(transport_plan(cosines, epsilon, 100, tolerance), cosines, strict=True):
        np.testing.assert_allclose(plan, pots_plan(own, epsilon), rtol=error)


def test_a_plan_does_not_depend_on_a_slower_one_in_its_batch():
    spreads = torch.tensor([0.02, 0.4])[:, None, None]
    cosines = 0.5 + spreads * torch.randn(2, 49, 4, generator=torch.Generator().manual_seed(0)).tanh()
    together, alone = (transport_plan(some, 0.1, 100, 0.01)[0] for some in (cosines, cosines[:1]))
    assert torch.equal(together, alone)
    assert not torch.equal(alone, transport_plan(cosines, 0.1, 100, 0)[0])


def test_opposite_vectors_do_not_underflow_at_the_least_epsilon():
    plan = transport_plan(torch.tensor([[-1.0, -1.0], [1.0, -1.0]]), 0.03, 100, 0.01)
    np.testing.assert_allclose(plan.sum(dim=0), 0.5, rtol=1e-4)


@pytest.mark.parametrize("kept", [0, 1000])
def test_a_logit_weighs_the_cosines_by_a_plan_that_takes_no_gradient(monkeypatch, kept):
    monkeypatch.setattr(plot, "_KEPT_COSINES", kept)
    monkeypatch.setattr(plot, "_BLOCK_COSINES", 150)
    torch.manual_seed(0)
    prompts, features = (
        normalize(torch.randn(3, 4, 64), dim=-1).requires_grad_(),
        normalize(torch.randn(5, 7, 64), dim=-1),
    )
    found = TransportHead(prompts=prompts, scale=20, epsilon=0.1, iterations=500, tolerance=0).logits(features)
    cosines = [image[1:] @ own.T for image in features for own in prompts]
    expected = torch.stack([20 * (each * torch.tensor(pots_plan(each.detach())).float()).sum() for each in cosines])
    torch.testing.assert_close(found.flatten(), expected, atol=1e-4, rtol=1e-4)
    ours, theirs = (torch.autograd.grad(each.square().sum(), prompts)[0] for each in (found, expected))
    torch.testing.assert_close(ours, theirs, atol=1e-3, rtol=1e-3)


def plot_env(backbone, bank=None, **keywords):
    bank = bank or with_places(made_up_bank(noise=0.1, class_names=NAMES))
    return made_up_env(bank, learner="plot", backbone=backbone, device="cpu", precision="fp32", **keywords)


def test_it_learns_from_the_places_alone_with_four_prompts_that_differ(tiny_clip):
    bank = with_places(made_up_bank(noise=0.1, class_names=NAMES))
    blind = replace(bank, pool=bank.pool[::-1].copy(), test=bank.test[::-1].copy())
    env = plot_env(tiny_clip, blind, shots=4, rounds=0, prompt={"steps": 30, "length": 4, "learning_rate": 0.02})
    assert env.reset(seed=0)[1]["accuracy"] > 0.9
    prompts = env.learner.head().prompts
    assert prompts.shape == (4, 4, 16)
    assert torch.pdist(prompts[0]).min() > 1e-3


def test_joapr_finds_its_wrong_labels(tiny_clip):
    keywords = {"shots": 12, "rounds": 0, "noise_rate": 0.4, "prompt": {"steps": 30, "learning_rate": 0.02}}
    env = plot_env(tiny_clip, training="joapr", **keywords)
    env.reset(seed=0)
    clean, is_right = env.learner.clean_probabilities, env.episode.answers.labels == env.right_answers
    assert clean[is_right].mean() > clean[~is_right].mean() + 0.5
    snapshot = env.learner.snapshot()
    env.learner.reset(env.learner.pool, env.learner.rng)
    env.learner.restore(snapshot)
    np.testing.assert_array_equal(env.learner.clean_probabilities, clean)


def test_its_estimate_of_the_time_counts_four_prompts_and_every_image(tiny_clip, monkeypatch):
    env = plot_env(tiny_clip, preset="paper", training="joapr", prompt={"epochs": 3, "batch_size": 10})
    env.reset(seed=0)
    assert env.learner._seconds_per_image() > 0
    monkeypatch.setattr(env.learner, "_seconds_per_pass", lambda: 1000)
    monkeypatch.setattr(env.learner, "_seconds_per_image", lambda: 1)
    assert env.estimate_seconds([20], scored=7, train_views=5) == [1000 * (4 * 3 * 2 + 0.5) + 3 * 20 * (1 + 1 + 5) + 7]


def test_the_views_that_are_read_on_demand_are_the_pools(monkeypatch):
    monkeypatch.setattr(losses, "_BLOCK_EXAMPLES", 2)
    held, ids = torch.randn(9, 3, 4, 2), np.array([7, 0, 4, 2, 8])
    views, index = losses.LargeViews(held.__getitem__, ids), (torch.tensor([3, 0]), torch.tensor([1, 2]))
    assert torch.equal(views[index], held[ids][index])
    assert torch.equal(torch.cat(list(views.blocks())), held[ids])


@pytest.mark.parametrize("has_views", [True, False])
def test_self_training_shows_it_the_views_whose_places_the_bank_has(tiny_clip, monkeypatch, has_views):
    bank = with_places(made_up_bank(noise=0.1, class_names=NAMES))
    env = plot_env(
        tiny_clip, bank if has_views else replace(bank, pool_views_local=None), prompt={"steps": 1}, rounds=1
    )
    env.reset(seed=0, options={"initial_labels": 4})
    pool, seen, logits = env.episode.pool, [], env.learner.logits
    monkeypatch.setattr(env.learner, "logits", lambda inputs: (seen.append(inputs), logits(inputs))[1])
    env.step(np.ones(120))
    first = np.setdiff1d(np.arange(120), env.episode.answers.ids)[:1]
    expected = torch.cat([pool.features(first), *pool.views(first)[:has_views]])
    torch.testing.assert_close(seen[0][: len(expected), 0], expected)
    assert len(seen[0]) == 64 * len(expected)
    assert play(env)[-1][2]["pseudo_labels"] > 0


def test_the_paper_schedule_trains_on_the_places_of_crops(painted_env, monkeypatch):
    env = painted_env("plot", preset="paper", training="joapr", views=2, shots=2, rounds=0, prompt={"epochs": 3})
    seen, logits = [], TransportHead.logits

    def spy(head, inputs):
        seen.extend(inputs if torch.is_grad_enabled() else [])
        return logits(head, inputs)

    monkeypatch.setattr(TransportHead, "logits", spy)
    env.reset(seed=0)
    crops = torch.tensor(env.bank.pool_train_views_local[env.labelled_rows]).float().flatten(0, 1).flatten(1)
    assert len(seen) == 3 * 6
    assert torch.cdist(torch.stack(seen)[:, 1:].flatten(1), crops).amin(dim=1).max() < 0.02
