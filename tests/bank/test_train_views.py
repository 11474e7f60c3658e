import dataclasses

import numpy as np
import pytest
import torch
from data.trees import class_folders, write_images
from PIL import Image
from support import made_up_bank

from apl_gym.bank.npz import load_bank, save_bank
from apl_gym.bank.unlabelled import ImageCollection
from apl_gym.bank.vectors import open_embedding_cache
from apl_gym.config.env_settings import BankSettings, ViewSettings
from apl_gym.core.classes import Classes
from apl_gym.core.pool import Pool
from apl_gym.data.images import numbered_view
from apl_gym.envs.keywords import resolve_settings
from apl_gym.envs.task_ranges import TaskRanges
from apl_gym.envs.task_source import TaskSource
from apl_gym.errors import InputError

WITHOUT = made_up_bank(per_class=5)
BANK = dataclasses.replace(WITHOUT, pool_train_views=np.stack([-WITHOUT.pool, np.roll(WITHOUT.pool, 1, axis=1)], 1))
NO_COLOUR = ViewSettings(greyscale=0, jitter=(0, 0, 0, 0))


@pytest.fixture
def images(tmp_path):
    class_folders(tmp_path / "images/train")
    return write_images(tmp_path / "images", ["test/cat/t.png", "test/dog/t.png"])


def test_a_training_view_is_cropped_and_flipped_but_keeps_its_colours():
    image = Image.new("RGB", (32, 32), (200, 60, 20))
    image.paste((200, 60, 220), (16, 0, 32, 32))
    views = np.array([numbered_view(image, 16, ViewSettings(), 7, -number) for number in range(1, 41)], int)
    assert (views[..., :2] == (200, 60)).all()
    assert {-1, 1} <= set(np.sign(views[:, 0, -1, 2] - views[:, 0, 0, 2]))
    assert len(set((views[..., 2] > 120).sum(axis=(1, 2)))) > 5


def test_training_views_are_made_on_request_and_leave_the_rest_as_it_was(images, model, opened, assert_same):
    plain = opened(images, views=2)
    model.images = 0
    bank = opened(images, views=2, train_views=3)
    assert (plain.pool_train_views, bank.pool_train_views.shape, model.images) == (None, (20, 3, 48), 60)
    assert_same(bank, plain, but=("pool_train_views",))
    # Neither self-training's views nor their colours have a part in them.
    other = opened(images, views=0, train_views=2, view_recipe=ViewSettings(greyscale=1))
    np.testing.assert_array_equal(other.pool_train_views, bank.pool_train_views[:, :2])
    assert (other.pool_views, model.images) == (None, 60)


def test_training_views_follow_the_recipe_with_draws_of_their_own(images, model, opened):
    bank = opened(images, views=2, train_views=2, view_recipe=NO_COLOUR)
    assert len(np.unique(np.concatenate([bank.pool_views, bank.pool_train_views]).reshape(80, 48), axis=0)) == 80
    whole = opened(images, views=0, train_views=2, view_recipe=ViewSettings(crop_scale=(1, 1), flip=0))
    assert np.einsum("nld,nd->nl", whole.pool_train_views, bank.pool, dtype=float).min() > 0.9


def test_images_without_labels_get_the_same_training_views(images, model, opened):
    bank = opened(images, backbone="some/model", views=0, train_views=2)
    collection = ImageCollection.of_folder(images)
    with open_embedding_cache("some/model", settings := BankSettings(train_views=2)) as vectors:
        views = collection.embed(vectors, settings)
    pool = views.pop("pool")
    rows = [collection.rows[collection.ids[name]] for name in bank.pool_names]
    assert list(views) == ["pool_train_views"]
    np.testing.assert_array_equal(pool[rows], bank.pool)
    np.testing.assert_array_equal(views["pool_train_views"][rows], bank.pool_train_views)


@pytest.mark.parametrize(
    ("settings", "kept"),
    [
        ({}, 2),
        ({"train_views": 5}, 2),
        ({"train_views": 1}, 1),
        ({"train_views": 0}, 0),
        ({"views": 1}, 2),
        ({"views": 0}, 0),
        ({"views": 0, "train_views": 2}, 2),
    ],
)
def test_an_embedding_file_keeps_as_many_as_asked(tmp_path, opened, settings, kept):
    save_bank(BANK, tmp_path / "mine.npz")
    views = opened(tmp_path / "mine.npz", **settings).pool_train_views
    np.testing.assert_array_equal(views, BANK.pool_train_views[:, :kept] if kept else None)


def test_a_wrong_shape_is_refused(tmp_path):
    save_bank(dataclasses.replace(BANK, pool_train_views=BANK.pool_train_views[1:]), tmp_path / "mine.npz")
    with pytest.raises(InputError, match=r"'pool_train_views' has shape \(19, 2,"):
        load_bank(tmp_path / "mine.npz")


def test_subsets_and_tasks_keep_each_image_with_its_views(opened):
    task = TaskSource(BANK, TaskRanges(classes=2, pool_per_class=3, imbalance=1), {"val"}).draw(
        np.random.default_rng(0)
    )
    for part in (opened(BANK, pool_size=6), task.bank):
        assert len(part.pool) == 6
        np.testing.assert_array_equal(part.pool_train_views[:, 0], -part.pool)


@pytest.mark.parametrize(("bank", "expected"), [(BANK, BANK.pool_train_views), (WITHOUT, WITHOUT.pool[:, None])])
def test_the_pool_gives_them_by_id_or_else_the_plain_embedding(bank, expected):
    pool = Pool(bank, Classes.of(bank, resolve_settings(), torch.device("cpu"))).reordered(np.array([9, 4, 7]))
    np.testing.assert_allclose(pool.train_views(np.array([2, 0])), expected[[7, 9]], atol=1e-3)
