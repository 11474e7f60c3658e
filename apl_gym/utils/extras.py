"""The libraries that only some files need, and that an extra installs."""

import importlib
from typing import Any

from apl_gym.errors import InputError


def import_extra(module: str, extra: str, kind: str) -> Any:
    """Import the module that reads a `kind` of file, or raise an `InputError` that names its extra."""
    try:
        return importlib.import_module(module)
    except ImportError:
        raise InputError(f'{kind} needs the [{extra}] extra: pip install "apl-gym[{extra}]"') from None
