import dataclasses
import subprocess
import sys

import numpy as np
import pytest
import torch
from support import made_up_bank, made_up_env, play

from apl_gym import Learner, PromptSettings
from apl_gym.envs.keywords import resolve_settings
from apl_gym.errors import InputError
from apl_gym.utils.devices import choose_device, choose_precision


def test_the_paper_preset_is_the_published_protocol_and_keywords_override_it():
    paper = resolve_settings(preset="paper")
    assert (paper.prompt.schedule, paper.prompt.start, paper.prompt.context) == ("paper", "random", "description")
    assert (paper.prompt.learning_rate, paper.prompt.epochs, paper.prompt.combine) == (0.002, 200, "as")
    assert (paper.descriptions, paper.ust.batch_size, paper.hybrid.gaps) == ("builtin", 32, "cosines")
    assert paper.ust.weight == 1
    changed = resolve_settings(preset="paper", descriptions=None, prompt={"epochs": 3})
    assert changed == dataclasses.replace(paper, descriptions=None, prompt=dataclasses.replace(paper.prompt, epochs=3))
    assert resolve_settings(preset="paper", prompt=PromptSettings()).prompt == PromptSettings()


def test_the_paper_preset_has_none_of_our_safeguards():
    paper = resolve_settings(preset="paper")
    assert (paper.prompt.anchor, paper.prompt.join) == (0, "literal")
    assert not paper.ust.check_names
    assert not paper.ust.plain_view


@pytest.mark.parametrize(
    ("keywords", "expected"),
    [
        ({}, 5),
        ({"views": 2}, 2),
        ({"views": 0}, 0),
        ({"train_views": 9}, 9),
        ({"data": "ready.npz"}, None),
        ({"prompt": {"schedule": "fast"}}, None),
        ({"learner": "residual"}, None),
        ({"learner": "residual", "training": "joapr"}, 5),
        ({"learner": "transductive"}, None),
    ],
)
def test_crops_are_made_where_the_paper_schedule_will_train_on_them(keywords, expected):
    assert resolve_settings(preset="paper", **keywords).train_views == expected


def test_imagenet_shows_fifty_thousand_candidates_unless_told_otherwise():
    assert resolve_settings(data="imagenet").max_candidates == 50_000
    assert resolve_settings(data="imagenet", max_candidates=None).max_candidates is None


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"round": 3}, "Did you mean 'rounds'"),
        ({"rounds": 0}, "rounds=0"),
        ({"query_size": 2.5}, "query_size=2.5"),
        ({"prompt": {"step": 3}}, "Did you mean 'prompt.steps'"),
        ({"hybrid": {"beta": float("nan")}}, "hybrid.beta"),
        ({"learner": "residaul"}, "Did you mean 'residual'"),
        ({"learner": object()}, "subclass of apl_gym.Learner"),
        ({"preset": "papers"}, "Did you mean 'paper'"),
        ({"reward": "test"}, "Unknown reward 'test'"),
        ({"max_candidates": 3}, "below the query size"),
        ({"device": "tpu"}, "Unknown device"),
        ({"device": "cuda:99"}, "CUDA devices"),
        ({"learner": "coop"}, "do not say which backbone"),
    ],
)
def test_a_wrong_keyword_is_named(keywords, message):
    with pytest.raises(InputError, match=message):
        made_up_env(**keywords)


def test_a_bank_is_not_paired_with_another_backbone(tiny_siglip):
    with pytest.raises(InputError, match="were made with 'google/siglip"):
        made_up_env(made_up_bank(backbone="google/siglip-base-patch16-224"), backbone="RN50")
    with pytest.raises(InputError, match="gives 32 dimensions"):
        made_up_env(learner="coop", backbone=tiny_siglip)


class Means(Learner):
    def fit(self, ids, targets, weights):
        self.means = torch.nn.functional.normalize(targets.T @ self.pool.features(ids))

    def logits(self, features):
        return 20 * features @ self.means.T


def test_a_users_learner_is_trained_and_scored():
    bank = made_up_bank(noise=0.1, text=made_up_bank(seed=5).text)
    steps = play(made_up_env(bank, learner=Means(), query_size=12, self_training=False))
    assert steps[0][2]["accuracy"] < 0.6
    assert steps[-1][2]["accuracy"] > 0.95


def test_one_learner_object_cannot_serve_two_running_envs():
    learner = Means()
    first, second = made_up_env(learner=learner), made_up_env(learner=learner)
    first.reset(seed=0)
    second.reset(seed=1)
    with pytest.raises(InputError, match="own object"):
        first.step(np.ones(120))


@pytest.mark.parametrize(("fault", "message"), [(lambda z: z[:, :2], "shape"), (lambda z: z * np.nan, "NaN")])
def test_a_learners_bad_logits_are_reported(fault, message):
    class Faulty(Means):
        def logits(self, features):
            return fault(super().logits(features))

    with pytest.raises(InputError, match=message):
        play(made_up_env(learner=Faulty))


def test_a_gpu_is_chosen_where_there_is_one(monkeypatch):
    for available, expected in ((True, "cuda"), (False, "cpu")):
        monkeypatch.setattr(torch.cuda, "is_available", lambda available=available: available)
        assert choose_device().type == expected


@pytest.mark.parametrize(("native", "expected"), [(False, "fp32"), (True, "bf16")])
def test_bf16_is_chosen_only_where_the_hardware_has_it(monkeypatch, native, expected):
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: native)
    assert choose_precision("auto", torch.device("cpu")) == expected


def test_importing_the_package_and_asking_for_help_load_no_heavy_library():
    program = (
        "import sys, apl_gym; from apl_app.cli import app\n"
        "for words in ([], ['compare'], ['embed'], ['data']): app([*words, '--help'], standalone_mode=False)\n"
        "print('loaded:', *{'torch', 'tianshou', 'transformers', 'open_clip', 'pandas', 'numba'} & set(sys.modules))"
    )
    output = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True).stdout
    assert "--agents" in output
    assert output.splitlines()[-1] == "loaded:"
