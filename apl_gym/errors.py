"""Errors whose message is meant for the user. The `apl` command prints them without a traceback."""

import difflib
from collections.abc import Iterable


class AplError(Exception):
    """A failure that the user can mend; the message names its cause."""


class InputError(AplError, ValueError):
    """A setting, an action or a file is wrong."""


class BackboneError(AplError, RuntimeError):
    """A model could not be fetched or loaded."""


class DivergenceError(AplError, ArithmeticError):
    """Training has run off to NaN or infinity."""


def unknown_name(kind: str, name: str, known: Iterable[str]) -> InputError:
    """The error for a name that is not in a table, with the nearest one that is."""
    choices = sorted(known)
    nearest = difflib.get_close_matches(name.lower(), choices, n=1, cutoff=0.5)
    hint = f" Did you mean {nearest[0]!r}?" if nearest else ""
    return InputError(f"Unknown {kind} {name!r}.{hint} Choose from: {', '.join(choices)}.")
