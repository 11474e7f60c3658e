"""The agents' speed. `data` is an embedding file; without one, a bank of dtd-72px's shape is made up."""

import os
import tracemalloc
from collections.abc import Callable
from itertools import accumulate
from pathlib import Path
from typing import Any

from torch.profiler import ProfilerActivity, profile

from apl_agents.registry import AGENTS, PCB_SUFFIX
from apl_bench.speed.activeml import their_queries
from apl_bench.speed.agent_work import Round, bank_of, enlarged
from apl_bench.speed.measure import Row, duration, speed_up, turn_times
from apl_bench.speed.plain_psp import PlainPSP

_NOTES = {
    "gcnal": "ten of its 200 steps, on at most 10,000 rows",
    **dict.fromkeys(("herding", "learned"), "it thins a large pool"),
}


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
    ours, baseline = turn_times(
        middle.work("psp"), lambda: plain.act_and_update(middle.state, middle.reward), repeats=2
    )
    note = "ours has a first layer of rank 32, the baseline a full one; both fill Soft-DTW's whole table"
    return [speed_up(f"psp on {bank.name}: acting and one update", ours, baseline, 10, note)]


def scaling(data: Path | None) -> list[Row]:
    """Every agent's round on ten times the pool, with the same query and proposal."""
    bank = bank_of(data)
    small, large = Round.of(bank), Round.of(enlarged(bank, 10))
    proposal = round(small.task.pool_size / 10)
    rows = []
    cases: list[tuple[str, str, dict[str, Any]]] = [
        *((name, name, {}) for name in AGENTS),
        *((name + PCB_SUFFIX, name + PCB_SUFFIX, {"proposal_size": proposal}) for name in AGENTS),
        # By default the two sizes fall on either side of PSP's change from the whole table to the band.
        ("psp, always the band", "psp", {"full_table_rows": 0}),
        ("psp, always the whole table", "psp", {"full_table_rows": None}),
    ]
    for label, name, settings in cases:
        works = [middle.work(name, **settings) for middle in (small, large)]
        notes = [f"{small.task.pool_size:,} rows, then {large.task.pool_size:,} with noisy copies"]
        notes += [_NOTES.get(name.removesuffix(PCB_SUFFIX), "no subsampling")]
        notes += [f"PCB's proposal is held at {proposal}, 1% of the larger pool"] * name.endswith(PCB_SUFFIX)
        notes += ["one update; by default Soft-DTW keeps to the band above 5,000 rows"] * name.startswith("psp")
        times = _times(*works)
        sizes = [working_memory(work) for work in works]
        for kind, (before, after), shown in (("time", times, duration), ("memory", sizes, _megabytes)):
            rows.append(
                Row(
                    work=f"ten times the pool, {label}: {kind}",
                    ours=shown(after),
                    baseline=shown(before),
                    figure=after / before,
                    target=12,
                    at_most=True,
                    note="; ".join(notes),
                )
            )
    return rows


def _times(small: Callable[[], object], large: Callable[[], object]) -> list[float]:
    """The smaller runs ten times over, so that both are exposed to a busy machine for as long."""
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
