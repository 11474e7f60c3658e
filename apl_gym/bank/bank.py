"""The bank: a data set as unit embeddings."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from apl_gym.bank.sharing import for_pickling, unpickled

PARTS = ("pool", "val", "test")
LABELS = tuple(f"{part}_labels" for part in PARTS)
VIEWS = ("pool_views", "pool_train_views")
VECTORS = ("pool", *VIEWS, "val", "test", "text")


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Bank:
    """N pool images, K classes, D dimensions, L views. Vectors are fp16 or fp32, and may be memory-mapped."""

    pool: np.ndarray  # (N, D)
    text: np.ndarray  # (K, D) zero-shot class embeddings
    class_names: tuple[str, ...]
    pool_labels: np.ndarray | None = None  # (N,) int64, from 0
    pool_views: np.ndarray | None = None  # (N, L, D) for self-training, without the plain embedding
    pool_train_views: np.ndarray | None = None  # (N, any number, D) crops and flips only, to train on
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
    notes: tuple[str, ...] = ()  # what was noticed in its file, and the user should know

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        # Gymnasium deep-copies an env's keywords; a bank is never changed, so copies can share it.
        return self

    def __getstate__(self) -> dict[str, Any]:
        return {name: for_pickling(value) for name, value in vars(self).items()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        for name, value in state.items():
            vars(self)[name] = unpickled(value)

    def __repr__(self) -> str:
        return f"<Bank {self.name!r}: {len(self.pool):,} in the pool, {len(self.class_names):,} classes>"
