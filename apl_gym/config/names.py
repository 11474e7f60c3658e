"""The names of the built-in choices, and checks of names and keywords that import neither torch nor a plug-in.

Commands use these to refuse a misspelling at once. The classes behind the names are in the packages above this one.
"""

from collections.abc import Iterable, Mapping
from typing import Any

from apl_gym.config.env_settings import PRESETS, EnvSettings, build_settings
from apl_gym.errors import InputError, unknown_name
from apl_gym.utils.plugins import check_plugin_name, is_plugin

LEARNER_NAMES = ("coop", "residual", "transductive", "distilled", "cocoop", "upl", "upl_star", "plot", "xpl")
REWARD_NAMES = ("hybrid", "accuracy", "likelihood")
RULE_NAMES = ("margin", "entropy", "novelty", "coverage", "balance", "random")
_BUILT_IN = {"learner": LEARNER_NAMES, "reward": REWARD_NAMES, "rule": RULE_NAMES, "oracle": (), "wrapper": ()}


def check_name(kind: str, choice: object) -> None:
    """Check that a name is built in, or is the `module:Class` of a module that exists. A class or object passes.

    Args:
        kind: "learner", "reward", "oracle", "wrapper", "rule" or "preset".
        choice: What the user gave.

    Raises:
        InputError: If the name is unknown.
    """
    if not isinstance(choice, str):
        return
    known = tuple(PRESETS) if kind == "preset" else _BUILT_IN[kind]
    if choice in known:
        return
    if kind == "preset":
        raise unknown_name(kind, choice, known)
    if "," in choice and kind in ("reward", "oracle"):
        raise InputError(f"Give one {kind}, not {choice!r}. To compare several, make each a variant of an experiment.")
    if known and not is_plugin(choice):
        raise unknown_choice(kind, choice, known)
    check_plugin_name(choice, kind)


def unknown_choice(kind: str, name: str, known: Iterable[str]) -> InputError:
    """Build the error for an unknown name of a kind that also takes plug-ins."""
    return InputError(f"{unknown_name(kind, name, known)} Or give your own as module:Class.")


def check_keywords(keywords: Mapping[str, Any]) -> None:
    """Check the environment's keywords, their values, and the names of all their plug-ins.

    Raises:
        InputError: If one is wrong.
    """
    for kind, choice in _plugin_choices(vars(build_settings(keywords))):
        check_name(kind, choice)


def plugin_names(settings: EnvSettings | Mapping[str, Any]) -> list[str]:
    """List each `module:Class` that the environment's settings or keywords name, once. Nothing is imported."""
    choices = _plugin_choices(settings if isinstance(settings, Mapping) else vars(settings))
    return list(dict.fromkeys(choice for _, choice in choices if is_plugin(choice)))


def _plugin_choices(keywords: Mapping[str, Any]) -> list[tuple[str, Any]]:
    choices = [(kind, keywords.get(kind)) for kind in ("learner", "reward", "oracle")]
    for kind in ("wrapper", "rule"):
        given = keywords.get(f"{kind}s")
        choices += [(kind, each) for each in (given if isinstance(given, list | tuple) else [given])]
    return choices
