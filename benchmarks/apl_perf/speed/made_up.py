"""Models and banks of the real shapes, with random numbers in them."""

import dataclasses
import json
from pathlib import Path
from typing import Any

import numpy as np
import open_clip
from safetensors.torch import save_file

from apl_gym.bank.bank import Bank
from apl_gym.data.descriptions import SHIPPED_FOLDER

CLIP = "ViT-B-32-quickgelu"


def random_clip(folder: Path) -> str:
    """Save ViT-B/32 with random weights, and give its name as a backbone."""
    folder.mkdir(exist_ok=True)
    config = open_clip.get_model_config(CLIP)
    (folder / "open_clip_config.json").write_text(json.dumps({"model_cfg": config}))
    weights = open_clip.CLIP(**config).state_dict()
    save_file({name: tensor.contiguous() for name, tensor in weights.items()}, folder / "open_clip_model.safetensors")
    return str(folder)


def shipped_descriptions(name: str) -> dict[str, list[str]]:
    """A named set's classes. Real words matter, since their length decides the text tower's work."""
    file = SHIPPED_FOLDER / f"{name}.json"
    return json.loads(file.read_text(encoding="utf-8"))["descriptions"]


def clusters(centres: np.ndarray, labels: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Unit vectors around their classes' centres, with much overlap."""
    vectors = centres[labels] + 4 * rng.standard_normal((len(labels), centres.shape[1]), np.float32)
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


def random_bank(class_names: list[str], pool: int, test: int, dim: int, **fields: Any) -> Bank:
    rng = np.random.default_rng(0)
    centres = rng.standard_normal((len(class_names), dim), np.float32)
    for part, size in (("pool", pool), ("test", test)):
        labels = np.arange(size) % len(centres)
        fields |= {part: clusters(centres, labels, rng), f"{part}_labels": labels}
    text = clusters(centres, np.arange(len(centres)), rng)
    return Bank(text=text, class_names=tuple(class_names), **fields)


def with_views(bank: Bank, count: int) -> Bank:
    """Views that are the pool's vectors with some noise."""
    noise = np.random.default_rng(0).standard_normal((len(bank.pool), count, bank.pool.shape[1]), np.float32)
    views = bank.pool[:, None] + 0.01 * noise
    return dataclasses.replace(bank, pool_views=views / np.linalg.norm(views, axis=-1, keepdims=True))
