"""A labelling project's settings: the defaults, overridden by those that it stores, overridden by those given.

It imports no torch, so that `apl label` can refuse a wrong setting at once.
"""

import os
import warnings
from collections.abc import Mapping
from typing import Any

from pydantic_core import to_jsonable_python

from apl_gym.backbones.loading import canonical_name
from apl_gym.config.env_settings import EnvSettings
from apl_gym.config.names import plugin_names
from apl_gym.config.overrides import deep_merge
from apl_gym.errors import InputError

DEFAULT_AGENT = "herding"
DEFAULT_BACKBONE = "google/siglip-base-patch16-224"
"""That of a new project on a folder. It is stored, so that the project keeps it if this changes."""
DEFAULTS = {"learner": "transductive", "query_size": 10, "max_candidates": 10_000, "self_training": False}
"""The environment's keywords that have another default when a person labels."""
SIMULATION_ONLY = (
    *("data_root", "pool_size", "val_size", "test_size", "skip_unreadable", "evaluate_on"),
    *("rounds", "initial_labels", "shots", "reward", "noise", "noise_rate", "oracle"),
    *("wrappers", "rules", "shortlist_size", "local_features", "keep_images", "teachers", "plot", "xpl"),
    *("long_tail", "junk", "near_copies", "misleading_names", "pool_share", "balanced"),
)
"""The environment's keywords that mean nothing when a person labels."""


def refuse_simulation_keywords(given: Mapping[str, Any]) -> None:
    """Raise `InputError` for any keyword in `SIMULATION_ONLY`."""
    if refused := [name for name in given if name in SIMULATION_ONLY]:
        raise InputError(f"{refused[0]!r} is a setting of simulated episodes, and means nothing when a person labels.")


def choose_keywords(stored: Mapping[str, Any], given: Mapping[str, Any], *, is_embedded: bool) -> dict[str, Any]:
    """Combine the defaults, the stored keywords and the given ones, with paths and the backbone in canonical form.

    A store may come from someone else, and importing a module runs its code. So a stored keyword that names a
    plug-in is not used, and a warning says so.

    Args:
        stored: The keywords that the project remembers.
        given: The keywords that the user gives now.
        is_embedded: Whether the images come as embeddings, which then need no default backbone.

    Returns:
        Keywords for the environment's settings.

    Raises:
        InputError: If a given keyword is in `SIMULATION_ONLY`.
    """
    refuse_simulation_keywords(given)
    usable = {name: value for name, value in stored.items() if name not in SIMULATION_ONLY}
    for name, value in list(usable.items()):
        if plugin_names({name: value}):
            del usable[name]
            if name not in given:
                warn_not_loaded(name, value, DEFAULTS[name])
    keywords = deep_merge({**DEFAULTS, **usable}, given, EnvSettings)
    if backbone := keywords.get("backbone") or (None if is_embedded else usable.get("backbone") or DEFAULT_BACKBONE):
        is_name = isinstance(backbone, str | os.PathLike)  # the settings refuse anything else
        keywords["backbone"] = canonical_name(os.fspath(backbone)) if is_name else backbone
    if isinstance(file := keywords.get("descriptions"), str | os.PathLike) and os.path.isfile(file):  # noqa: PTH113
        keywords["descriptions"] = os.path.abspath(file)  # noqa: PTH100
    return keywords


def keywords_to_store(chosen: Mapping[str, Any], stored: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """Return what the project should remember of the keywords that `choose_keywords` chose.

    A learner given as a class or an object has no name to store. A stored plug-in stays until another learner is
    given, so that an export without it changes nothing for a page that is using it.
    """
    keywords = dict(chosen)
    if "learner" in stored and "learner" not in given:
        keywords["learner"] = stored["learner"]
    if not isinstance(keywords["learner"], str):
        del keywords["learner"]
    return to_json(keywords)


def to_json(keywords: Mapping[str, Any]) -> dict[str, Any]:
    """Convert keywords to JSON's types, without the device, which may differ next time. An object becomes a name."""
    kept = {name: value for name, value in keywords.items() if name != "device"}
    return to_jsonable_python(kept, fallback=lambda value: (value if isinstance(value, type) else type(value)).__name__)


def warn_not_loaded(kind: str, name: str, default: object) -> None:
    """Warn that a stored `module:Class` is not imported, and say which agent or learner is used in its place."""
    warnings.warn(
        f"The {kind} is {default!r} now, not {name!r}: a module is never imported because a file of answers names it. "
        f"To use your own {kind}, give `{kind}` (--{kind}) each time.",
        stacklevel=2,
    )
