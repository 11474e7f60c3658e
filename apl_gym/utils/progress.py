"""The progress bar of long work, and the batches that the work is done in."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

Item = TypeVar("Item")


@contextlib.contextmanager
def progress_bar(work: str, total: int, *, keep: bool = True) -> Iterator[Callable[[int], None]]:
    """Gives the function that advances the bar. Unless `keep`, it shows only on a terminal, and only meanwhile."""
    console = Console(stderr=True)
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    with Progress(*columns, console=console, transient=not keep, disable=not (keep or console.is_terminal)) as bar:
        yield functools.partial(bar.advance, bar.add_task(work, total=total))


def batches(items: Iterable[Item], size: int) -> Iterator[list[Item]]:
    remaining = iter(items)
    while batch := list(itertools.islice(remaining, size)):
        yield batch
