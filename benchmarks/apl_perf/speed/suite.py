"""Run the speed benchmark's groups of rows, and print their tables."""

import multiprocessing
import platform
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import torch
from rich import box
from rich.console import Console
from rich.table import Table

from apl_gym.errors import AplError, InputError, unknown_name
from apl_gym.utils.devices import choose_device, choose_precision
from apl_perf.speed import agents, embedding, learners
from apl_perf.speed.measure import Row, peak_memory

Group = Callable[[], Iterable[Row]]
ON_REQUEST = ("schedules", "psp-accuracy")  # they measure accuracy, and are slow


def all_groups(data_root: Path | None, seeds: int) -> dict[str, Group]:
    """Return each group by name. Those that need a file look for it in `data_root`."""
    root = data_root or Path()
    dtd, eurosat = (path if path.exists() else None for path in (root / "dtd-72px.npz", root / "eurosat-20pct.npz"))
    return {
        "coop": learners.coop,
        "siglip": learners.siglip,
        "cars": learners.cars,
        "residual": partial(learners.residual, dtd),
        "transductive": learners.transductive,
        "heuristics": partial(agents.heuristics, dtd),
        "psp": partial(agents.psp, dtd),
        "scaling": partial(agents.scaling, dtd),
        "scaling-few-classes": partial(agents.scaling_with_few_classes, eurosat),
        "embedding": partial(embedding.embedding, root),
        "imagenet-entropy": partial(learners.imagenet, "entropy"),
        "imagenet-psp": partial(learners.imagenet, "psp"),
        "schedules": partial(learners.schedules, root / "eurosat-20pct.npz", seeds),
        "psp-accuracy": partial(agents.psp_accuracy, dtd),
    }


def run_groups(known: dict[str, Group], names: Sequence[str], console: Console) -> None:
    """Run the named groups, by default all but those in `ON_REQUEST`.

    Each runs in a new process, so that its peak memory is its own. A group that lacks its data or model is reported,
    and the others still run.
    """
    for name in set(names) - known.keys():
        raise unknown_name("group", name, known)
    console.print(describe_hardware())
    failed = []
    for name in names or [name for name in known if name not in ON_REQUEST]:
        try:
            with console.status(name), ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                rows, memory = process.submit(_measure, known[name]).result()
        except AplError as error:
            console.print(f"\n{name}: not run. {error}")
            failed.append(name)
            continue
        console.print(f"\n{name}: peak memory {memory:.1f} GB", style="bold")
        console.print(make_table(rows))
        for note in dict.fromkeys(row.note for row in rows if row.note):
            console.print(f"  Note: {note}.")
    if names and failed:
        raise InputError(f"Could not run: {', '.join(failed)}.")


def _measure(group: Group) -> tuple[list[Row], float]:
    return list(group()), peak_memory()


def describe_hardware() -> str:
    """Return a line on the CPU, the GPU and torch's version."""
    device = choose_device()
    gpu = torch.cuda.get_device_name(device) if device.type == "cuda" else "no GPU"
    return (
        f"{platform.processor() or platform.machine()}, {torch.backends.cpu.get_cpu_capability()}, "
        f"{torch.get_num_threads()} threads, {gpu}; precision auto is {choose_precision('auto', device)}; "
        f"torch {torch.__version__}"
    )


def make_table(rows: Sequence[Row]) -> Table:
    """Lay out a group's rows for the terminal."""
    result = Table("work", box=box.SIMPLE_HEAD, show_edge=False)
    for heading in ("ours", "baseline", "figure", "target", ""):
        result.add_column(heading, justify="right", no_wrap=True)
    for row in rows:
        result.add_row(*_cells(row))
    return result


def _cells(row: Row) -> Iterator[str]:
    yield from (row.work, row.ours, row.baseline)
    yield f"{row.figure:,.{0 if abs(row.figure) >= 100 else 1}f}{row.unit}"
    yield "" if row.target is None else f"{'≤' if row.at_most else '≥'} {row.target:,g}"
    yield {None: "", True: "met", False: "MISSED"}[row.met]
