"""A row of the speed table, and the timing behind it."""

import resource
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass

import torch


@dataclass(frozen=True, kw_only=True)
class Row:
    """One measurement. `figure` is what the target is set on, such as the baseline's time over ours."""

    work: str
    ours: str  # for the reader, with its unit
    baseline: str = ""
    figure: float
    unit: str = "×"
    target: float | None = None
    at_most: bool = False  # whether the target is a ceiling
    note: str = ""  # any scaling up, subsampling or made-up data

    @property
    def met(self) -> bool | None:
        if self.target is None:
            return None
        return self.figure <= self.target if self.at_most else self.figure >= self.target


def best_time(work: Callable[[], object], repeats: int = 3, warm_up: int = 1) -> float:
    """The shortest of some runs, in seconds. On a shared machine the others measure the neighbours."""
    times = []
    for _ in range(warm_up + repeats):
        start = time.perf_counter()
        work()
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return min(times[warm_up:])


def turn_times(*works: Callable[[], object], repeats: int = 3) -> list[float]:
    """Each work's best time. They take turns, so that a busy spell slows them all."""
    turns = [[best_time(work, repeats=1, warm_up=0) for work in works] for _ in range(1 + repeats)]
    return [min(times) for times in zip(*turns[1:], strict=True)]


def peak_memory() -> float:
    """This process's largest resident size so far, in GB."""
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (1e9 if sys.platform == "darwin" else 1e9 / 1024)


def duration(seconds: float) -> str:
    for limit, unit in ((3600, "h"), (60, "min"), (1, "s")):
        if seconds >= 2 * limit or (limit == 1 and seconds >= 1):
            return f"{seconds / limit:.3g} {unit}"
    return f"{seconds * 1000:.3g} ms"


def speed_up(work: str, ours: float, baseline: float, target: float | None = None, note: str = "") -> Row:
    """The row for two times in seconds."""
    return Row(
        work=work, ours=duration(ours), baseline=duration(baseline), figure=baseline / ours, target=target, note=note
    )
