"""Progress bars. Bars that are open at the same time share one display, each under the one before it."""

import contextlib
import multiprocessing
import sys
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from rich.console import Console
from rich.progress import (
    BarColumn,
    Progress,
    ProgressColumn,
    Task,
    TaskID,
    TaskProgressColumn,
    TextColumn,
    TimeElapsedColumn,
    TimeRemainingColumn,
)
from rich.text import Text
from typing_extensions import override

_display: Progress | None = None
_display_lock = threading.Lock()


@dataclass(frozen=True)
class ProgressBar:
    """A bar that `progress_bar` has opened."""

    _progress: Progress
    _task: TaskID

    def advance(self, steps: float = 1) -> None:
        """Add to the work that is done."""
        self._progress.advance(self._task, steps)

    def update(self, *, completed: float | None = None, description: str | None = None) -> None:
        """Set the work that is done, the text beside the bar, or both."""
        self._progress.update(self._task, completed=completed, description=description)


@contextlib.contextmanager
def progress_bar(
    description: str, total: float, *, completed: float = 0, keep: bool = False, console: Console | None = None
) -> Iterator[ProgressBar]:
    """Show a progress bar on a terminal while the block runs.

    Args:
        description: The text beside the bar.
        total: The amount of work. An int counts things, and is shown as "3/10" beside the percentage.
        completed: The work that is done already.
        keep: Whether the bar's last state stays on the screen, and is written to a log too.
        console: Where to draw, if no other bar is showing. By default, standard error.
    """
    global _display
    with _display_lock:
        progress = _display or _new_display(console or Console(stderr=True), keep)
        task = progress.add_task(description, total=total, completed=completed)  # type: ignore[arg-type]
        if not progress.disable:
            progress.start()
            _display = progress
    try:
        yield ProgressBar(progress, task)
    finally:
        with _display_lock:
            if progress.task_ids != [task]:
                progress.remove_task(task)
            elif progress is _display:
                _display = None
                progress.stop()


@contextlib.contextmanager
def track_steps(description: str, total: int, *, delay: float = 2.0) -> Iterator[Callable[[], None]]:
    """Show the progress of a loop only if it turns out to be slow.

    The block gets a function to call after each step. The bar appears once `delay` seconds have passed, only on a
    terminal, and goes when the block ends. Worker processes show none, since they would draw over each other.
    """
    bar: ProgressBar | None = None
    done, show_at = 0, time.monotonic() + delay

    with contextlib.ExitStack() as stack:

        def advance() -> None:
            nonlocal bar, done
            done += 1
            if bar is not None:
                bar.advance()
            elif time.monotonic() >= show_at and multiprocessing.parent_process() is None:
                bar = stack.enter_context(progress_bar(description, total, completed=done))

        yield advance


class _CountColumn(ProgressColumn):
    @override
    def render(self, task: Task) -> Text:
        count = f"{task.completed:,.0f}/{task.total:,}" if isinstance(task.total, int) else ""
        return Text(count, style="progress.download")


def _new_display(console: Console, keep: bool) -> Progress:
    return Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        TaskProgressColumn(),
        _CountColumn(),
        TimeElapsedColumn(),
        TimeRemainingColumn(),
        console=console,
        transient=not keep,
        disable=not (keep or console.is_terminal),
        redirect_stdout=sys.stdout is not None and sys.stdout.isatty(),  # what is printed to a pipe must stay there
        speed_estimate_period=float("inf"),  # one step can outlast the default half minute
    )
