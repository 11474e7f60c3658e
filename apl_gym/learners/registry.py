"""Turn the environment's `learner` keyword into a learner.

The keyword is a name in `LEARNERS`, a `"module:Class"` plug-in, a subclass of `Learner`, or an instance of one.
"""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from apl_gym.config.env_settings import EnvSettings
from apl_gym.core.classes import Classes
from apl_gym.core.learner import Head, Learner, LinearHead, TextHead
from apl_gym.errors import InputError, unknown_name
from apl_gym.learners.cocoop import CoCoOp, ConditionalHead
from apl_gym.learners.coop import UPL, CoOp
from apl_gym.learners.residual import GradientResidual, Residual
from apl_gym.learners.transductive import Distilled, Transductive

Factory = Callable[[Classes, EnvSettings], Learner]


@dataclass(frozen=True)
class _BuiltIn:
    """A factory that also names a class, whose declared attributes can be read before any data is loaded."""

    declared_by: type[Learner]
    make: Factory

    def __call__(self, classes: Classes, settings: EnvSettings) -> Learner:
        return self.make(classes, settings)


def _make_residual(classes: Classes, settings: EnvSettings) -> Learner:
    by_gradient = settings.residual.by_gradient or settings.training != "plain"
    return (GradientResidual if by_gradient else Residual)(settings.residual)


LEARNERS: dict[str, Factory] = {
    "coop": _BuiltIn(CoOp, lambda classes, settings: CoOp(classes, settings.prompt)),
    "residual": _BuiltIn(GradientResidual, _make_residual),
    "transductive": _BuiltIn(Transductive, lambda classes, settings: Transductive(settings.transductive)),
    "distilled": _BuiltIn(Distilled, Distilled),
    "cocoop": _BuiltIn(CoCoOp, lambda classes, settings: CoCoOp(classes, settings.prompt)),
    "upl": _BuiltIn(UPL, UPL),
}
"""Each learner's name, with its `factory(classes, settings)`. Add an entry to give your own learner a name."""

HEADS: dict[str, type[Head]] = {head.kind: head for head in (TextHead, LinearHead, ConditionalHead)}


def learner_class(choice: Any) -> type[Learner] | None:
    """Find the class that declares a learner's attributes, without making the learner.

    Returns:
        The class, or None for a plain function in `LEARNERS`, whose result is known only once it is called.

    Raises:
        InputError: If `choice` names or is no learner.
    """
    if isinstance(choice, str):
        if choice not in LEARNERS:
            raise unknown_name("learner", choice, LEARNERS)
        factory = LEARNERS[choice]
        if isinstance(factory, _BuiltIn):
            return factory.declared_by
        return factory if isinstance(factory, type) and issubclass(factory, Learner) else None
    kind = choice if isinstance(choice, type) else type(choice)
    if not issubclass(kind, Learner):
        raise InputError(f"The learner {choice!r} is not a subclass of apl_gym.Learner, or an instance of one.")
    return kind


def is_slow_learner(choice: Any) -> bool:
    """Read `Learner.is_slow` without making the learner."""
    declaring = _declaring(choice)
    return declaring is not None and declaring.is_slow


def check_learner_choice(choice: Any) -> None:
    """Refuse a wrong `learner` keyword, before any image is embedded."""
    kind = learner_class(choice)
    if kind is None or isinstance(choice, Learner) or (isinstance(choice, str) and choice in LEARNERS):
        return
    if inspect.isabstract(kind):
        missing = " and ".join(f"`{name}`" for name in sorted(kind.__abstractmethods__))
        raise InputError(f"The learner {kind.__name__} must define {missing}.")
    try:
        inspect.signature(kind).bind()
    except TypeError as error:
        raise InputError(
            f"The learner {kind.__name__} is made with no arguments, but it is {error}. Give its arguments defaults, "
            "or pass an instance."
        ) from None


check_learner = check_learner_choice


def check_training(settings: EnvSettings) -> None:
    """Refuse a `training` that the learner would ignore, before any image is embedded."""
    if (declaring := _declaring(settings.learner)) is not None:
        _check_takes_training(declaring, settings)


def make_learner(classes: Classes, settings: EnvSettings) -> Learner:
    """Make the learner that the settings choose, and tell it their way of training."""
    choice = settings.learner
    check_learner_choice(choice)
    check_training(settings)
    if isinstance(choice, Learner):
        learner = choice
    elif isinstance(choice, str) and choice in LEARNERS:
        learner = LEARNERS[choice](classes, settings)
        if not isinstance(learner, Learner):
            raise InputError(f"LEARNERS[{choice!r}] returned {learner!r}, which is not an apl_gym.Learner.")
    else:
        learner = learner_class(choice)()  # type: ignore[misc]  # None only for a name in `LEARNERS`
    _check_takes_training(learner, settings)
    if learner.takes_robust_training:
        learner.set_training(settings.training, settings.robust)
    return learner


def _declaring(choice: Any) -> Learner | type[Learner] | None:
    return choice if isinstance(choice, Learner) else learner_class(choice)


def _check_takes_training(learner: Learner | type[Learner], settings: EnvSettings) -> None:
    if settings.training == "plain" or learner.takes_robust_training:
        return
    able = [name for name in LEARNERS if (kind := learner_class(name)) and kind.takes_robust_training]
    kind = learner if isinstance(learner, type) else type(learner)
    raise InputError(
        f"training={settings.training!r} needs a learner that takes gradient steps on the labels: "
        f"{', '.join(able)}, or a subclass of apl_gym.GradientLearner. "
        f"{settings.learner if isinstance(settings.learner, str) else kind.__name__!r} does not, so leave `training` "
        "out for it."
    )
