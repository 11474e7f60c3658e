"""Files in version 1 of their formats, as released. Never write them again."""

from pathlib import Path

import numpy as np

from apl_gym.bank.npz import load_bank
from apl_gym.data.descriptions import class_descriptions

RELEASED = Path(__file__).with_name("released")


def test_a_released_embedding_file_opens():
    bank, axes = load_bank(RELEASED / "embeddings-1.npz"), np.eye(4)
    expected = {
        "pool": axes[:3],
        "pool_labels": [0, 1, 1],
        "pool_views": axes[[[1, 2], [2, 3], [3, 0]]],
        "pool_train_views": None,
        "pool_names": ["a.png", "b.png", "é.png"],
        "val": -axes[:1],
        "val_labels": [0],
        "test": -axes[1:3],
        "test_labels": [1, 0],
        "text": axes[[0, 3]],
        "class_names": ("sea lion", "crème brûlée"),
        "backbone": "ViT-B-32:openai",
        "template": "a sketch of a {}.",
        "logit_scale": 50,
        "split": "seeded",
    }
    np.testing.assert_equal({name: getattr(bank, name) for name in expected}, expected)


def test_a_released_description_file_opens():
    found = class_descriptions(RELEASED / "descriptions-1.json", ["sea lion", "crème brûlée", "other"])
    assert found == (("small ear flaps", "is sleek"), ("a burnt sugar crust",), ())
