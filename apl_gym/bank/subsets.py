"""A smaller part of a ready bank."""

import dataclasses
from typing import Any

import numpy as np

from apl_gym.bank.bank import PARTS, Bank
from apl_gym.bank.settings import BankSettings


def cut_down(bank: Bank, settings: BankSettings) -> Bank:
    """Keep as many views and rows as the settings allow. The rows depend on the sizes alone, never on labels."""
    if bank.pool_views is not None and settings.views is not None and settings.views < bank.pool_views.shape[1]:
        bank = dataclasses.replace(bank, pool_views=bank.pool_views[:, : settings.views] if settings.views else None)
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
