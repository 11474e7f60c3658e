"""Runs a plan, with an estimate, progress, a table and a file."""

from collections.abc import Sequence

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn, TimeRemainingColumn

from apl_bench.results import terminal as table
from apl_bench.results.csv_io import ResultsFile
from apl_bench.runner import estimate
from apl_bench.runner.rollout import Entry, Result


def run_comparison(entries: Sequence[Entry], seeds: int, file: ResultsFile, console: Console) -> list[Result]:
    """Every entry plays seeds 0 to `seeds` − 1, here and afresh. `runner.session.run_experiment` can resume."""
    round_seconds = {env: estimate.round_seconds(env) for env in dict.fromkeys(entry.env for entry in entries)}
    total = seeds * sum(sum(round_seconds[entry.env]) for entry in entries)
    episodes = seeds * len(entries)
    console.print(estimate.announcement(episodes, entries[0].env.task.device, total))
    results: list[Result] = []
    with progress_bar(console) as progress:
        bar = progress.add_task("", total=total)
        for seed in range(seeds):
            for entry in entries:
                name = f"{entry.data}, {entry.agent}, seed {seed}"
                progress.update(bar, description=name)
                episode = []
                for result, share in zip(entry.play(seed), [0, *round_seconds[entry.env]], strict=True):
                    episode.append(result)
                    progress.update(bar, advance=share, description=f"{name}, round {result.round}")
                file.add(episode)
                results += episode
                if not console.is_terminal:  # a log gets no live bar
                    done = sum(result.round == 0 for result in results)
                    console.print(f"[{done}/{episodes}] {name}: {episode[-1].accuracy:.1%}")
    return results


def show(results: Sequence[Result], console: Console) -> None:
    tables: dict[tuple[str, str], list[Result]] = {}
    for result in results:
        tables.setdefault((result.condition, result.data), []).append(result)
    for of_data in tables.values():
        console.print(f"\n{table.title(of_data)}", style="bold")
        for part in table.accuracy_tables(of_data):
            console.print(part, "")
        console.print("\n".join(table.notes(of_data)))


def progress_bar(console: Console) -> Progress:
    return Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        TaskProgressColumn(),
        TimeElapsedColumn(),
        TimeRemainingColumn(),
        console=console,
        transient=True,
        disable=not console.is_terminal,
        speed_estimate_period=float("inf"),  # a round can outlast the default half minute
    )
