"""A `Bank` that the user put together, held to the same rules as an embedding file."""

import dataclasses
import math
from collections.abc import Iterator

import numpy as np

from apl_gym.bank.bank import LABELS, VECTORS, Bank
from apl_gym.bank.checks import check_shapes, class_numbers, doubts, unit_rows
from apl_gym.bank.twins import twin_notes
from apl_gym.data.names import readable
from apl_gym.errors import InputError

_BLOCK_ROWS = 4096


def checked(bank: Bank) -> Bank:
    """Lists and tensors become arrays. Vectors are not copied: they are normalised as they are read."""
    given = {name: getattr(bank, name) for name in (*VECTORS, *LABELS, "pool_names")}
    try:
        arrays = {name: np.asanyarray(value) for name, value in given.items() if value is not None}

        def blocks(name: str) -> Iterator[np.ndarray]:
            for start in range(0, len(arrays[name]), _BLOCK_ROWS):
                yield unit_rows(arrays[name][start : start + _BLOCK_ROWS], name, start)

        check_shapes({name: array.shape for name, array in arrays.items()} | {"class_names": (len(bank.class_names),)})
        labels = {name: array for name, array in arrays.items() if name in LABELS}
        if wrong := [name for name, array in labels.items() if array.dtype.kind not in "iu"]:
            raise InputError(f"{wrong[0]!r} must hold integers.")
        class_numbers(labels, bank.class_names, first_label=0)
        if not 0 < bank.logit_scale < math.inf:
            raise InputError(f"'logit_scale' must be above 0, not {bank.logit_scale:g}.")
        for name in arrays.keys() & set(VECTORS):
            for _ in blocks(name):  # which refuses NaN and zeros
                pass
    except (ValueError, TypeError) as error:
        raise InputError(f"Cannot use the bank {bank.name!r}. {error}") from None
    names = tuple(map(readable, bank.class_names))
    notes = (*bank.notes, *doubts(names, bank.logit_scale), *twin_notes(arrays, blocks))
    return dataclasses.replace(bank, **arrays, class_names=names, notes=tuple(dict.fromkeys(notes)))
