"""Errors whose message is meant for the user. The `apl` command prints them without a traceback."""

import difflib
from collections.abc import Iterable


class AplError(Exception):
    """Base class of the failures that the user can fix. The message names the cause."""


class InputError(AplError, ValueError):
    """A setting, an action or a file is wrong."""


class BackboneError(AplError, RuntimeError):
    """A model could not be fetched or loaded."""


class DivergenceError(AplError, ArithmeticError):
    """Training has diverged to NaN or infinity."""


def unknown_name(kind: str, name: str, known: Iterable[str]) -> InputError:
    """Build the error for an unknown name of some `kind`, such as "learner", with the nearest known one as a hint."""
    choices = sorted(known)
    nearest = difflib.get_close_matches(name.lower(), choices, n=1, cutoff=0.5)
    hint = f" Did you mean {nearest[0]!r}?" if nearest else ""
    return InputError(f"Unknown {kind} {name!r}.{hint} Choose from: {', '.join(choices)}.")
