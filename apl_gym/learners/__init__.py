"""Learners, by name."""

from collections.abc import Callable
from typing import Any

from apl_gym.classes import Classes
from apl_gym.errors import InputError, unknown_name
from apl_gym.heads import Head, LinearHead, TextHead
from apl_gym.learners.base import Learner
from apl_gym.learners.coop import CoOp
from apl_gym.learners.distilled import Distilled
from apl_gym.learners.residual import Residual
from apl_gym.learners.transductive import Transductive
from apl_gym.settings import EnvSettings

LEARNERS: dict[str, Callable[[Classes, EnvSettings], Learner]] = {
    "coop": lambda classes, settings: CoOp(classes, settings.prompt),
    "residual": lambda classes, settings: Residual(settings.residual),
    "transductive": lambda classes, settings: Transductive(settings.transductive),
    "distilled": Distilled,
}
HEADS: dict[str, type[Head]] = {head.kind: head for head in (TextHead, LinearHead)}


def check_learner(choice: Any) -> None:
    """Refuse a wrong choice now, before any image is embedded."""
    if isinstance(choice, str):
        if choice not in LEARNERS:
            raise unknown_name("learner", choice, LEARNERS)
    elif missing := [name for name in ("reset", "fit", "logits") if not callable(getattr(choice, name, None))]:
        raise InputError(f"The learner {choice!r} lacks {', '.join(missing)}. Subclass apl_gym.Learner.")


def make_learner(classes: Classes, settings: EnvSettings) -> Learner:
    choice = settings.learner
    if isinstance(choice, str):
        return LEARNERS[choice](classes, settings)
    return choice() if isinstance(choice, type) else choice
