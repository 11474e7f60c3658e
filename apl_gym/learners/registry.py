"""Learners, by name."""

from collections.abc import Callable
from typing import Any

from apl_gym.config.env_settings import EnvSettings
from apl_gym.core.classes import Classes
from apl_gym.core.learner import Head, Learner, LinearHead, TextHead
from apl_gym.errors import InputError, unknown_name
from apl_gym.learners.cocoop import CoCoOp, ConditionalHead
from apl_gym.learners.coop import UPL, CoOp
from apl_gym.learners.gradient import OBJECTIVES, GradientLearner
from apl_gym.learners.residual import GradientResidual, Residual
from apl_gym.learners.transductive import Distilled, Transductive


def _residual(classes: Classes, settings: EnvSettings) -> Learner:
    by_gradient = settings.residual.by_gradient or settings.training != "plain"
    return (GradientResidual if by_gradient else Residual)(settings.residual)


LEARNERS: dict[str, Callable[[Classes, EnvSettings], Learner]] = {
    "coop": lambda classes, settings: CoOp(classes, settings.prompt),
    "residual": _residual,
    "transductive": lambda classes, settings: Transductive(settings.transductive),
    "distilled": Distilled,
    "cocoop": lambda classes, settings: CoCoOp(classes, settings.prompt),
    "upl": UPL,
}
ROBUSTLY_TRAINABLE = ("coop", "cocoop", "residual")
"""Those that can take gradient steps on the labels that they are given, and so take any `training`."""
HEADS: dict[str, type[Head]] = {head.kind: head for head in (TextHead, LinearHead, ConditionalHead)}


def check_learner(choice: Any) -> None:
    """Refuse a wrong choice now, before any image is embedded."""
    if isinstance(choice, str):
        if choice not in LEARNERS:
            raise unknown_name("learner", choice, LEARNERS)
    elif missing := [name for name in ("reset", "fit", "logits") if not callable(getattr(choice, name, None))]:
        raise InputError(f"The learner {choice!r} lacks {', '.join(missing)}. Subclass apl_gym.Learner.")


def check_training(settings: EnvSettings) -> None:
    """Refuse a way of training that the learner would ignore."""
    choice = settings.learner
    kind = choice if isinstance(choice, type) else type(choice)
    is_trainable = choice in ROBUSTLY_TRAINABLE if isinstance(choice, str) else issubclass(kind, GradientLearner)
    if settings.training != "plain" and not is_trainable:
        raise InputError(
            f"training={settings.training!r} needs a learner that takes gradient steps on the labels: "
            f"{', '.join(ROBUSTLY_TRAINABLE)}, or a subclass of apl_gym.GradientLearner. "
            f"{choice if isinstance(choice, str) else kind.__name__!r} does not, so leave `training` out for it."
        )


def make_learner(classes: Classes, settings: EnvSettings) -> Learner:
    check_training(settings)
    choice = settings.learner
    if isinstance(choice, str):
        learner = LEARNERS[choice](classes, settings)
    else:
        learner = choice() if isinstance(choice, type) else choice
    if isinstance(learner, GradientLearner):
        learner.objective, learner.robust = OBJECTIVES[settings.training], settings.robust
    return learner
