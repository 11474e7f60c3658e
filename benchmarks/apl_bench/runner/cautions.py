"""Collecting the warnings that are given while runs are planned and played, so that they are stored with the runs."""

import contextlib
import warnings
from collections.abc import Iterator
from typing import Any

MAX_CAUTIONS = 20
"""The most that one block collects. A plug-in may warn in every step."""

_ABOUT_RESULTS = (UserWarning, RuntimeWarning)  # the others are about code, such as a deprecation


@contextlib.contextmanager
def collecting(shown: set[str] | None = None) -> Iterator[list[str]]:
    """Collect the block's warnings, each once and on one line, whatever the filters of this process say.

    Args:
        shown: If given, a warning that it lacks is added to it, and is also given at once, through those filters.

    Yields:
        The list that the warnings are added to.
    """
    collected: list[str] = []
    filters, show = list(warnings.filters), warnings.showwarning

    def collect(message: Any, category: type[Warning], filename: str, lineno: int, *_: Any, **__: Any) -> None:
        text = " ".join(str(message).split())
        if not issubclass(category, _ABOUT_RESULTS):
            show(message, category, filename, lineno)
            return
        if text not in collected and len(collected) < MAX_CAUTIONS:
            collected.append(text)
        if shown is not None and text not in shown:
            shown.add(text)
            with warnings.catch_warnings():
                warnings.filters, warnings.showwarning = list(filters), show
                warnings.warn_explicit(message, category, filename, lineno)

    with warnings.catch_warnings():
        for category in _ABOUT_RESULTS:
            warnings.simplefilter("always", category)
        warnings.showwarning = collect
        yield collected
