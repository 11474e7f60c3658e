"""Tables of accuracy by round, for the terminal."""

import math
import statistics
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from rich import box
from rich.console import Console, JustifyMethod
from rich.table import Table
from rich.text import Text
from scipy.special import stdtrit

from apl_bench.results.records import Result

_AGENTS_PER_TABLE = 5  # fits 80 columns


def print_results(results: Sequence[Result], marked: Mapping[tuple[str, str], str], console: Console) -> None:
    """Print a title, tables and notes for each condition and data set. `marked` names each condition's rows."""
    groups: dict[tuple[str, str], list[Result]] = defaultdict(list)
    for result in results:
        name = marked.get((result.condition, result.agent), result.agent)
        groups[result.condition, result.data].append(replace(result, agent=name))
    for group in groups.values():
        console.print(f"\n{_title(group)}", style="bold")
        for table in _accuracy_tables(group):
            console.print(table, "")
        console.print("\n".join(_notes(group)))


def format_mean(values: list[float]) -> str:
    """Format the mean of some seeds' values ± half its 95% t interval, as the report does."""
    mean, count = f"{statistics.fmean(values):.1f}", len(values)
    if count < 2:
        return mean
    return f"{mean} ± {stdtrit(count - 1, 0.975) * statistics.stdev(values) / math.sqrt(count):.1f}"


def describe_figures(evaluated_on: str, seeds: int, *, balanced: bool = False) -> str:
    """Describe the figures of a table of `format_mean` cells, for its title."""
    spread = f"mean ± half the 95% interval over {seeds} seeds" if seeds > 1 else "one seed"
    return f"{'class-balanced ' * balanced}{'test' if evaluated_on == 'test' else 'validation'} accuracy in %, {spread}"


def describe_pools(results: Sequence[Result]) -> str:
    """Say in a sentence which pools these results are on. It is empty if all had the whole of a clean pool."""
    with_queries = [result for result in results if not result.is_bound]
    pools = [pool for pool in dict.fromkeys(result.pool for result in with_queries or results) if pool]
    return "" if pools in ([], ["clean"]) else f"Pool: {'. Or: '.join(pools)}."


def describe_copies(count: int | None, data: str) -> str:
    """Say in a sentence how many of a set's test images have copies elsewhere. It is empty if none is known to."""
    if not count:
        return ""
    have = "has a copy" if count == 1 else "have copies"
    return f"{count:,} of the test images of {data} {have} in the pool or the validation set."


def new_table(*headings: str, justify: JustifyMethod = "right") -> Table:
    """Make an empty table in the style of all the commands."""
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False, collapse_padding=True)
    for heading in headings:
        table.add_column(Text(heading), justify=justify, overflow="fold")
    return table


def _title(results: Sequence[Result]) -> str:
    first, seeds = results[0], len({result.seed for result in results})
    learners = "" if "learner=" in first.condition else _distinct_values(results, "learner")
    names = ", ".join(filter(None, (first.data, learners, first.condition)))
    balanced = all(result.balanced for result in results)
    return f"{names}: {describe_figures(first.evaluated_on, seeds, balanced=balanced)}"


def _accuracy_tables(results: Sequence[Result]) -> Iterator[Table]:
    """Yield tables with a row for each round and a column for each agent, and then one of the bounds.

    Agents share a table only if they have used the same number of labels after every round.
    """
    accuracies: dict[tuple[str, int], list[float]] = defaultdict(list)
    labels: dict[str, dict[int, int]] = defaultdict(dict)
    failed = {result.agent for result in results if result.status == "failed"}
    for result in results:
        if result.agent not in failed and not result.is_bound:
            accuracies[result.agent, result.round].append(100 * result.accuracy)
            labels[result.agent][result.round] = result.labels
    by_budget: dict[tuple[tuple[int, int], ...], list[Result]] = defaultdict(list)
    for agent in {result.agent: result for result in results if result.agent in labels}.values():
        by_budget[tuple(labels[agent.agent].items())].append(agent)
    for budget, agents in by_budget.items():
        for start in range(0, len(agents), _AGENTS_PER_TABLE):
            shown = agents[start : start + _AGENTS_PER_TABLE]
            table = new_table("round", "labels", *map(_heading, shown))
            for number, count in budget:
                table.add_row(str(number), str(count), *(format_mean(accuracies[each.agent, number]) for each in shown))
            yield table
    if bounds := [result for result in results if result.is_bound and result.agent not in failed]:
        table = new_table("without queries", "labels", "accuracy")
        for name, bound in {bound.agent: bound for bound in bounds}.items():
            values = [100 * each.accuracy for each in bounds if each.agent == name]
            table.add_row(Text(name), str(bound.labels), format_mean(values))
        yield table


def _notes(results: Sequence[Result]) -> Iterator[str]:
    protocol = ("backbone", "preset", "split")
    yield " ".join(f"{name.capitalize()}: {_distinct_values(results, name)}." for name in protocol)
    if pools := describe_pools(results):
        yield pools
    if any(result.self_training for result in results):
        yield "+UST: with self-training."
    for name, count in Counter(result.agent for result in results if result.status == "failed").items():
        runs = len({result.seed for result in results if result.agent == name})
        yield f"{name}: {count} of {runs} runs failed, so it has no mean."
    if len({result.seed for result in results}) == 1:
        yield "One seed has no spread, and seeds differ by several points. For more, add --seeds 5."


def _distinct_values(results: Sequence[Result], field: str) -> str:
    return " and ".join(dict.fromkeys(vars(result)[field] for result in results))


def _heading(result: Result) -> str:
    return result.agent + "\n+UST" * result.self_training
