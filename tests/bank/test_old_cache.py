"""Vectors that version 1 of the cache filed under a model's name, whatever its weights were."""

import shutil
import sqlite3

import numpy as np
import pytest
from data.trees import picture, write_images

from apl_gym.backbones import loading
from apl_gym.bank import vectors
from apl_gym.config.env_settings import BankSettings
from apl_gym.errors import BackboneError

VECTORS = 20 * 6 + 2


@pytest.fixture
def images(tmp_path):
    names = [f"train/{label}/{number}.png" for label in ("cat", "dog") for number in range(10)]
    return write_images(tmp_path / "images", [*names, "test/cat/t.png", "test/dog/t.png"])


@pytest.fixture
def old_store(cache):
    return cache / "vectors-v1" / f"{vectors.key_by_name(loading.DEFAULT_BACKBONE, BankSettings())}.sqlite"


@pytest.fixture
def right(images, model, opened, cache, old_store, monkeypatch):
    """The right bank. The cache is left as version 1 would have left it."""
    start = vectors.EmbeddingCache.__init__

    def by_name(self, *arguments):
        start(self, *arguments)
        self.key, self.weights_digest = old_store.stem, None

    with monkeypatch.context() as earlier:
        earlier.setattr(vectors.EmbeddingCache, "__init__", by_name)
        bank = opened(images)
    (cache / "vectors-v2").rename(cache / "vectors-v1")
    shutil.rmtree(cache / "backbones-v1")
    model.images = 0
    return bank


@pytest.mark.parametrize("deleted", ["banks-v1", "vectors-v1"])
def test_they_are_adopted_once_a_few_have_been_checked(right, images, model, opened, cache, assert_same, deleted):
    shutil.rmtree(cache / deleted)
    loading.load_backbone(loading.DEFAULT_BACKBONE)
    assert_same(bank := opened(images), right, but=["weights_digest"])
    assert (model.images, bank.weights_digest) == (16, model.identity.weights)


@pytest.mark.parametrize("rows", ["rowid < 9", "rowid > 120", "rowid BETWEEN 50 AND 70"])
def test_none_is_adopted_if_some_are_another_models(right, images, model, opened, cache, old_store, assert_same, rows):
    def tuned(vector):
        vector = np.frombuffer(vector, "<f2") + np.random.default_rng(0).normal(0, 0.015, 48)  # a cosine of 0.995
        return (vector / np.linalg.norm(vector)).astype("<f2").tobytes()

    with sqlite3.connect(old_store) as connection:
        connection.create_function("tuned", 1, tuned)
        connection.execute(f"UPDATE entries SET value = tuned(value) WHERE length(value) = 96 AND {rows}")
    connection.close()
    shutil.rmtree(cache / "banks-v1")
    assert_same(opened(images), right, but=["weights_digest"])
    assert model.images == VECTORS + 16


def test_without_the_model_they_serve_but_take_no_more(right, images, opened, cache, assert_same, monkeypatch):
    def absent(*_):
        raise BackboneError("It is not here.")

    monkeypatch.setattr(loading, "_load", absent)
    shutil.rmtree(cache / "banks-v1")
    assert_same(opened(images), right)
    picture("new").save(images / "train/cat/new.png")
    with pytest.raises(BackboneError, match="not here"):
        opened(images)
