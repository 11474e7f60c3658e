"""Which backbone may be used with a ready bank."""

from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from apl_gym.backbones import canonical_name, load_backbone
from apl_gym.bank.bank import Bank
from apl_gym.errors import InputError

_PROBED_CLASSES = 4
_LEAST_COSINE = 0.9  # one model agrees with itself to 0.99 in any precision, and two models hardly at all

Encode = Callable[[str, Sequence[str]], np.ndarray]
"""Unit embeddings of class names in a template."""


def backbone_name(bank: Bank, asked: str | None) -> str | None:
    """A folder may be a copy of the model that the bank names, for working offline; `check_origin` sees to that."""
    own = bank.backbone
    if asked and own and not _any_folder(asked, own) and canonical_name(asked) != canonical_name(own):
        raise _another(bank, asked)
    return asked or bank.backbone


def check_origin(bank: Bank, name: str, encode: Encode) -> None:
    """A folder's name does not say what it holds, so it must give the bank's own class embeddings."""
    if bank.backbone is None or bank.template is None or not _any_folder(name, bank.backbone):
        return
    own = np.asarray(bank.text[:_PROBED_CLASSES], np.float32)
    names = bank.class_names[:_PROBED_CLASSES]
    if _agree(encode(bank.template, names), own):
        return
    # A stored file may hold SigLIP 2's embeddings of the texts with their capitals.
    texts = [bank.template.replace("{}", each) for each in names]
    has_capitals = any(text != text.lower() for text in texts)
    if not (has_capitals and _agree(load_backbone(name).encode_text(texts, as_written=True).numpy(), own)):
        raise _another(bank, name)


def _agree(given: np.ndarray, own: np.ndarray) -> bool:
    return (
        given.shape == own.shape and ((given * own).sum(axis=1) / np.linalg.norm(own, axis=1)).mean() >= _LEAST_COSINE
    )


def _any_folder(*names: str) -> bool:
    return any(Path(canonical_name(name)).is_absolute() for name in names)


def _another(bank: Bank, name: str) -> InputError:
    return InputError(
        f"These embeddings were made with {bank.backbone!r}, and {name!r} is not that model as it was then. "
        "Give `backbone` that model, or embed the images again with `apl embed`."
    )
