"""The small made-up bank on which `check_learner` tries a learner."""

from collections.abc import Collection
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from apl_gym.bank.bank import TEACHER_LOGITS, VIEWS, Bank
from apl_gym.bank.scan import digest_of
from apl_gym.core.learner import Need

NAMES = ("dog", "fox", "owl", "cat")
POOL_SIZE, TEST_SIZE, _VIEWS, _PLACES, _TEACHERS = 40, 11, 2, 9, 3  # all different, so that a transposed shape shows
_SPREAD = 0.5  # the length of the noise around a class's unit centre
_SCALE = 20.0
_IMAGE_SHAPE = (24, 32, 3)


def made_up_bank(dim: int, needs: Collection[Need], folder: Path) -> Bank:
    """Make clusters around random centres. Row i is of class i mod K, and the class embeddings are a little off.

    Any images are written into `folder`.
    """
    rng = np.random.default_rng(0)

    def near(vectors: np.ndarray, spread: float) -> np.ndarray:
        moved = vectors + spread * rng.normal(size=vectors.shape) / np.sqrt(dim)
        return (moved / np.linalg.norm(moved, axis=-1, keepdims=True)).astype(np.float32)

    centres = near(np.zeros((len(NAMES), dim)), 1)
    pool, test = (near(centres[np.arange(size) % len(NAMES)], _SPREAD) for size in (POOL_SIZE, TEST_SIZE))
    views = near(pool[:, None].repeat(_VIEWS, axis=1), _SPREAD / 4)
    text = near(centres, 2 * _SPREAD)
    vectors = {"pool": pool, "test": test} | dict.fromkeys(VIEWS, views)
    fields: dict[str, Any] = dict(vectors)
    if "local_features" in needs:
        for name, array in vectors.items():
            fields[f"{name}_local"] = near(array[..., None, :].repeat(_PLACES, axis=-2), _SPREAD)
    if "teachers" in needs:
        fields["teachers"] = tuple(f"teacher {number}" for number in range(_TEACHERS))
        fields[TEACHER_LOGITS] = _SCALE * near(pool[:, None].repeat(_TEACHERS, axis=1), _SPREAD) @ text.T
    if "images" in needs:
        colours = rng.uniform(64, 192, (len(NAMES), 3))
        for part in ("pool", "test"):
            rows = range(len(vectors[part]))
            files = [_paint(folder / f"{part}-{row}.png", colours[row % len(NAMES)], rng) for row in rows]
            fields[f"{part}_files"] = np.array(files)
    return Bank(**fields, text=text, class_names=NAMES, logit_scale=_SCALE)


def _paint(file: Path, colour: np.ndarray, rng: np.random.Generator) -> tuple[str, str]:
    """Write a noisy patch of one colour, and return its path and its digest."""
    Image.fromarray((colour + rng.uniform(-60, 60, _IMAGE_SHAPE)).astype(np.uint8)).save(file)
    return str(file), digest_of(file.read_bytes()).hex()
