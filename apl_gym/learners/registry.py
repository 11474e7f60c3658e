"""Turn the environment's `learner` keyword into a learner.

The keyword is a name in `LEARNERS`, a `"module:Class"` plug-in, a subclass of `Learner`, or an instance of one.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, get_args

from apl_gym.backbones.loading import DEFAULT_BACKBONE, load_backbone
from apl_gym.bank.bank import TEACHER_LOGITS, Bank
from apl_gym.bank.scan import ScannedImages
from apl_gym.config.env_settings import EnvSettings
from apl_gym.config.names import LEARNER_NAMES, unknown_choice
from apl_gym.core.classes import Classes
from apl_gym.core.learner import Learner, Need
from apl_gym.core.pool import Input
from apl_gym.errors import InputError, unknown_name
from apl_gym.learners.cocoop import CoCoOp
from apl_gym.learners.plot import PLOT
from apl_gym.learners.residual import GradientResidual, Residual, needs_gradient
from apl_gym.learners.transductive import CoOpOrDistilled, Distilled, Transductive
from apl_gym.learners.upl import UPL, UPLStar
from apl_gym.learners.xpl import XPL
from apl_gym.utils.plugins import is_plugin, make_plugin, plugin_class

Factory = Callable[[Classes, EnvSettings], Learner]


@dataclass(frozen=True)
class _BuiltIn:
    """A factory that also names a class, whose declared attributes can be read before any data is loaded."""

    declared_by: type[Learner]
    make: Factory

    def __call__(self, classes: Classes, settings: EnvSettings) -> Learner:
        return self.make(classes, settings)


def _make_residual(classes: Classes, settings: EnvSettings) -> Learner:
    return (GradientResidual if needs_gradient(settings) else Residual)(settings.residual)


LEARNERS: dict[str, Factory] = {
    "coop": _BuiltIn(CoOpOrDistilled, CoOpOrDistilled),
    "residual": _BuiltIn(GradientResidual, _make_residual),
    "transductive": _BuiltIn(Transductive, lambda classes, settings: Transductive(settings.transductive)),
    "distilled": _BuiltIn(Distilled, Distilled),
    "cocoop": _BuiltIn(CoCoOp, lambda classes, settings: CoCoOp(classes, settings.prompt)),
    "upl": _BuiltIn(UPL, UPL),
    "upl_star": _BuiltIn(UPLStar, UPLStar),
    "plot": _BuiltIn(PLOT, PLOT),
    "xpl": _BuiltIn(XPL, XPL),
}
"""Each learner's name, with its `factory(classes, settings)`. Add an entry to give your own learner a name."""


class _Kept(NamedTuple):
    """What a learner can need of a bank: in words, as the bank's array, and how a user comes by it."""

    words: str
    array: str
    advice: str


NEEDS: dict[Need, _Kept] = {
    "local_features": _Kept(
        "local features", "pool_local", "Give the images as `data`, or a file from `apl embed --local-features`."
    ),
    "images": _Kept("the images themselves", "pool_files", "Give the images as `data`, and not their embeddings."),
    "teachers": _Kept(
        "the logits of other backbones",
        TEACHER_LOGITS,
        "Give the images as `data`, or a file from `apl embed --teachers` with the `template` that it was made with.",
    ),
}


def learner_class(choice: Any) -> type[Learner]:
    """Find the class that declares a learner's attributes and default settings, without making the learner.

    Returns:
        The class. For a plain function in `LEARNERS`, whose result is not yet known, that is `Learner` itself.

    Raises:
        InputError: If `choice` is not a learner, and does not name one.
    """
    if not isinstance(choice, str) or (is_plugin(choice) and choice not in LEARNERS):
        return plugin_class(choice, "learner", Learner)
    if choice not in LEARNERS:
        raise unknown_choice("learner", choice, LEARNERS)
    factory = LEARNERS[choice]
    if isinstance(factory, _BuiltIn):
        return factory.declared_by
    return factory if isinstance(factory, type) and issubclass(factory, Learner) else Learner


def learner_code(choice: Any) -> list[object]:
    """Return what a learner's code begins with, as roots for `digest_code`. The other learners are not among them."""
    if not isinstance(choice, str) or choice not in LEARNERS:
        return [learner_class(choice)]
    factory = LEARNERS[choice]
    if not isinstance(factory, _BuiltIn):
        return [factory]
    return [f"{__name__}.LEARNERS[{name}]" for name in LEARNER_NAMES if LEARNERS.get(name) is factory]


def is_slow_learner(choice: Any) -> bool:
    """Read `Learner.is_slow` without making the learner."""
    return _instance_or_class(choice).is_slow


def check_learner_choice(choice: Any) -> None:
    """Refuse a wrong `learner` keyword, before any image is embedded."""
    learner_class(choice)


def declared_needs(choice: Any) -> list[Need]:
    """List what a bank must keep for a learner, by its `needs` and its `reads`, without making the learner."""
    learner = _instance_or_class(choice)
    if learner.reads not in get_args(Input):
        raise unknown_name("`reads` of a learner", str(learner.reads), get_args(Input))
    needs = [learner.needs] if isinstance(learner.needs, str) else list(learner.needs or ())  # as ("images") is
    if unknown := [need for need in needs if need not in NEEDS]:
        raise unknown_name("need of a learner", str(unknown[0]), NEEDS)
    return [need for need in NEEDS if need in (*needs, learner.reads)]


def check_learners_data(choice: Any, settings: EnvSettings, found: Bank | ScannedImages) -> None:
    """Refuse a ready bank that lacks what a learner needs, or settings that do not suit it before embedding."""
    if isinstance(found, ScannedImages):
        name = settings.backbone or DEFAULT_BACKBONE
        _instance_or_class(choice).check_settings(
            settings, lambda: load_backbone(name, settings.device, settings.precision)
        )
        return
    for need in declared_needs(choice):
        words, array, advice = NEEDS[need]
        if need not in declared_needs(settings.learner):
            advice += " If you did, declare `reads` and `needs` in the learner's class, so that they are known in time."
        if array not in found.arrays:
            raise InputError(f"The learner {_name_of(settings)!r} needs {words}, which {found.name!r} lacks. {advice}")


def check_training(settings: EnvSettings) -> None:
    """Refuse a `training` that the learner would ignore, before any image is embedded."""
    learner = _instance_or_class(settings.learner)
    if learner is not Learner:  # otherwise `make_learner` checks what the factory returns
        _check_takes_training(learner, settings)


def make_learner(classes: Classes, settings: EnvSettings) -> Learner:
    """Make the learner that the settings choose, and tell it their way of training."""
    choice = settings.learner
    check_training(settings)
    if isinstance(choice, str) and choice in LEARNERS:
        learner = LEARNERS[choice](classes, settings)
        if not isinstance(learner, Learner):
            raise InputError(f"LEARNERS[{choice!r}] returned {learner!r}, which is not an apl_gym.Learner.")
    else:
        learner = make_plugin(choice, "learner", Learner)
    _check_takes_training(learner, settings)
    if learner.takes_robust_training:
        learner.set_training(settings.training, settings.robust)
    return learner


def _instance_or_class(choice: Any) -> Learner | type[Learner]:
    return choice if isinstance(choice, Learner) else learner_class(choice)


def _name_of(settings: EnvSettings) -> str:
    return settings.learner if isinstance(settings.learner, str) else learner_class(settings.learner).__name__


def _check_takes_training(learner: Learner | type[Learner], settings: EnvSettings) -> None:
    if settings.training == "plain" or learner.takes_robust_training:
        return
    able = [name for name in LEARNERS if learner_class(name).takes_robust_training]
    raise InputError(
        f"training={settings.training!r} needs a learner that takes gradient steps on the labels: "
        f"{', '.join(able)}, or a subclass of apl_gym.GradientLearner. "
        f"{_name_of(settings)!r} does not, so leave `training` out for it."
    )
