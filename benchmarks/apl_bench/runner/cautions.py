"""Collecting the warnings that are given while runs are planned and played, so that they are stored with the runs."""

import contextlib
import warnings
from collections import Counter
from collections.abc import Iterator
from typing import Any

from apl_bench.results.records import kind_of

_MAX_CAUTIONS, _MAX_OF_A_KIND = 50, 2  # a plug-in may warn in every step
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
    kinds: Counter[str] = Counter()
    filters, show = list(warnings.filters), warnings.showwarning

    def collect(message: Any, category: type[Warning], filename: str, lineno: int, *_: Any, **__: Any) -> None:
        text = " ".join(str(message).split())
        if not issubclass(category, _ABOUT_RESULTS):
            show(message, category, filename, lineno)
            return
        if text not in collected and len(collected) < _MAX_CAUTIONS and kinds[kind_of(text)] < _MAX_OF_A_KIND:
            collected.append(text)
            kinds[kind_of(text)] += 1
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
