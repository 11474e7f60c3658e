"""One data set's results for the terminal."""

import statistics
from collections import defaultdict
from collections.abc import Iterator, Sequence

from rich import box
from rich.table import Table
from rich.text import Text

from apl_bench.runs import Result

_AGENTS_PER_TABLE = 5  # fits 80 columns


def accuracy_tables(results: Sequence[Result]) -> Iterator[Table]:
    """A row for each round and a column for each agent."""
    accuracies: dict[tuple[str, int], list[float]] = defaultdict(list)
    for result in results:
        accuracies[result.agent, result.round].append(100 * result.accuracy)
    agents = list({result.agent: result for result in results}.values())
    labels = {result.round: result.labels for result in results}
    for start in range(0, len(agents), _AGENTS_PER_TABLE):
        shown = agents[start : start + _AGENTS_PER_TABLE]
        table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False, collapse_padding=True)
        for heading in ("round", "labels", *map(_heading, shown)):
            table.add_column(Text(heading), justify="right", overflow="fold")
        for number, count in labels.items():
            table.add_row(str(number), str(count), *(_spread(accuracies[agent.agent, number]) for agent in shown))
        yield table


def title(results: Sequence[Result]) -> str:
    first, seeds = results[0], len({result.seed for result in results})
    spread = f"mean ± standard deviation over {seeds} seeds" if seeds > 1 else "one seed"
    part = "test" if first.evaluated_on == "test" else "validation"
    return f"{first.data}, {first.learner}: {part} accuracy in %, {spread}"


def notes(results: Sequence[Result]) -> Iterator[str]:
    first = results[0]
    yield f"Backbone: {first.backbone}. Preset: {first.preset}. Split: {first.split}."
    if any(result.self_training for result in results):
        yield "+UST: with self-training."
    if any(result.learned_from_validation for result in results):
        yield "*: learned from a reward on validation labels, which are outside the budget."
    if len({result.seed for result in results}) == 1:
        yield "One seed has no spread, and seeds differ by several points. For more, add --seeds 5."


def _heading(result: Result) -> str:
    return result.agent + "*" * result.learned_from_validation + "\n+UST" * result.self_training


def _spread(values: list[float]) -> str:
    mean = f"{statistics.fmean(values):.1f}"
    return f"{mean} ± {statistics.stdev(values):.1f}" if len(values) > 1 else mean
