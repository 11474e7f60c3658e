"""What the environment notices about its data and its backbone, and when."""

import dataclasses
import shutil

import numpy as np
import pytest
import torch
from data.trees import class_folders
from safetensors.torch import load_file, save_file
from support import made_up_bank, made_up_env, play

from apl_gym import Prompts, ViewSettings
from apl_gym.bank.build import open_bank
from apl_gym.bank.npz import save_bank
from apl_gym.config.env_settings import BankSettings
from apl_gym.errors import InputError

BANK = made_up_bank(noise=0.5)


@pytest.fixture(scope="module")
def embedded(tiny_clip, tmp_path_factory):
    return open_bank(BankSettings(data=class_folders(tmp_path_factory.mktemp("photos")), backbone=tiny_clip, views=0))


@pytest.fixture
def copy(tiny_clip, tmp_path):
    return shutil.copytree(tiny_clip, tmp_path / "copy")


@pytest.fixture
def lookalike(copy):
    weights = {name: tensor.clone() for name, tensor in load_file(copy / "open_clip_model.safetensors").items()}
    weights["text_projection"] = weights["text_projection"].flip(1)
    save_file(weights, copy / "open_clip_model.safetensors")
    return copy


USES = [{"learner": "coop", "prompt": {"steps": 1}}, {"template": "a sketch of a {}."}]


@pytest.mark.parametrize("use", USES)
def test_a_copy_of_the_banks_backbone_serves_when_that_is_gone(embedded, copy, use):
    moved = dataclasses.replace(embedded, backbone="/gone/model")
    found, expected = play(made_up_env(moved, backbone=str(copy), **use)), play(made_up_env(embedded, **use))
    np.testing.assert_allclose(found[-1][0]["probabilities"], expected[-1][0]["probabilities"], atol=1e-4)


@pytest.mark.parametrize("use", USES)
def test_another_model_of_the_same_size_is_refused(embedded, lookalike, use):
    with pytest.raises(InputError, match="is not that model"):
        made_up_env(embedded, backbone=str(lookalike), **use)


def test_saved_prompts_know_their_model(embedded, lookalike, tiny_siglip, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    play(env := made_up_env(embedded, **USES[0]))
    env.learner.prompts.save("~/prompts.safetensors")
    for other in (str(lookalike), tiny_siglip):
        with pytest.raises(InputError, match="is not that model"):
            Prompts.load("~/prompts.safetensors", backbone=other)
    assert Prompts.load(tmp_path / "prompts.safetensors").class_names == ("cat", "dog")


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"descriptions": "typo.json"}, "typo.json"),
        ({"initial_labels": 99}, "initial_labels"),
        ({"max_candidates": 1}, "below the query size"),
        ({"reward": "accuracy", "val_size": 0}, "needs `val`"),
    ],
)
def test_a_cheap_mistake_shows_before_any_model_is_loaded(tmp_path, keywords, message):
    with pytest.raises(InputError, match=message):
        made_up_env(class_folders(tmp_path), backbone="/no/such/model", **keywords)


def with_row(name, value):
    array = getattr(BANK, name).copy()
    array[2] = value
    return {name: array}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (with_row("test", np.nan), "Row 2 of 'test' holds NaN"),
        (with_row("pool_views", np.inf), "Row 2 of 'pool_views'"),
        (with_row("text", 0), "Row 2 of 'text' is all zeros"),
        ({"logit_scale": -1.0}, "above 0"),
        ({"pool": [[1.0], [1.0, 2.0]]}, "Cannot use the bank"),
    ],
)
def test_a_bank_in_memory_is_held_to_a_files_rules(changes, message):
    with pytest.raises(InputError, match=message):
        made_up_env(dataclasses.replace(BANK, **changes))


def test_lists_and_tensors_serve_as_arrays():
    loose = dataclasses.replace(BANK, pool=3 * torch.tensor(BANK.pool), test_labels=BANK.test_labels.tolist())
    assert play(made_up_env(loose))[-1][2]["accuracy"] == play(made_up_env(BANK))[-1][2]["accuracy"]


@pytest.fixture(params=["in memory", "in a file"])
def stored(request, tmp_path):
    def stored(**changes):
        bank = dataclasses.replace(BANK, **changes)
        save_bank(bank, tmp_path / "bank.npz")
        return bank if request.param == "in memory" else tmp_path / "bank.npz"

    return stored


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"logit_scale": 4.6}, "not its logarithm"),
        ({"class_names": ("a_b", "A b", "c", "d")}, "share a name"),
        ({"val": BANK.test}, "validation set are in the test set too"),
        ({"test": BANK.pool}, "pool are in the test set too"),
    ],
)
def test_a_likely_slip_gets_a_warning(stored, changes, message):
    with pytest.warns(UserWarning, match=message):
        made_up_env(stored(**changes))


def test_a_view_recipe_for_a_ready_bank_gets_a_warning():
    with pytest.warns(UserWarning, match="view_recipe has no effect"):
        made_up_env(view_recipe=ViewSettings(flip=0))


def test_underscores_in_class_names_do_not_reach_the_prompts(stored):
    assert made_up_env(stored(class_names=("sea_lion", "b", "c", "d"))).bank.class_names[0] == "sea lion"


@pytest.mark.filterwarnings("ignore:These rows")
def test_test_images_among_the_validation_set_never_reach_a_reward(stored):
    def rewards(bank):
        return [reward for _, reward, _ in play(made_up_env(bank, reward="likelihood"))]

    mixed = stored(val=np.vstack([BANK.test, BANK.val]), val_labels=np.r_[BANK.test_labels, BANK.val_labels])
    assert rewards(mixed) == pytest.approx(rewards(BANK), abs=1e-5)
    with pytest.raises(InputError, match="is all test images"):
        rewards(stored(val=BANK.test))
