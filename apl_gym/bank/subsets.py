"""A smaller part of a ready bank."""

import dataclasses
from typing import Any

import numpy as np

from apl_gym.bank.bank import PARTS, Bank
from apl_gym.bank.settings import BankSettings


def cut_down(bank: Bank, settings: BankSettings) -> Bank:
    """Keep as many views and rows as the settings allow. The rows depend on the sizes alone, never on labels."""
    train_views = 0 if settings.views == 0 and settings.train_views is None else settings.train_views
    bank = dataclasses.replace(
        bank,
        pool_views=_first(bank.pool_views, settings.views),
        pool_train_views=_first(bank.pool_train_views, train_views),
    )
    changes: dict[str, Any] = {}
    for seed, part in enumerate(PARTS):
        vectors, size = getattr(bank, part), settings.size_of(part)
        if vectors is None or size is None or size >= len(vectors):
            continue
        rows = np.sort(np.random.default_rng(seed).permutation(len(vectors))[:size])
        for name, array in vars(bank).items():
            if name.partition("_")[0] == part and array is not None:
                changes[name] = np.asarray(array[rows]) if size else None
    return dataclasses.replace(bank, split=f"{bank.split}; subset", **changes) if changes else bank


def _first(views: np.ndarray | None, count: int | None) -> np.ndarray | None:
    if views is None or count is None or count >= views.shape[1]:
        return views
    return views[:, :count] if count else None
