"""One data set's results for the terminal."""

import statistics
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

from rich import box
from rich.table import Table
from rich.text import Text

from apl_bench.results.records import Result

_AGENTS_PER_TABLE = 5  # fits 80 columns


def accuracy_tables(results: Sequence[Result]) -> Iterator[Table]:
    """A row for each round and a column for each agent. Agents that spend labels at another pace get another table."""
    accuracies: dict[tuple[str, int], list[float]] = defaultdict(list)
    labels: dict[str, dict[int, int]] = defaultdict(dict)
    failed = {result.agent for result in results if result.status == "failed"}
    for result in results:
        if result.agent not in failed and not result.is_bound:
            accuracies[result.agent, result.round].append(100 * result.accuracy)
            labels[result.agent][result.round] = result.labels
    paces: dict[tuple[tuple[int, int], ...], list[Result]] = defaultdict(list)
    for agent in {result.agent: result for result in results if result.agent in labels}.values():
        paces[tuple(labels[agent.agent].items())].append(agent)
    for pace, agents in paces.items():
        for start in range(0, len(agents), _AGENTS_PER_TABLE):
            shown = agents[start : start + _AGENTS_PER_TABLE]
            table = _table("round", "labels", *map(_heading, shown))
            for number, count in pace:
                table.add_row(
                    str(number), str(count), *(mean_and_spread(accuracies[each.agent, number]) for each in shown)
                )
            yield table
    if bounds := [result for result in results if result.is_bound and result.agent not in failed]:
        table = _table("without queries", "labels", "accuracy")
        for name, bound in {bound.agent: bound for bound in bounds}.items():
            values = [100 * each.accuracy for each in bounds if each.agent == name]
            table.add_row(Text(name), str(bound.labels), mean_and_spread(values))
        yield table


def title(results: Sequence[Result]) -> str:
    first, seeds = results[0], len({result.seed for result in results})
    names = [first.data, _each(results, "learner") * ("learner=" not in first.condition), first.condition]
    return f"{', '.join(filter(None, names))}: {what_is_shown(first.evaluated_on, seeds)}"


def what_is_shown(evaluated_on: str, seeds: int) -> str:
    spread = f"mean ± standard deviation over {seeds} seeds" if seeds > 1 else "one seed"
    return f"{'test' if evaluated_on == 'test' else 'validation'} accuracy in %, {spread}"


def notes(results: Sequence[Result]) -> Iterator[str]:
    yield " ".join(f"{name.capitalize()}: {_each(results, name)}." for name in ("backbone", "preset", "split"))
    if any(result.self_training for result in results):
        yield "+UST: with self-training."
    if any(result.learned_from_validation for result in results):
        yield "*: learned from a reward on validation labels, which are outside the budget."
    for name, count in Counter(result.agent for result in results if result.status == "failed").items():
        runs = len({result.seed for result in results if result.agent == name})
        yield f"{name}: {count} of {runs} runs failed, so it has no mean."
    if len({result.seed for result in results}) == 1:
        yield "One seed has no spread, and seeds differ by several points. For more, add --seeds 5."


def _each(results: Sequence[Result], field: str) -> str:
    return " and ".join(dict.fromkeys(getattr(result, field) for result in results))


def _table(*headings: str) -> Table:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False, collapse_padding=True)
    for heading in headings:
        table.add_column(Text(heading), justify="right", overflow="fold")
    return table


def _heading(result: Result) -> str:
    return result.agent + "*" * result.learned_from_validation + "\n+UST" * result.self_training


def mean_and_spread(values: list[float]) -> str:
    mean = f"{statistics.fmean(values):.1f}"
    return f"{mean} ± {statistics.stdev(values):.1f}" if len(values) > 1 else mean
