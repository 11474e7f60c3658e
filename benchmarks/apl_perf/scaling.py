"""Time whole `apl compare` commands: their overhead beside the episodes, and the gain from a second job."""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Annotated

import typer

from apl_bench.results.csv_io import read_results
from apl_bench.results.records import Result
from apl_gym.errors import AplError

AGENTS = ("random", "entropy", "margin", "coreset", "badge")
MOST_OUTSIDE, LEAST_GAIN = 0.10, 1.6


def time_compare(data: str, seeds: int, jobs: int) -> tuple[float, float, list[Result]]:
    """Run `apl compare`, and return its wall-clock seconds, the CPU seconds of all its processes, and its results."""
    with tempfile.TemporaryDirectory() as out:
        command = [sys.executable, "-m", "apl_app", "compare", "--data", data, "--agents", ",".join(AGENTS)]
        command += ["--learner", "residual", "--self-training", "on", "--device", "cpu"]
        command += ["--seeds", str(seeds), "--jobs", str(jobs), "--out", out]
        start, before = time.perf_counter(), os.times()
        ended = subprocess.run(command, env=os.environ | {"OMP_NUM_THREADS": "1"}, capture_output=True, text=True)
        seconds, after = time.perf_counter() - start, os.times()
        if ended.returncode:
            raise AplError(ended.stderr.strip())
        cpu = after.children_user + after.children_system - before.children_user - before.children_system
        return seconds, cpu, read_results(Path(out) / "results.csv")


def scaling(
    data: Annotated[str, typer.Option(help="A set's name or an embedding file.")] = "demo",
    runs: Annotated[int, typer.Option(help="Episodes in the grid.", min=len(AGENTS))] = 1000,
) -> None:
    """Time a grid of `residual` runs with one job and with two, each on one thread."""
    seeds = runs // len(AGENTS)
    alone, cpu, results = time_compare(data, seeds, jobs=1)
    outside = 1 - sum(each.seconds for each in results) / alone
    typer.echo(f"{seeds * len(AGENTS):,} runs on {data}, one job: {alone:.1f} s ({cpu:.1f} s of CPU).")
    typer.echo(f"Outside the episodes: {outside:.1%}. The target is under {MOST_OUTSIDE:.0%}.")
    together, cpu, shared = time_compare(data, seeds, jobs=2)
    typer.echo(f"Two jobs: {together:.1f} s ({cpu:.1f} s of CPU).")
    typer.echo(f"That is {alone / together:.2f} times as fast. The target is {LEAST_GAIN}.")
    if [(each.accuracy, each.reward) for each in results] != [(each.accuracy, each.reward) for each in shared]:
        raise AplError("Two jobs gave other results than one.")
    typer.echo("Their results are the same.")
