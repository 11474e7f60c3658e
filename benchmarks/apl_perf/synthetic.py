"""Models and banks of realistic shapes that are filled with random numbers, and altered copies of real banks."""

import dataclasses
import json
from pathlib import Path
from typing import Any

import numpy as np
import open_clip
from safetensors.torch import save_file

from apl_gym.bank.bank import VIEWS, Bank
from apl_gym.bank.npz import load_bank
from apl_gym.data.descriptions import SHIPPED_FOLDER

CLIP = "ViT-B-32-quickgelu"


def save_random_clip(folder: Path) -> str:
    """Save CLIP ViT-B/32 with random weights in `folder`, and return its name as a backbone."""
    folder.mkdir(exist_ok=True)
    config = open_clip.get_model_config(CLIP)
    (folder / "open_clip_config.json").write_text(json.dumps({"model_cfg": config}))
    weights = open_clip.CLIP(**config).state_dict()
    save_file({name: tensor.contiguous() for name, tensor in weights.items()}, folder / "open_clip_model.safetensors")
    return str(folder)


def shipped_descriptions(name: str) -> dict[str, list[str]]:
    """Return a named set's descriptions by class name.

    Real words matter, since their length decides the text tower's work.
    """
    file = SHIPPED_FOLDER / f"{name}.json"
    return json.loads(file.read_text(encoding="utf-8"))["descriptions"]


def sample_clusters(centres: np.ndarray, labels: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Draw a unit vector around each label's class centre, shape `(n, D)`. The classes overlap heavily."""
    vectors = centres[labels] + 4 * rng.standard_normal((len(labels), centres.shape[1]), np.float32)
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


def random_bank(class_names: list[str], pool: int, test: int, dim: int, **fields: Any) -> Bank:
    """Make a bank of Gaussian classes with `pool` and `test` rows, in which row i has class i mod K."""
    rng = np.random.default_rng(0)
    centres = rng.standard_normal((len(class_names), dim), np.float32)
    for part, size in (("pool", pool), ("test", test)):
        labels = np.arange(size) % len(centres)
        fields |= {part: sample_clusters(centres, labels, rng), f"{part}_labels": labels}
    text = sample_clusters(centres, np.arange(len(centres)), rng)
    return Bank(text=text, class_names=tuple(class_names), **fields)


def with_views(bank: Bank, count: int) -> Bank:
    """Return the bank with `count` views of each pool row, made by adding noise to it."""
    noise = np.random.default_rng(0).standard_normal((len(bank.pool), count, bank.pool.shape[1]), np.float32)
    views = bank.pool[:, None] + 0.01 * noise
    return dataclasses.replace(bank, pool_views=views / np.linalg.norm(views, axis=-1, keepdims=True))


def load_or_random_bank(data: Path | None, classes: int = 47, pool: int = 1880) -> Bank:
    """Load an embedding file or, without one, make a random bank, by default of dtd-72px's shape."""
    if data is not None:
        return load_bank(data)
    return random_bank([f"class {number}" for number in range(classes)], pool, 1128, 768, name="made-up data")


def keep_rows(bank: Bank, part: str, rows: np.ndarray, **changes: Any) -> Bank:
    """Return the bank with only these `rows` of one part, such as "pool", and with `changes` to other fields."""
    kept = {name: array[rows] for name, array in bank.arrays.items() if name.startswith(part)}
    return dataclasses.replace(bank, **kept | changes)


def enlarge_pool(bank: Bank, times: int) -> Bank:
    """Return a bank with `times` as many pool rows: copies with noise as large as the spread between rows."""
    pool = np.asarray(bank.pool, np.float32)
    noise = np.random.default_rng(0).standard_normal((times - 1, *pool.shape), np.float32) * pool.std(axis=0)
    pool = np.concatenate([pool, *(pool + noise)])
    pool /= np.linalg.norm(pool, axis=1, keepdims=True)
    labels = None if bank.pool_labels is None else np.tile(bank.pool_labels, times)
    left_out: dict[str, Any] = dict.fromkeys((*VIEWS, "pool_names"))
    return dataclasses.replace(bank, pool=pool, pool_labels=labels, **left_out)
