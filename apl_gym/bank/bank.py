"""The bank: a data set as unit embeddings."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Bank:
    """N pool images, K classes, D dimensions, L views. Vectors are fp16 or fp32, and may be memory-mapped."""

    pool: np.ndarray  # (N, D)
    text: np.ndarray  # (K, D) zero-shot class embeddings
    class_names: tuple[str, ...]
    pool_labels: np.ndarray | None = None  # (N,) int64, from 0
    pool_views: np.ndarray | None = None  # (N, L, D), without the plain embedding
    pool_names: np.ndarray | None = None
    val: np.ndarray | None = None
    val_labels: np.ndarray | None = None
    test: np.ndarray | None = None
    test_labels: np.ndarray | None = None
    backbone: str | None = None
    template: str | None = None  # has one "{}" for the class name
    logit_scale: float = 100.0
    name: str = "custom"
    split: str = "given"  # where the split comes from, for the results

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        # Gymnasium deep-copies an env's keywords; a bank is never changed, so copies can share it.
        return self
