"""The figures of what went on in the episodes."""

from collections.abc import Callable, Iterator, Mapping

import numpy as np

from apl_bench.analysis.study import Runs, Study
from apl_bench.report.cells import recorded_mean
from apl_bench.report.style import THIN, Picture, columns_for, looks, panels, row_legend
from apl_bench.report.tables import ranked

Measure = Callable[[Runs], np.ndarray]


def balance(study: Study) -> Iterator[Picture]:
    caption = (
        "The entropy of the true classes of all the labels so far: 1 is as many of each class, and 0 is one class."
    )
    return _by_round(study, "balance", {"class balance": lambda runs: runs["class_balance"]}, caption)


def pseudo_labels(study: Study) -> Iterator[Picture]:
    def where_any(runs: Runs, values: np.ndarray) -> np.ndarray:
        return np.where(runs["pseudo_labels"] > 0, values, np.nan)

    measures: dict[str, Measure] = {
        "pseudo-labels right, %": lambda runs: where_any(runs, 100 * runs["pseudo_accuracy"]),
        "pseudo-labels": lambda runs: where_any(runs, runs["pseudo_labels"]),
    }
    return _by_round(
        study, "pseudo-labels", measures, "Self-training's pseudo-labels in each round (the paper's Table 5)."
    )


def wrong_labels(study: Study) -> Iterator[Picture]:
    if any((runs["wrong_labels"] > 0).any() for runs in study.runs.values()):
        measures: dict[str, Measure] = {
            "wrong answers, %": lambda runs: 100 * runs["wrong_labels"] / runs["labels"].clip(1)
        }
        yield from _by_round(
            study, "wrong-labels", measures, "The share of the oracle's answers so far that are wrong."
        )


def rewards(study: Study) -> Iterator[Picture]:
    caption = "The mean reward. The paper's reward depends on how spread out an action is, so it does not rank agents."
    return _by_round(study, "rewards", {"reward": lambda runs: runs["reward"]}, caption)


def losses(study: Study) -> Iterator[Picture]:
    measures: dict[str, Measure] = {
        "V's loss": lambda runs: runs["value_loss"],
        "Q's loss": lambda runs: runs["q_loss"],
        "actor's loss": lambda runs: runs["actor_loss"],
    }
    return _by_round(
        study, "losses", measures, "SAC's losses (eq. 6, 8 and 12), as means over a round's gradient steps."
    )


def _by_round(study: Study, name: str, measures: Mapping[str, Measure], caption: str) -> Iterator[Picture]:
    """A panel for each measure and set, if any agent has the measure."""
    lines = {
        (title, agent, data): line
        for title, measure in measures.items()
        for agent in ranked(study)
        for data in study.sets
        if (runs := study.sound(agent, data)) and np.isfinite(line := recorded_mean(measure(runs))[1:]).any()
    }
    if not lines:
        return
    agents = list(dict.fromkeys(agent for _, agent, _ in lines))
    places = [(title, data) for title in measures for data in study.sets]
    columns = len(study.sets) if 1 < len(study.sets) <= 4 else columns_for(len(places))
    figure, grid = panels([data for _, data in places], columns, 1.9 if len(places) <= columns else 1.6)
    styles = looks(study)
    for index, (axes, (title, data)) in enumerate(zip(grid, places, strict=True)):
        for agent in reversed(agents):
            if (title, agent, data) in lines:
                line = lines[title, agent, data]
                axes.plot(range(1, len(line) + 1), line, **styles[agent], **THIN, markevery=max(1, len(line) // 10))
        is_first = index % columns == 0 or data == study.sets[0]
        axes.set(xlabel="round" if index >= len(places) - columns else "", ylabel=title if is_first else "")
        axes.ticklabel_format(axis="y", useOffset=False)
    row_legend(figure, study, agents)
    yield Picture(name=name, figure=figure, caption=caption)
