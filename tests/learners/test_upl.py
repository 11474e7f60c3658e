"""UPL with its ensemble, and UPL* with its teachers."""

import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy.special import softmax
from support import made_up_bank, made_up_env, play
from tiny_models import save_open_clip, tiny_clip_config
from typer.testing import CliRunner

from apl_app.cli import app
from apl_gym import Prompts
from apl_gym.bank.npz import save_bank
from apl_gym.bank.vectors import EmbeddingCache
from apl_gym.errors import BackboneError, InputError
from apl_gym.learners.upl import most_confident

BANK = made_up_bank(noise=0.1, class_names=("dog", "brown fox", "thing", "quick dog"))
UNLABELLED = {"shots": 0, "rounds": 0, "prompt": {"steps": 2}, "upl": {"per_class": 3, "prompts": 2}}


def trained(env):
    env.reset(seed=0)
    return env.learner


def test_one_prompt_is_coop_on_each_classs_surest_guesses_whatever_the_labels(tiny_clip):
    keywords = {"backbone": tiny_clip, "prompt": {"steps": 3, "length": 4}, "upl": {"per_class": 5, "prompts": 1}}
    coop = made_up_env(BANK, learner="coop", backbone=tiny_clip, prompt={"steps": 3, "context": "shared", "anchor": 0})
    features = coop.reset(seed=0)[0]["features"]
    guesses = softmax(20 * features.astype(float) @ BANK.text.T, axis=1)
    surest = sorted(range(120), key=lambda row: -guesses[row].max())
    ids = np.array([row for label in range(4) for row in [row for row in surest if guesses[row].argmax() == label][:5]])
    targets = torch.eye(4, device=coop.learner.pool.device)[guesses[ids].argmax(axis=1)]
    coop.learner.fit(ids, targets, targets.sum(dim=1))
    unlabelled = trained(made_up_env(BANK, learner="upl", shots=0, rounds=0, **keywords))
    misled = made_up_env(BANK, learner="upl", noise_rate=1, **keywords)
    assert play(misled)[-1][2]["pseudo_labels"] == 0
    for learner in (unlabelled, misled.learner):
        assert torch.equal(learner.prompts.context, coop.learner.prompts.context)


@pytest.mark.parametrize(
    "keywords",
    [
        {},
        {"prompt": {"steps": 2, "length": 4}},  # the template's words alone
        {"preset": "paper", "prompt": {"epochs": 2}},
        {
            "descriptions": {
                "dog": ["is lazy", "has a texture"],
                "brown fox": ["is quick"],
                "thing": [],
                "quick dog": [],
            }
        },
    ],
)
def test_the_logits_are_the_mean_of_prompts_that_differ_and_can_be_saved(tiny_clip, tmp_path, keywords):
    env = made_up_env(BANK, learner="upl", backbone=tiny_clip, device="cpu", precision="fp32", **UNLABELLED | keywords)
    learner, features = trained(env), torch.tensor(BANK.test)
    first, second = (learner.layout.classifier(each).logits(features) for each in learner.prompts.context.chunk(2))
    assert (first - second).abs().max() > 0.01
    torch.testing.assert_close(learner.logits(features), (first + second) / 2, atol=1e-4, rtol=1e-4)
    learner.prompts.save(tmp_path / "prompts.safetensors")
    torch.testing.assert_close(
        Prompts.load(tmp_path / "prompts.safetensors", device="cpu").logits(features), learner.logits(features)
    )


def test_with_its_own_backbone_for_the_one_teacher_upl_star_is_upl(painted_env, tiny_clip, tiny_siglip):
    def context(learner, **keywords):
        return trained(painted_env(learner, **UNLABELLED, **keywords)).prompts.context

    assert torch.equal(context("upl_star", teachers=tiny_clip), context("upl"))
    assert not torch.equal(context("upl_star", teachers=tiny_siglip), context("upl"))


def test_each_teachers_logits_are_its_own_zero_shot_logits(painted_env, tiny_clip, tiny_siglip):
    both = trained(painted_env("upl_star", teachers=f"{tiny_siglip}, {tiny_clip}", **UNLABELLED)).pool
    ids = np.arange(both.size)
    for place, teacher in enumerate((tiny_siglip, tiny_clip)):
        own = trained(painted_env("residual", backbone=teacher)).pool
        torch.testing.assert_close(both.teacher_logits(ids)[:, place], own.classes.zero_shot.logits(own.features(ids)))


def test_the_teachers_probabilities_are_averaged_and_not_their_logits():
    pool = trained(made_up_env(made_up_bank(n_classes=2, per_class=2))).pool
    logits = torch.zeros(4, 3, 2)
    logits[:, :, 0] = torch.tensor([[50, -2, -2], [3, 3, 3], [50, 50, -1], [-3, -3, -3]])
    found = most_confident(pool, lambda ids: logits[ids], 2)
    assert (found.ids.tolist(), found.labels.tolist()) == ([1, 2, 3, 0], [0, 0, 1, 1])


def test_a_teacher_that_cannot_be_had_is_refused_before_any_image_is_embedded(painted_env, tmp_path, monkeypatch):
    monkeypatch.setattr(EmbeddingCache, "embed_missing", lambda *_: pytest.fail("it began to embed"))
    with pytest.raises(BackboneError, match=r"no such folder.* choose others with `teachers`"):
        painted_env("upl_star", teachers=[str(tmp_path / "absent")])


def test_a_teacher_with_other_weights_under_the_same_name_gives_other_logits(painted_env, tmp_path):
    def logits(width):
        shutil.rmtree(tmp_path / "teacher", ignore_errors=True)
        teacher = save_open_clip(tmp_path / "teacher", tiny_clip_config(width=width))
        return painted_env("residual", teachers=teacher).bank.pool_teacher_logits

    assert not np.allclose(logits(32), logits(16))


def test_a_ready_bank_gives_the_teachers_that_are_asked_for():
    logits = np.random.default_rng(0).normal(size=(120, 2, 4))
    bank = replace(BANK, teachers=("RN101:openai", "ViT-B-16:openai"), pool_teacher_logits=logits)
    np.testing.assert_array_equal(made_up_env(bank, teachers="ViT-B/16").bank.pool_teacher_logits, logits[:, 1:])
    with pytest.raises(InputError, match=r"no logits of RN50:openai\. Its teachers are RN101"):
        made_up_env(bank, teachers="RN50")


def test_the_teachers_do_not_outlast_their_template(painted_env, tiny_siglip, tmp_path):
    again = {"data": painted_env("residual", teachers=tiny_siglip).bank, "template": "a sketch of {}."}
    assert painted_env("residual", **again).bank.pool_teacher_logits is None
    with pytest.raises(InputError, match=r"needs the logits of other backbones.*`template`"):
        painted_env("upl_star", **again)
    save_bank(again["data"], file := tmp_path / "taught.npz")
    flags = ["--teachers", str(tiny_siglip), "--template", again["template"]]
    assert "--teachers cannot apply" in CliRunner().invoke(app, ["embed", str(file), *flags]).output


def test_no_teacher_counts_twice(painted_env, tiny_siglip):
    with pytest.raises(InputError, match="among the `teachers` twice"):
        painted_env("upl_star", teachers=[tiny_siglip, f"{tiny_siglip}/"])
