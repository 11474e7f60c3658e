"""What every caption says, so that a table or a figure stands alone: the conditions, the marks and the cautions."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence

from apl_bench.analysis import stats, verdicts
from apl_bench.analysis.comparison import Comparison
from apl_bench.analysis.runs import Runs
from apl_bench.analysis.tasks import given_settings, spell

_NOISE = ("noise", "noise_rate", "oracle")
# The other sentences give these, or they do not bear on the results.
_TOLD = ("backbone", "rounds", "query_size", "self_training", "evaluate_on", "balanced", "pool_share", "device")
_TOLD_BY_THE_POOL = ("noise_rate", "long_tail", "junk", "near_copies", "misleading_names")


def shared_notes(comparison: Comparison) -> list[str]:
    """Return the sentences that end every caption."""
    notes = [*conditions(comparison), *verdicts.mark_notes(comparison)]
    if any(runs.failures for runs in comparison.runs.values()):
        notes.append("A row with a failed run has no mean.")
    return notes + ["Caution: " * (index == 0) + each.text for index, each in enumerate(verdicts.cautions(comparison))]


def accuracy_name(comparison: Comparison) -> str:
    """Say how accuracy is measured, such as "class-balanced test accuracy"."""
    facts = [runs.facts for runs in _usual_runs(comparison)]
    part = {"test": "test ", "val": "validation "}.get(facts[0].evaluated_on, "")
    return "class-balanced " * all(each.balanced for each in facts) + f"{part}accuracy"


def conditions(comparison: Comparison) -> Iterator[str]:
    """Yield a sentence for each condition that is recorded. The marks say where a row differs from these."""
    usual = _usual_runs(comparison)
    topics: dict[str, Callable[[Runs], str]] = {
        "Learner": _learner,
        "Backbone": lambda runs: runs.facts.backbone and spell(runs.facts.backbone),
        "Budget": lambda runs: f"{runs.labels[-1]:,.0f} labels" if len(runs.seeds) else "",
        "Rounds": lambda runs: str(len(runs.labels) - 1) if len(runs.seeds) else "",
        "Pool": lambda runs: runs.facts.pool,
        "Label noise": _noise,
        "Split": lambda runs: runs.facts.split,
    }
    yield f"Data: {', '.join(comparison.datasets)}."
    yield from (f"{topic}: {text}." for topic, read in topics.items() if (text := _by_set(usual, read)))
    if settings := _other_settings(comparison, usual):
        yield f"Settings: {', '.join(settings)}."
    if counts := sorted({len(runs.seeds) for runs in comparison.runs.values()} - {0}):
        yield f"{counts[0]}{f' to {counts[-1]}' * (len(counts) > 1)} seed{'s' * (counts[-1] > 1)}."
        if counts[0] < stats.MIN_SEEDS and len(comparison.contenders) > 1:
            yield f"Fewer than {stats.MIN_SEEDS} are too few to test a gap."


def _usual_runs(comparison: Comparison) -> list[Runs]:
    """Return the runs of the agents that no mark sets apart, or all if there is none."""
    marked = {data: standing.apart | standing.varied for data, standing in comparison.standings.items()}
    unmarked = [
        runs for (name, data), runs in comparison.runs.items() if name in comparison.agents and name not in marked[data]
    ]
    return unmarked or list(comparison.runs.values())


def _by_set(rows: Sequence[Runs], read: Callable[[Runs], str]) -> str:
    """Join the values that the rows have, and name the data sets if those differ in them."""
    values: dict[str, dict[str, None]] = defaultdict(dict)
    for runs in rows:
        if value := read(runs):
            values[runs.facts.data][value] = None
    sets = defaultdict(list)
    for data, own in values.items():
        sets[" or ".join(own)].append(data)
    if len(sets) < 2:
        return "".join(sets)
    return "; ".join(f"{text.replace('; ', ', ')} ({', '.join(names)})" for text, names in sets.items())


def _learner(runs: Runs) -> str:
    facts = runs.facts
    schedule = f", on the {facts.schedule} schedule" * (facts.schedule not in ("", "none"))
    preset = f", in the {facts.preset} preset" * (facts.preset not in ("", "default"))
    self_training = f", {'with' if facts.self_training else 'without'} self-training"
    return facts.learner and facts.learner + schedule + preset + self_training


def _noise(runs: Runs) -> str:
    """Say "none" if the runs are known to have had none. The pool's description, or else the settings, give any."""
    given = given_settings(runs.facts)
    is_noisy = "answers" in runs.facts.pool_family or any(given.get(name) for name in _NOISE)
    return "none" if runs.facts.settings and not is_noisy and not (runs["wrong_labels"] > 0).any() else ""


def _other_settings(comparison: Comparison, rows: Sequence[Runs]) -> list[str]:
    """List the grid's values, and the settings that were given to all the rows, unless another sentence has them."""
    first, *others = (given_settings(runs.facts) for runs in rows)
    told = (*_TOLD, *(_TOLD_BY_THE_POOL if rows[0].facts.pool_family else ()))
    shared = [
        f"{name}={spell(value)}"
        for name, value in first.items()
        if name not in told and f"{name}=" not in comparison.condition
        if all(each.get(name) == value for each in others)
    ]
    return [*filter(None, [comparison.condition]), *shared]
