"""Class names that are not plain words, from a folder to a bank, and in files that were made before."""

import dataclasses

import numpy as np
import pytest
from commands import apl
from data.trees import class_folders
from support import made_up_env

from apl_gym import Classifier
from apl_gym.bank import build
from apl_gym.bank.npz import load_bank, save_bank

NAMES = ("01.Slow river", "AnnualCrop")
PROMPTS = ["a photo of a slow river.", "a photo of a annual crop."]
QUICK = {"views": 0, "backbone": "ViT-B-32:openai"}


@pytest.fixture
def folder(tmp_path):
    return class_folders(tmp_path / "tiles", NAMES)


@pytest.fixture
def as_spelt(folder, model, opened, monkeypatch):
    """The bank, and the cache, as they were made before names were turned into words."""
    with monkeypatch.context() as patch:
        patch.setattr(build, "plain_names", tuple)
        return opened(folder, **QUICK)


def test_a_cached_bank_gets_plain_words_without_embedding_an_image_again(as_spelt, folder, model, opened, tmp_path):
    before, bank = model.images, opened(folder, **QUICK)
    assert (bank.class_names, model.images) == (NAMES, before)
    np.testing.assert_array_equal(bank.text, model.encode_text(PROMPTS))
    save_bank(bank, tmp_path / "new.npz")
    assert not load_bank(tmp_path / "new.npz").lacks_plain_words


@pytest.mark.parametrize("digest", [{}, {"weights_digest": None}])
def test_an_earlier_file_opens_says_so_and_can_be_renewed(as_spelt, model, opened, tmp_path, digest):
    save_bank(dataclasses.replace(as_spelt, **digest), file := tmp_path / "old.npz")
    with pytest.warns(UserWarning, match="as they are spelt"):
        np.testing.assert_array_equal(made_up_env(str(file), rounds=1).bank.text, as_spelt.text)
    renewed = opened(file, template=as_spelt.template)
    np.testing.assert_array_equal(renewed.text, model.encode_text(PROMPTS))
    assert not renewed.lacks_plain_words


@pytest.mark.filterwarnings("ignore:The class embeddings")
def test_a_classifier_without_a_digest_knows_its_backbone_by_either_wording(as_spelt, folder, opened, tmp_path):
    for bank in (as_spelt, opened(folder, **QUICK)):
        env = made_up_env(dataclasses.replace(bank, weights_digest=None), rounds=1)
        env.reset(seed=0)
        Classifier.of(env).save(tmp_path / "model.safetensors")
        assert {each.label for each in Classifier.load(tmp_path / "model.safetensors").predict(folder)} <= set(NAMES)


def test_apl_data_shows_the_prompts_or_that_there_are_none(folder, tmp_path):
    assert "'a photo of a slow river.'" in " ".join(apl("data", str(folder)).split())
    assert "carry no meaning" in " ".join(apl("data", str(class_folders(tmp_path / "ids", ("1", "2")))).split())
