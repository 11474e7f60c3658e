"""CoCoOp, and prompts under the robust ways of training."""

import json
import pickle

import numpy as np
import pytest
import torch
from safetensors.torch import load, save
from stand_in_device import StandIn, send_envs_elsewhere
from support import made_up_bank, made_up_env, play
from torch.nn.functional import cross_entropy

from apl_gym.backbones import text_tower
from apl_gym.backbones.loading import load_backbone
from apl_gym.errors import InputError
from apl_gym.learners.classifier import HEADS
from apl_gym.learners.cocoop import CoCoOpParameters, ConditionalHead

NAMES = ("dog", "brown fox", "thing", "quick dog")
DESCRIPTIONS = {"dog": ["is lazy", "has a texture"], "brown fox": ["is quick"], "thing": [], "quick dog": ["is brown"]}
SMALL = {"test_size": 12, "max_candidates": 4, "self_training": False}


def prompt_env(backbone, learner, **keywords):
    bank = made_up_bank(dim=load_backbone(backbone).dim, noise=0.1, class_names=NAMES)
    return made_up_env(bank, learner=learner, backbone=backbone, precision="fp32", **keywords)


def random_head(env, trainable=False):
    torch.manual_seed(0)
    first = env.learner.first_parameters(np.random.default_rng(0))
    parts = (part + 0.05 * torch.randn_like(part) for part in first._replace(hidden_bias=first.hidden_bias.abs()))
    return ConditionalHead(env.learner.layout, CoCoOpParameters(*(part.requires_grad_(trainable) for part in parts)))


def test_cocoops_logits_are_the_librarys_with_shifted_word_embeddings(tiny_siglip):
    env = prompt_env(tiny_siglip, "cocoop", device="cpu")
    head, backbone = random_head(env), env.learner.layout.backbone
    context, first, first_bias, second, second_bias = head.parameters
    features, expected = torch.tensor(env.bank.test[::25]), []
    assert first.shape == (32 // 16, 32)
    for image in features:
        shifted = context + second @ (first @ image + first_bias).clamp(min=0) + second_bias

        def replace_words(_module, _input, words, shifted=shifted):
            words[:, : len(shifted)] = shifted

        with backbone.model.text_model.embeddings.token_embedding.register_forward_hook(replace_words):
            expected.append(20 * backbone.encode_text([f"a photo of a {name}." for name in NAMES]) @ image)
    torch.testing.assert_close(head.logits(features), torch.stack(expected), atol=1e-3, rtol=1e-4)


def test_images_in_blocks_give_the_gradient_of_coops_layout_one_by_one_and_keep_no_activations(tiny_clip, monkeypatch):
    monkeypatch.setitem(text_tower._CHUNK_ROWS, "cpu", 80)
    env = prompt_env(tiny_clip, "cocoop", descriptions=DESCRIPTIONS, device="cpu")
    head, features, labels = random_head(env, True), torch.tensor(env.bank.test[::24]), torch.arange(5) % 4
    assert head.layout.contexts_per_pass == 2
    contexts, kept = head.parameters.contexts(features), []
    expected = torch.stack([head.layout.classifier(contexts[row]).logits(features[row]) for row in range(5)])
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: kept.append(tensor.numel()) or tensor, lambda x: x):
        found = head.logits(features)
    assert sum(kept) <= features.numel()
    ours, theirs = (torch.autograd.grad(cross_entropy(each, labels), head.parameters) for each in (found, expected))
    torch.testing.assert_close(ours, theirs, atol=1e-3, rtol=1e-3)


def test_cocoop_starts_as_its_template_and_learns(tiny_clip):
    env = prompt_env(tiny_clip, "cocoop", prompt={"learning_rate": 0.01, "steps": 30}, shots=3, rounds=0, **SMALL)
    first = ConditionalHead(env.learner.layout, env.learner.first_parameters(np.random.default_rng(0)))
    texts = env.learner.layout.backbone.encode_text([f"a photo of a {name}." for name in NAMES])
    features = torch.tensor(env.bank.test)
    torch.testing.assert_close(first.logits(features), 20 * features @ texts.T, atol=1e-3, rtol=1e-4)
    assert (first.logits(features).argmax(dim=1).numpy() == env.bank.test_labels).mean() < 0.6
    assert env.reset(seed=0)[1]["accuracy"] > 0.8
    assert env.learner.head().parameters.shift_weight.any()


def test_a_stored_conditional_head_scores_alike_and_knows_its_model(tiny_clip, tiny_siglip):
    env = prompt_env(tiny_clip, "cocoop")
    head, features = random_head(env), torch.tensor(env.bank.test[:3])
    tensors, facts = head.to_tensors()
    stored = load(save({name: each.contiguous() for name, each in tensors.items()})), json.loads(json.dumps(facts))
    restored = HEADS[head.kind].from_tensors(*stored, lambda: head.layout.backbone)
    assert torch.equal(restored.logits(features), head.logits(features))
    assert restored.logits(features[:0]).shape == (0, 4)
    with pytest.raises(InputError, match="another model"):
        HEADS[head.kind].from_tensors(*stored, lambda: load_backbone(tiny_siglip))


@pytest.mark.parametrize(("learner", "training"), [("coop", "joapr"), ("cocoop", "joapr"), ("upl", "plain")])
def test_a_snapshot_or_a_pickle_goes_on_as_the_learner_would(tiny_clip, learner, training):
    env = prompt_env(tiny_clip, learner, training=training, prompt={"steps": 2}, shots=1, **SMALL)
    features = torch.tensor(env.reset(seed=0)[0]["features"], device=env.learner.pool.device)
    twin = pickle.loads(pickle.dumps(env.learner))
    twin.reset(twin.pool, twin.rng)
    twin.restore(load(save(env.learner.snapshot())))
    np.testing.assert_array_equal(twin.clean_probabilities, env.learner.clean_probabilities)
    for each in (env.learner, twin):
        each.fit(np.arange(4), torch.eye(4).to(features), torch.ones(4).to(features))
    assert torch.equal(twin.head().logits(features), env.learner.logits(features))


@pytest.mark.parametrize("learner", ["coop", "cocoop"])
@pytest.mark.parametrize("training", ["plain", "joapr"])
@pytest.mark.parametrize("schedule", ["fast", "paper"])
def test_text_passes_counts_what_the_tower_does(tiny_clip, learner, training, schedule, monkeypatch):
    monkeypatch.setitem(text_tower._CHUNK_ROWS, "cpu", 16)
    prompt = {"schedule": schedule, "steps": 2, "epochs": 2, "batch_size": 1}
    env = prompt_env(tiny_clip, learner, training=training, prompt=prompt, robust={"warm_up": 0}, device="cpu")
    learned = env.learner  # it is asked before any episode, as `apl compare` does
    expected = learned.text_passes(3) + learned.judging_passes(3, views=1)
    env.reset(seed=0)
    call, halves = text_tower.TextTower.__call__, []

    def counted(self, chunks, context):
        halves.append(copies := sum(len(chunk.pooled) for chunk in chunks) / len(NAMES))
        embeddings = call(self, chunks, context)
        if embeddings.requires_grad:
            embeddings.register_hook(lambda _: halves.append(copies))
        return embeddings

    monkeypatch.setattr(text_tower.TextTower, "__call__", counted)
    env.learner.fit(np.arange(3), torch.eye(4)[:3], torch.ones(3))
    env.learner.logits(torch.tensor(env.bank.test[:5]))
    assert sum(halves) / 2 == expected + learned.scoring_passes(5)


def test_joapr_shields_prompts_from_wrong_labels(tiny_clip):
    keywords = {"shots": 10, "rounds": 0, "noise_rate": 0.3, "prompt": {"learning_rate": 0.02, "steps": 30}}
    env = prompt_env(tiny_clip, "coop", training="joapr", **keywords)
    observation, info = env.reset(seed=0)
    is_right = env.bank.pool_labels[env.labelled_rows] == observation["labels"]
    assert info["accuracy"] > prompt_env(tiny_clip, "coop", **keywords).reset(seed=0)[1]["accuracy"] + 0.05
    assert env.learner.clean_probabilities[is_right].mean() > env.learner.clean_probabilities[~is_right].mean() + 0.5


@pytest.mark.parametrize(
    ("learner", "training", "preset"),
    [("residual", "joapr", "paper"), ("cocoop", "joapr", "default"), ("upl", "plain", "default")],
)
def test_on_a_stand_in_device_the_episode_is_the_cpus(tiny_clip, learner, training, preset, monkeypatch):
    monkeypatch.setitem(text_tower._CHUNK_ROWS, "cpu", 32)
    keywords = {
        "prompt": {"steps": 2},
        "upl": {"prompts": 2},
        "residual": {"epochs": 3},
        "rounds": 1,
        **SMALL,
        "test_size": 4,
    }

    def on(device):
        env = prompt_env(tiny_clip, learner, training=training, preset=preset, device=device, **keywords)
        return play(env)[-1][0]["probabilities"]

    expected = on("cpu")
    send_envs_elsewhere(monkeypatch)
    with StandIn() as device:
        found = on("auto")
    assert device.operations > 100
    np.testing.assert_allclose(found, expected, atol=1e-2)
