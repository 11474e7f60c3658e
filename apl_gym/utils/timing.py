"""Timing a trial, from which a longer piece of work is estimated."""

import time
from collections.abc import Callable
from typing import TypeVar

Value = TypeVar("Value")


def work_seconds(work: Callable[[], Value]) -> tuple[float, Value]:
    """Call `work`, and return the seconds that it took with its value.

    Time that it spent waiting for a busy processor is left out, since a short trial may hit a moment's load.
    """
    clock, processor = time.perf_counter(), time.process_time()
    value = work()
    elapsed, used = time.perf_counter() - clock, time.process_time() - processor
    return min(elapsed, used) or elapsed, value  # on Windows, the processor's time moves in steps of 16 ms
