"""A row of the speed table, and the timers behind it."""

import sys
import time
from collections.abc import Callable
from dataclasses import dataclass

import torch


@dataclass(frozen=True, kw_only=True)
class Row:
    """One measurement.

    Attributes:
        work: What was measured.
        ours: Our result as text, with its unit.
        baseline: The baseline's result as text, if there is one.
        figure: The number that the target applies to, such as the baseline's time over ours.
        unit: The unit of `figure`.
        target: The least acceptable `figure`, if any.
        at_most: Whether `target` is an upper bound instead.
        note: Any extrapolation, subsampling or synthetic data that the reader should know of.
    """

    work: str
    ours: str
    baseline: str = ""
    figure: float
    unit: str = "×"
    target: float | None = None
    at_most: bool = False
    note: str = ""

    @property
    def met(self) -> bool | None:
        """Whether the target is met, or None if there is no target."""
        if self.target is None:
            return None
        return self.figure <= self.target if self.at_most else self.figure >= self.target


def best_time(work: Callable[[], object], repeats: int = 3, warm_up: int = 1) -> float:
    """Return the shortest of `repeats` runs, in seconds. On a shared machine the longer ones measure other jobs."""
    times = []
    for _ in range(warm_up + repeats):
        start = time.perf_counter()
        work()
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return min(times[warm_up:])


def interleaved_times(*works: Callable[[], object], repeats: int = 3) -> list[float]:
    """Return each function's best time. They run in turn, so that a busy spell slows them all alike."""
    turns = [[best_time(work, repeats=1, warm_up=0) for work in works] for _ in range(1 + repeats)]
    return [min(times) for times in zip(*turns[1:], strict=True)]


def peak_memory() -> float:
    """Return this process's largest resident size so far, in GB."""
    if sys.platform == "win32":
        import psutil

        return psutil.Process().memory_info().peak_wset / 1e9
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (1e9 if sys.platform == "darwin" else 1e9 / 1024)


def format_duration(seconds: float) -> str:
    """Format seconds to three digits, in ms, s, min or h."""
    for limit, unit in ((3600, "h"), (60, "min"), (1, "s")):
        if seconds >= 2 * limit or (limit == 1 and seconds >= 1):
            return f"{seconds / limit:.3g} {unit}"
    return f"{seconds * 1000:.3g} ms"


def speed_up_row(work: str, ours: float, baseline: float, target: float | None = None, note: str = "") -> Row:
    """Make the row that compares two times in seconds."""
    return Row(
        work=work,
        ours=format_duration(ours),
        baseline=format_duration(baseline),
        figure=baseline / ours,
        target=target,
        note=note,
    )
