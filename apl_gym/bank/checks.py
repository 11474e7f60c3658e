"""What a bank's arrays must satisfy, and how the forms that users save become those."""

from collections import Counter
from collections.abc import Mapping, Sequence

import numpy as np

from apl_gym.bank.bank import PARTS, VIEWS
from apl_gym.data.limits import check_class_count
from apl_gym.data.names import first_few, folded
from apl_gym.errors import InputError

_USUAL_SCALES_FROM = 6  # the logarithms of CLIP's and SigLIP's scales are below 5


def check_shapes(shapes: Mapping[str, tuple[int, ...]]) -> None:
    """`shapes` has an entry for each array that is present, `class_names` among them."""
    if missing := [name for name in ("pool", "text", "class_names") if name not in shapes]:
        raise InputError(f"It has no {' and no '.join(map(repr, missing))}. It holds: {first_few(list(shapes), 20)}.")
    for name in ("pool", "text", "val", "test"):
        if name in shapes and (len(shapes[name]) != 2 or 0 in shapes[name]):
            raise InputError(f"{name!r} must have a row for each vector, but its shape is {shapes[name]}.")
    for part in ("val", "test"):
        if (part in shapes) != (f"{part}_labels" in shapes):
            raise InputError(f"{part!r} and '{part}_labels' go together, but only one is there.")
    (n_pool, dim), n_classes = shapes["pool"], shapes["text"][0]
    check_class_count(n_classes)
    wanted = {
        "text": ((n_classes, dim), "as wide as 'pool'"),
        "class_names": ((n_classes,), "one for each row of 'text'"),
        "pool_names": ((n_pool,), "one for each row of 'pool'"),
    }
    for name in VIEWS:
        n_views = shapes.get(name, ())[1:2] or (1,)
        wanted[name] = ((n_pool, *n_views, dim), "rows of 'pool', views, width of 'pool'")
    for part in (part for part in PARTS if part in shapes):
        wanted[part] = ((shapes[part][0], dim), "as wide as 'pool'")
        wanted[f"{part}_labels"] = (shapes[part][:1], f"one for each row of {part!r}")
    for name, (shape, reason) in wanted.items():
        if shapes.get(name, shape) != shape:
            raise InputError(f"{name!r} has shape {shapes[name]}, but must have {shape}: {reason}.")


def doubts(class_names: Sequence[str], logit_scale: float) -> list[str]:
    """What is allowed, but more often a slip."""
    notes = []
    if twice := [name for name, count in Counter(map(folded, class_names)).items() if count > 1]:
        notes.append(f"Several classes share a name, so their prompts start alike: {first_few(twice)}.")
    if logit_scale < _USUAL_SCALES_FROM:
        notes.append(f"'logit_scale' is only {logit_scale:g}. It must be the factor itself, not its logarithm.")
    return notes


def unit_rows(vectors: np.ndarray, name: str, first_row: int = 0) -> np.ndarray:
    """Vectors of length 1, in fp16 if they came so and else in fp32. Those that are unit already keep their bits."""
    if vectors.dtype.kind not in "fiu":
        raise InputError(f"{name!r} must hold numbers, not {vectors.dtype}.")
    half = vectors.dtype.kind == "f" and vectors.itemsize == 2
    wide: np.ndarray = vectors.astype(np.float32 if half else np.float64, order="C")
    lengths = np.sqrt(np.einsum("...d,...d->...", wide, wide))
    for faulty, fault in ((~np.isfinite(lengths), "holds NaN or infinity"), (lengths == 0, "is all zeros")):
        if faulty.any():
            raise InputError(f"Row {first_row + np.argwhere(faulty)[0, 0]} of {name!r} {fault}.")
    dtype = np.float16 if half else np.float32
    off = abs(lengths - 1) > 2 * np.finfo(dtype).eps
    unit = vectors.astype(dtype, order="C")
    unit[off] = wide[off] / lengths[off, None]
    return unit


def as_text(array: np.ndarray) -> np.ndarray:
    return np.strings.decode(array, "utf-8") if array.dtype.kind == "S" else array.astype(str, copy=False)


def class_numbers(
    labels: Mapping[str, np.ndarray], class_names: Sequence[str], first_label: int | None = None
) -> dict[str, np.ndarray]:
    """Each array of labels as int64 from 0, whether it holds class names, or numbers from 0 or from 1."""
    named, numbered = {}, {}
    for name, values in labels.items():
        if values.dtype.kind not in "SU":
            numbered[name] = _whole_numbers(values, name)
            continue
        spellings, positions = np.unique(as_text(values), return_inverse=True)
        matches = _matching_classes(spellings.tolist(), class_names)
        unclear = [repr(spelling) for spelling, found in matches.items() if len(found) != 1]
        if not unclear:
            named[name] = np.array([found[0] for found in matches.values()], np.int64)[positions]
        elif np.strings.isdecimal(spellings).all():
            numbered[name] = _whole_numbers(spellings.astype(float), name)[positions]
        else:
            raise InputError(f"{name!r} has labels that name no single one of 'class_names': {first_few(unclear)}.")
    if not numbered:
        return named
    first = _first_label(np.concatenate(list(numbered.values())), len(class_names), first_label)
    return named | {name: values - first for name, values in numbered.items()}


def _matching_classes(spellings: list[str], class_names: Sequence[str]) -> dict[str, list[int]]:
    alike: dict[str, list[int]] = {}
    for number, name in enumerate(class_names):
        alike.setdefault(folded(name), []).append(number)
    loose = {spelling: alike.get(folded(spelling), []) for spelling in spellings}
    return {spelling: [n for n in found if class_names[n] == spelling] or found for spelling, found in loose.items()}


def _whole_numbers(values: np.ndarray, name: str) -> np.ndarray:
    if values.dtype.kind not in "fiub":
        raise InputError(f"{name!r} must hold class numbers or class names, not {values.dtype}.")
    with np.errstate(invalid="ignore"):
        whole = values.astype(np.int64)
    if len(rows := np.flatnonzero(whole != values)):
        raise InputError(f"Row {rows[0]} of {name!r} is {values[rows[0]]}, which is no class number.")
    return whole


def _first_label(labels: np.ndarray, n_classes: int, stated: int | None) -> int:
    low, high = int(labels.min()), int(labels.max())
    fitting = [
        first for first in ((0, 1) if stated is None else (stated,)) if first <= low and high < first + n_classes
    ]
    found = f"The labels run from {low} to {high}, and there are {n_classes} classes"
    if not fitting:
        raise InputError(f"{found}. Number them from {stated or 0} to {(stated or 0) + n_classes - 1}.")
    if len(fitting) > 1:
        raise InputError(f"{found}, so they may count from 0 or from 1. Say which: save first_label=0 or 1 with them.")
    return fitting[0]
