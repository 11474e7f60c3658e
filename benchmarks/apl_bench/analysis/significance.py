"""Paired significance tests between the rows of a comparison, and their summary in sentences."""

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from apl_bench.analysis import stats
from apl_bench.analysis.stats import Comparison

Pair = tuple[str, str]


@dataclass(frozen=True, kw_only=True)
class PairedTest:
    """A test of one row against another, on the seeds that both have.

    Attributes:
        difference: The first row's mean minus the second's.
        seeds: The number of shared seeds.
        p: The p-value after Holm's correction. None with too few seeds, or if `is_deterministic`.
        is_deterministic: Whether neither row varies with the seed. Their seeds are then copies of one run, and more
            of them prove nothing.
    """

    difference: stats.Interval
    seeds: int
    p: float | None
    is_deterministic: bool = False

    @property
    def sign(self) -> int:
        """1 if the first row is significantly better, −1 if it is significantly worse, and otherwise 0."""
        return int(np.sign(self.difference.value)) if self.p is not None and self.p < stats.SIGNIFICANCE_LEVEL else 0


def compare_with(rival: str, comparison: Comparison, data: str, measure: str = "final") -> dict[str, PairedTest]:
    """Test every other contender against the row `rival` on one data set, as one family for Holm's correction."""
    pairs = [(name, rival) for name in comparison.contenders if name != rival]
    return {name: test for (name, _), test in _test_family(comparison, data, pairs, measure).items()}


def compare_with_baseline(comparison: Comparison, data: str, measure: str = "final") -> dict[str, PairedTest]:
    """Test every other contender against the baseline on one data set."""
    return compare_with(comparison.baseline, comparison, data, measure)


def pairwise_wins(comparison: Comparison, data: str) -> set[Pair]:
    """Find each significant (winner, loser) in final accuracy, with Holm's correction over all pairs of contenders."""
    tests = _test_family(comparison, data, itertools.combinations(comparison.contenders, 2), "final")
    return {(one, other) if test.sign > 0 else (other, one) for (one, other), test in tests.items() if test.sign}


def testable_rows(comparison: Comparison, data: str) -> list[str]:
    """List the contenders that have enough seeds for a test on a data set, and no failed run there."""
    finished = {name: comparison.finished(name, data) for name in comparison.contenders}
    return [name for name, runs in finished.items() if runs and len(runs.seeds) >= stats.MIN_SEEDS]


def mean_ranks(comparison: Comparison, measure: str = "final") -> dict[str, float]:
    """Rank the contenders that have a mean on every data set, and average over the sets. Empty for fewer than two."""
    datasets = comparison.datasets
    names = [name for name in comparison.contenders if all(comparison.finished(name, data) for data in datasets)]
    scores = np.array([[comparison.runs[name, data][measure].mean() for data in datasets] for name in names])
    return dict(zip(names, stats.mean_ranks(scores).tolist(), strict=True)) if len(names) > 1 else {}


def ranked_agents(comparison: Comparison) -> list[str]:
    """List the agents best first, or in their given order if there are too few seeds to rank them."""
    if not any(len(testable_rows(comparison, data)) > 1 for data in comparison.datasets):
        return comparison.agents
    ranks = mean_ranks(comparison)
    return sorted(comparison.agents, key=lambda name: ranks.get(name, np.inf))


def verdict(comparison: Comparison, data: str) -> list[str]:
    """Say in sentences what the tests of final accuracy find on a data set. Empty if there is nothing to compare."""
    present = [name for name in comparison.contenders if (name, data) in comparison.runs]
    failed = [name for name in present if not comparison.finished(name, data)]
    sentences = [f"Left out, for failed runs: {', '.join(failed)}."] if failed else []
    if len(present) - len(failed) < 2:
        return sentences
    tested = testable_rows(comparison, data)
    if len(tested) < 2:
        return [f"Too few seeds to tell: a test needs {stats.MIN_SEEDS}. No winner is named.", *sentences]
    if few := [name for name in present if name not in (*tested, *failed)]:
        sentences.append(f"Too few seeds to test: {', '.join(few)}.")
    winner = _winner_sentence(comparison, data, tested, all_tested=len(tested) == len(present))
    return [*_baseline_sentences(comparison, data), winner, *sentences]


def cautions(comparison: Comparison) -> Iterator[str]:
    """Yield a warning for each way in which the rows differ other than by their sampling."""
    yield from setting_cautions(comparison)
    if marked := [name for name in comparison.agents if comparison.row_facts(name).learned_from_validation]:
        yield f"Marked with *: {', '.join(marked)} learned from validation labels, which are outside the budget."
    yield from unmarked_cautions(comparison)


def setting_cautions(comparison: Comparison) -> Iterator[str]:
    """Yield a warning if only some agents have self-training, and one if only some have the paper preset."""
    facts = {name: comparison.row_facts(name) for name in comparison.agents}
    groups = {
        "self-training": [name for name in facts if facts[name].self_training],
        "the paper preset": [name for name in facts if facts[name].preset == "paper"],
    }
    for what, names in groups.items():
        if 0 < len(names) < len(facts):
            yield f"Only some rows have {what} ({', '.join(names)}), so a gap is not due to the sampling alone."


def unmarked_cautions(comparison: Comparison) -> Iterator[str]:
    """Yield the warnings that no table marks: identical seeds, and unequal budgets, pools or ways of scoring."""
    agents, names = comparison.agents, comparison.names
    if fixed := [name for name in agents if any(runs.is_deterministic for runs in comparison.row_runs(name))]:
        yield (
            f"Every seed gives the same curve for {', '.join(fixed)}. That is one run on one pool, and its interval of "
            "zero says nothing of another pool. With --pool-share below 1, each seed draws its own."
        )
    budgets = [
        {runs.labels[-1] for name in agents if (runs := comparison.finished(name, data))}
        for data in comparison.datasets
    ]
    if any(len(budget) > 1 for budget in budgets):
        yield "The rows spend different numbers of labels."
    if any(len(_pools(comparison, data)) > 1 for data in comparison.datasets):
        yield "The rows have different pools or oracles, so a gap is not due to the sampling alone."
    balanced = [name for name in names if comparison.row_facts(name).balanced]
    if 0 < len(balanced) < len(names):
        yield f"Only some rows have class-balanced accuracy ({', '.join(balanced)}), so their figures do not compare."
    on_val = [name for name in names if comparison.row_facts(name).evaluated_on == "val"]
    if 0 < len(on_val) < len(names):
        yield f"Only some rows are scored on the validation set ({', '.join(on_val)}), so their figures do not compare."


def _pools(comparison: Comparison, data: str) -> set[str]:
    """Return the recorded descriptions of the agents' pools on a data set."""
    return {runs.facts.pool for name in comparison.agents if (runs := comparison.runs.get((name, data)))} - {""}


def _test_family(comparison: Comparison, data: str, pairs: Iterable[Pair], measure: str) -> dict[Pair, PairedTest]:
    """Test the pairs that share a seed, with Holm's correction over those that get a p-value."""
    differences, deterministic = {}, set()
    for pair in pairs:
        one, other = (comparison.finished(name, data) for name in pair)
        if one and other and len(values := one.paired_differences(other, measure)):
            differences[pair] = values
            if one.is_deterministic and other.is_deterministic:
                deterministic.add(pair)
    tested = [pair for pair in differences if len(differences[pair]) >= stats.MIN_SEEDS and pair not in deterministic]
    corrected = stats.holm([stats.paired_p_value(differences[pair]) for pair in tested])
    p = dict(zip(tested, corrected.tolist(), strict=True))
    return {
        pair: PairedTest(
            difference=stats.interval(values), seeds=len(values), p=p.get(pair), is_deterministic=pair in deterministic
        )
        for pair, values in differences.items()
    }


def _baseline_sentences(comparison: Comparison, data: str) -> Iterator[str]:
    tests = compare_with_baseline(comparison, data)
    leads = {name: 100 * test.difference.value for name, test in tests.items()}
    signs = {name: test.sign for name, test in tests.items() if test.p is not None}
    groups = {
        f"{words} {comparison.baseline}": [name for name in signs if signs[name] == sign]
        for sign, words in ((1, "Better than"), (-1, "Worse than"), (0, "Cannot be told from"))
    }
    groups[f"Not tested against {comparison.baseline}, since neither varies with the seed"] = [
        name for name, test in tests.items() if test.is_deterministic
    ]
    for words, names in groups.items():
        if names:
            names.sort(key=lambda name: -leads[name])
            parts = (name + f" ({leads[name]:+z.1f})".replace("-", "−") for name in names)
            yield f"{words}: {', '.join(parts)}."


def _winner_sentence(comparison: Comparison, data: str, tested: list[str], *, all_tested: bool) -> str:
    best = max(tested, key=lambda name: comparison.runs[name, data]["final"].mean())
    beaten = {name for name, test in compare_with(best, comparison, data).items() if test.sign < 0}
    if (lead := compare_with_baseline(comparison, data).get(best)) and lead.sign > 0:
        beaten.add(comparison.baseline)  # to agree with the sentence on the baseline, whose family of tests differs
    if unbeaten := [name for name in tested if name != best and name not in beaten]:
        if len(tested) == 2:
            return "No winner."
        return f"No winner: {best} has the highest mean, but cannot be told from {', '.join(unbeaten)}."
    if all_tested:
        return f"The winner is {best}, which beats every other row."
    return f"{best} beats every other row that could be tested."
