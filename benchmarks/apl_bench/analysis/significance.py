"""Who beats whom: paired tests with Holm's correction, and ranks.

What the tests found, in sentences.
"""

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from apl_bench.analysis import stats
from apl_bench.analysis.stats import Runs, Study

Pair = tuple[str, str]


@dataclass(frozen=True, kw_only=True)
class PairedTest:
    """The first row less the second, on the seeds that they share."""

    difference: stats.Interval
    seeds: int
    p: float | None
    """After Holm's correction. None with too few seeds, or where `is_fixed`."""
    is_fixed: bool = False
    """Neither row varies with the seed. Their seeds are then copies of one run, and more of them prove nothing."""

    @property
    def sign(self) -> int:
        """1 if the first is better, −1 if it is worse, and 0 if that cannot be told."""
        return int(np.sign(self.difference.value)) if self.p is not None and self.p < stats.LEVEL else 0


def against_baseline(study: Study, data: str, measure: str = "final") -> dict[str, PairedTest]:
    return against(study.baseline, study, data, measure)


def against(rival: str, study: Study, data: str, measure: str = "final") -> dict[str, PairedTest]:
    """Every other contender less this one, as one family of tests."""
    pairs = [(name, rival) for name in study.contenders if name != rival]
    return {name: contest for (name, _), contest in _family(study, data, pairs, measure).items()}


def wins(study: Study, data: str) -> set[Pair]:
    """(winner, loser), with every pair of contenders in the family."""
    contests = _family(study, data, itertools.combinations(study.contenders, 2), "final")
    return {(one, other) if each.sign > 0 else (other, one) for (one, other), each in contests.items() if each.sign}


def testable(study: Study, data: str) -> list[str]:
    sound = {name: study.sound(name, data) for name in study.contenders}
    return [name for name, runs in sound.items() if runs and len(runs.seeds) >= stats.LEAST_SEEDS]


def mean_ranks(study: Study, measure: str = "final") -> dict[str, float]:
    """Of the contenders that have a mean on every set."""
    names = [name for name in study.contenders if all(study.sound(name, data) for data in study.sets)]
    scores = np.array([[study.runs[name, data][measure].mean() for data in study.sets] for name in names])
    return dict(zip(names, stats.mean_ranks(scores).tolist(), strict=True)) if len(names) > 1 else {}


def _family(study: Study, data: str, pairs: Iterable[Pair], measure: str) -> dict[Pair, PairedTest]:
    differences, fixed = {}, set()
    for pair in pairs:
        one, other = (study.sound(name, data) for name in pair)
        if one and other and len(values := one.minus(other, measure)):
            differences[pair] = values
            if one.ignores_its_seed and other.ignores_its_seed:
                fixed.add(pair)
    tested = [pair for pair, values in differences.items() if len(values) >= stats.LEAST_SEEDS and pair not in fixed]
    p = dict(zip(tested, stats.holm([stats.paired_p(differences[pair]) for pair in tested]).tolist(), strict=True))
    return {
        pair: PairedTest(difference=stats.interval(values), seeds=len(values), p=p.get(pair), is_fixed=pair in fixed)
        for pair, values in differences.items()
    }


def verdict(study: Study, data: str) -> list[str]:
    """On final accuracy. It is empty where there is nothing to compare."""
    present = [name for name in study.contenders if (name, data) in study.runs]
    failed = [name for name in present if not study.sound(name, data)]
    sentences = [f"Left out, for failed runs: {', '.join(failed)}."] if failed else []
    if len(present) - len(failed) < 2:
        return sentences
    tested = testable(study, data)
    if len(tested) < 2:
        return [f"Too few seeds to tell: a test needs {stats.LEAST_SEEDS}. No winner is named.", *sentences]
    if few := [name for name in present if name not in (*tested, *failed)]:
        sentences.append(f"Too few seeds to test: {', '.join(few)}.")
    return [*_against_baseline(study, data), *_winner(study, data, tested, len(tested) == len(present)), *sentences]


def cautions(study: Study) -> Iterator[str]:
    """Differences between the contenders that are not in their sampling."""
    yield from mismatches(study)
    rows = _querying(study)
    if marked := [name for name, runs in rows.items() if runs[0].facts.learned_from_validation]:
        yield f"Marked with *: {', '.join(marked)} learned from validation labels, which are outside the budget."
    yield from doubts(study)


def mismatches(study: Study) -> Iterator[str]:
    """Where the rows that make queries differ in self-training or in preset."""
    facts = {name: runs[0].facts for name, runs in _querying(study).items()}
    groups = {
        "self-training": [name for name in facts if facts[name].self_training],
        "the paper preset": [name for name in facts if facts[name].preset == "paper"],
    }
    for what, names in groups.items():
        if 0 < len(names) < len(facts):
            yield f"Only some rows have {what} ({', '.join(names)}), so a gap is not due to the sampling alone."


def doubts(study: Study) -> Iterator[str]:
    """The cautions that no mark in a table shows."""
    rows = _querying(study)
    if fixed := [name for name, runs in rows.items() if any(each.ignores_its_seed for each in runs)]:
        yield (
            f"Every seed gives the same curve for {', '.join(fixed)}. That is one run on one pool, and its interval of "
            "zero says nothing of another pool."
        )
    budgets = [{runs.labels[-1] for name in rows if (runs := study.sound(name, data))} for data in study.sets]
    if any(len(budget) > 1 for budget in budgets):
        yield "The rows spend different numbers of labels."
    on_val = [name for name in study.names if study.of_row(name)[0].facts.evaluated_on == "val"]
    if 0 < len(on_val) < len(study.names):
        yield f"Only some rows are scored on the validation set ({', '.join(on_val)}), so their figures do not compare."


def _querying(study: Study) -> dict[str, list[Runs]]:
    return {name: study.of_row(name) for name in study.agents}


def _against_baseline(study: Study, data: str) -> Iterator[str]:
    found = against_baseline(study, data)
    leads = {name: 100 * each.difference.value for name, each in found.items()}
    signs = {name: each.sign for name, each in found.items() if each.p is not None}
    groups = {
        f"{words} {study.baseline}": [name for name in signs if signs[name] == sign]
        for sign, words in ((1, "Better than"), (-1, "Worse than"), (0, "Cannot be told from"))
    }
    groups[f"Not tested against {study.baseline}, since neither varies with the seed"] = [
        name for name, each in found.items() if each.is_fixed
    ]
    for words, names in groups.items():
        if names:
            names.sort(key=lambda name: -leads[name])
            parts = (name + f" ({leads[name]:+z.1f})".replace("-", "−") for name in names)
            yield f"{words}: {', '.join(parts)}."


def _winner(study: Study, data: str, tested: list[str], is_everyone: bool) -> Iterator[str]:
    best = max(tested, key=lambda name: study.runs[name, data]["final"].mean())
    beaten = {name for name, contest in against(best, study, data).items() if contest.sign < 0}
    if (lead := against_baseline(study, data).get(best)) and lead.sign > 0:
        beaten.add(study.baseline)  # as the sentence before has said
    if level := [name for name in tested if name != best and name not in beaten]:
        rivals = ", ".join(level)
        yield (
            "No winner."
            if len(tested) == 2
            else f"No winner: {best} has the highest mean, but cannot be told from {rivals}."
        )
    elif is_everyone:
        yield f"The winner is {best}, which beats every other row."
    else:
        yield f"{best} beats every other row that could be tested."
