"""XPL: a step against a plain computation on open_clip's own encoder, and what its paths are shown."""

import numpy as np
import pytest
import torch
from PIL import Image
from torch.nn.functional import cross_entropy, normalize

from apl_gym.backbones import image_tower
from apl_gym.bank.vectors import EmbeddingCache
from apl_gym.core.pool import Pool
from apl_gym.data.images import strongly_augmented
from apl_gym.errors import BackboneError, InputError
from apl_gym.learners import xpl


def plain_logits(learner, parameters, path, pixels):
    layout, context = [(learner.layout, parameters.context), (learner._short.layout, parameters.short_context)][path]
    tokens, model = context @ parameters.weight.T + parameters.bias, layout.backbone.model

    def join(_norm, inputs):
        return torch.cat([inputs[0], tokens.expand(len(pixels), -1, -1)], dim=1)

    with model.visual.ln_pre.register_forward_pre_hook(join):
        return layout.classifier(context).logits(normalize(model.encode_image(pixels), dim=-1))


def test_a_steps_gradient_is_that_of_the_plain_loss(painted_env, monkeypatch):
    threshold, shown, found = 0.413, [], []
    env = painted_env("xpl", prompt={"batch_size": 3}, xpl={"ratio": 5, "threshold": threshold, "weight": 0.5})
    env.reset(seed=0)
    learner, pixels = env.learner, env.learner._pixels
    monkeypatch.setitem(image_tower._CHUNK_ROWS, "cpu", 40)
    monkeypatch.setattr(learner, "_pixels", lambda images: (shown.append(pixels(images)), shown[-1])[1])

    def one_gradient(parameters, _settings, _batches, epoch):
        found.extend([parameters, torch.autograd.grad(next(iter(epoch())), parameters)])

    monkeypatch.setattr(xpl, "optimise", one_gradient)
    learner.fit(np.arange(3), torch.eye(3)[[1, 1, 1]], torch.ones(3))
    (parameters, gradients), (labelled, weak, strong) = found, shown
    assert [len(each) for each in (*parameters[:2], labelled, weak, strong)] == [16, 8, 3, 15, 15]
    assert (weak != strong).flatten(1).any(dim=1).sum() > 10
    loss, passed = 0, []
    for path in (0, 1):
        confidence, guesses = plain_logits(learner, parameters, 1 - path, weak).softmax(dim=1).max(dim=1)
        guessed = cross_entropy(plain_logits(learner, parameters, path, strong), guesses, reduction="none")
        loss += cross_entropy(plain_logits(learner, parameters, path, labelled), torch.tensor([1, 1, 1]))
        loss += 0.5 * (guessed * (confidence >= threshold)).mean()
        passed.append(confidence >= threshold)
    assert 0 < torch.cat(passed).sum() < 30
    assert not torch.equal(*passed)
    for ours, theirs in zip(gradients, torch.autograd.grad(loss, parameters), strict=True):
        torch.testing.assert_close(ours, theirs, atol=1e-4 * float(theirs.abs().max()), rtol=1e-3)
    torch.testing.assert_close(learner.logits(weak), plain_logits(learner, parameters, 0, weak), atol=1e-4, rtol=1e-4)


def test_it_learns_the_colours(painted_env):
    prompt = {"steps": 25, "batch_size": 6, "learning_rate": 0.01}
    env = painted_env("xpl", shots=2, rounds=0, prompt=prompt, xpl={"ratio": 1})
    assert env.reset(seed=0)[1]["accuracy"] > 0.9


def test_an_epoch_of_the_paper_schedule_passes_over_the_unlabelled_images_without_the_junk(painted_env, monkeypatch):
    env = painted_env("xpl", preset="paper", prompt={"epochs": 2, "batch_size": 2}, xpl={"ratio": 5})
    env.reset(seed=0)
    read, images = [], Pool.images
    monkeypatch.setattr(Pool, "images", lambda pool, ids: (read.extend(ids), images(pool, ids))[1])
    env.learner.junk = np.array([4, 5])
    env.learner.fit(np.arange(4), torch.eye(3)[[0, 1, 2, 0]], torch.ones(4))
    assert np.bincount(read).tolist() == [3] * 4 + [0] * 2 + [2] * 30


def test_its_estimate_of_the_time_counts_every_pass(painted_env, monkeypatch):
    env = painted_env("xpl", preset="paper", prompt={"epochs": 5, "batch_size": 2}, xpl={"ratio": 5})
    learner = env.learner
    assert all(seconds > 0 for seconds in learner._seconds_per_image())
    monkeypatch.setattr(learner, "_seconds_per_image", lambda: (1, 3))
    monkeypatch.setattr(learner, "_seconds_per_pass", lambda: 7)
    step = 2 * (7 + 2 * 3 + 10 * (1 + 3))
    assert env.estimate_seconds([6], scored=50, train_views=1) == [5 * 3 * step + 50]


def test_a_strong_view_follows_its_generator_and_leaves_torchs_alone():
    image = Image.fromarray(np.random.default_rng(0).integers(256, size=(32, 32, 3), dtype=np.uint8))
    before = torch.get_rng_state()
    views = [strongly_augmented(image, np.random.default_rng(seed)).tobytes() for seed in (0, 0, 1)]
    assert views[0] == views[1] != views[2]
    assert torch.equal(torch.get_rng_state(), before)


def test_what_it_cannot_work_with_is_refused(painted_env, tiny_siglip, monkeypatch):
    monkeypatch.setattr(EmbeddingCache, "embed_missing", lambda *_: pytest.fail("it began to embed"))
    with pytest.raises(InputError, match=r"prompt\.context must be 'shared'"):
        painted_env("xpl", prompt={"context": "class"}, views=7)
    with pytest.raises(BackboneError, match="Visual prompts need CLIP's kind"):
        painted_env("xpl", backbone=tiny_siglip, views=7)


def test_its_paths_differ_also_where_the_template_fills_both(painted_env):
    words = len(painted_env("xpl").learner._words)
    first = painted_env("xpl", prompt={"length": words}).learner.first_parameters(np.random.default_rng(0))
    assert 0 < (first.context - first.short_context).abs().max() < 0.02


@pytest.mark.parametrize(("flip", "bright_sides"), [(0, {True}), (0.5, {True, False})])
def test_its_views_are_mirrored_only_as_often_as_asked(flip, bright_sides, painted_env, monkeypatch):
    env = painted_env("xpl", xpl={"flip": flip, "least_crop": 1})
    env.reset(seed=0)
    ramp = Image.linear_gradient("L").rotate(90).convert("RGB")  # bright on the right
    monkeypatch.setattr(Pool, "images", lambda _, ids: [ramp] * len(ids))
    views = map(np.asarray, env.learner._weak_views(np.arange(20)))
    assert {bool(view[:, -1].mean() > view[:, 0].mean()) for view in views} == bright_sides
