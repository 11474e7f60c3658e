"""The agents' speed. `data` is an embedding file; without one, a bank of dtd-72px's shape is made up."""

import os
import tracemalloc
from collections.abc import Callable, Sequence
from itertools import accumulate
from pathlib import Path

from torch.profiler import ProfilerActivity, profile

from apl_agents.registry import AGENTS, PCB_SUFFIX
from apl_gym.bank.bank import Bank
from apl_perf.speed.activeml import their_queries
from apl_perf.speed.agent_work import Round, bank_of, enlarged
from apl_perf.speed.measure import Row, best_time, duration, speed_up, turn_times
from apl_perf.speed.plain_psp import PlainPSP

_SLOW = 0.5  # seconds of a round, above which one timing is steady enough


def heuristics(data: Path | None) -> list[Row]:
    """One query, against scikit-activeml's."""
    bank = bank_of(data)
    middle = Round.of(bank)
    theirs = their_queries(middle.state)
    note = f"{middle.task.query_size} of {len(middle.state.indices):,} rows; theirs is handed the probabilities"
    rows = []
    for name, target, repeats in (("badge", 100, 1), ("entropy", 1, 20), ("coreset", 1, 5)):
        ours, baseline = turn_times(middle.work(name), theirs[name], repeats=repeats)
        rows.append(speed_up(f"{name} on {bank.name}, against scikit-activeml", ours, baseline, target, note))
    return rows


def psp(data: Path | None) -> list[Row]:
    """Acting and one update, against dense rows and a plain Soft-DTW."""
    bank = bank_of(data)
    middle = Round.of(bank)
    plain = PlainPSP(middle.task, middle.next_state)
    work = middle.work("psp", updates_per_round=1, buffer_threshold=0, replay_size=1)
    ours, baseline = turn_times(work, lambda: plain.act_and_update(middle.state, middle.reward), repeats=2)
    note = "ours has a first layer of rank 32, the baseline a full one; both fill Soft-DTW's whole table"
    return [speed_up(f"psp on {bank.name}: acting and one update", ours, baseline, 10, note)]


def scaling(data: Path | None) -> list[Row]:
    """Every agent's round at its defaults, on the pool and on ten times the pool."""
    return growth(bank_of(data))


def scaling_with_few_classes(data: Path | None) -> list[Row]:
    """The same from eurosat-20pct's shape, where a tenth of the pool is many times the query."""
    return growth(bank_of(data, classes=10, pool=2700))


def growth(bank: Bank, names: Sequence[str] = ()) -> list[Row]:
    """`names` are the agents to measure; by default all, with and without PCB."""
    small, large = Round.of(bank), Round.of(enlarged(bank, 10))
    note = f"{small.task.pool_size:,} rows, then {large.task.pool_size:,} with noisy copies; default settings"
    rows = []
    for name in names or [name + suffix for name in AGENTS for suffix in ("", PCB_SUFFIX)]:
        works = [middle.work(name) for middle in (small, large)]
        times = _times(*works)
        sizes = [working_memory(work) for work in works]
        for kind, (before, after), shown in (("time", times, duration), ("memory", sizes, _megabytes)):
            rows.append(
                Row(
                    work=f"ten times the pool, {name}: {kind}",
                    ours=shown(after),
                    baseline=shown(before),
                    figure=after / before,
                    target=12,
                    at_most=True,
                    note=note,
                )
            )
    return rows


def _times(small: Callable[[], object], large: Callable[[], object]) -> list[float]:
    """The smaller runs ten times over, so that both are exposed to a busy machine for as long."""
    if (once := best_time(small, repeats=1, warm_up=2)) > _SLOW:
        return [once, best_time(large, repeats=1)]
    ten_small, one_large = turn_times(lambda: [small() for _ in range(10)], large, repeats=3)
    return [ten_small / 10, one_large]


def working_memory(work: Callable[[], object]) -> float:
    """The most bytes that NumPy holds during `work`, plus the most that torch does. The state is not counted."""
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # the profiler would print two lines each time
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        tracemalloc.start()
        work()
        _, in_numpy = tracemalloc.get_traced_memory()
        tracemalloc.stop()
    assert profiler.profiler is not None
    events = sorted(profiler.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    return in_numpy + max(accumulate((event.nbytes() for event in events if event.name() == "[memory]"), initial=0))


def _megabytes(size: float) -> str:
    return f"{size / 1e6:.3g} MB"
