"""What the tests found, in sentences."""

from collections.abc import Iterator

from apl_bench.analysis import contests, stats
from apl_bench.analysis.study import Runs, Study


def verdict(study: Study, data: str) -> list[str]:
    """On final accuracy. It is empty where there is nothing to compare."""
    present = [name for name in study.contenders if (name, data) in study.runs]
    failed = [name for name in present if not study.sound(name, data)]
    sentences = [f"Left out, for failed runs: {', '.join(failed)}."] if failed else []
    if len(present) - len(failed) < 2:
        return sentences
    tested = contests.testable(study, data)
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
    found = contests.against_baseline(study, data)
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
    beaten = {name for name, contest in contests.against(best, study, data).items() if contest.sign < 0}
    if (lead := contests.against_baseline(study, data).get(best)) and lead.sign > 0:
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
