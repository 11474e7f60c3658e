"""What the report and the terminal say: only of rows that compare, and never two things that conflict."""

import dataclasses
import io
import itertools
import json
import math
import re
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from commands import apl, compare, made_up_results
from rich.console import Console

from apl_bench.analysis import stats, verdicts
from apl_bench.analysis.comparison import group_results
from apl_bench.analysis.sources import read_sources
from apl_bench.experiment import Experiment
from apl_bench.report import figures, tables
from apl_bench.report.summary import print_summary
from apl_bench.results.records import UNPLAYED
from apl_bench.runner.session import run_experiment

NOISE = np.array([0.01, -0.01, 0.02, -0.02, 0.0])
USUAL = made_up_results({"random": 0.5 + NOISE, "good": 0.6 + 2 * NOISE})
QUICK = "--self-training off --overlap-seeds 0 --rounds 1"


def said(results, **more):
    [comparison] = group_results(results, **more)
    sentences = [sentence for each in verdicts.verdicts(comparison) for sentence in (each.answer, *each.details)]
    return " ".join([*sentences, *verdicts.mark_notes(comparison), *map(" ".join, verdicts.cautions(comparison))])


def changed(results, **facts):
    return [dataclasses.replace(each, **facts) for each in results]


def with_more_labels(results, factor=4):
    return [dataclasses.replace(each, labels=factor * each.labels) for each in results]


def column(table, heading):
    place = table.header.index(heading)
    return {row[0].text.rstrip("*†‡"): row[place] for group in table.groups for row in group}


def numbers(text):
    return [float(each.replace("−", "-")) for each in re.findall(r"[+−]?\d+(?:\.\d+)?", text)]


def random_results(rng):
    """Rows with gaps near what a test can find, some of them failed, unfinished, short, fixed or of another task."""
    results, seeds = [], rng.integers(5, 9)
    for data in ["a", "b", "c"][: rng.choice([1, 1, 3])]:
        luck = rng.normal(0.6, 0.02, 10)
        for name in ["random", "p", "q", "r", "s"][: 2 + seeds % 4]:
            kind = rng.choice(["usual"] * 24 + ["failed", "unfinished", "short", "long", "fixed", "copy", "rich"])
            gap = rng.normal(0, 0.02) + 0.05 * (name == "p")
            finals = {"fixed": np.full(10, 0.62), "copy": luck}.get(kind, luck + gap + rng.normal(0, 0.01, 10))
            finals = list(finals.round(3)[: {"short": 2, "long": 10}.get(kind, seeds)])
            made = made_up_results({name: finals + [None] * (kind in ("failed", "unfinished"))}, data)
            if kind == "unfinished":
                made[-1:] = changed(made[-1:], status=UNPLAYED)
            results += with_more_labels(made) if kind == "rich" else made
    return results


def check_sentences(verdict, ranking, baseline, seen):
    """Read the claims back out of the words, and hold them against the pairs that the figure of wins counts."""
    text = re.sub("[*†‡]", "", " ".join([verdict.answer, *verdict.details]))
    leader = re.search(r"(\w+)(?:, at [\d.]+%| has the highest mean| shares the highest mean)", text)[1]
    assert ranking.scores[leader].mean() == pytest.approx(max(each.mean() for each in ranking.scores.values()))
    unbeaten = {name for name in ranking.names if name != leader and not ranking.beats(leader, name)}
    lists = re.findall(
        r"(?:be told from|not tested against) ((?:(?:random|[p-s])\b(?:, | and )?)+)(?:(\d) others)?", text
    )
    named = {name for names, _ in lists for name in re.findall(r"random|\b[p-s]\b", names)}
    assert named <= unbeaten
    assert len(named) + sum(int(more or 0) for _, more in lists) == len(unbeaten)
    if re.search("The winner", text):
        assert not unbeaten
        seen["winner"] += 1
    gaps = re.findall(r"(It beats|Its gap to) (\w+) (?:by|is) \S+ points(?: \((\S+) to (\S+)\))?", text)
    assert gaps or "ends exactly as" in text
    for words, rival, low, high in gaps:
        assert (words == "It beats") == ranking.beats(leader, rival)
        if low:
            assert ((numbers(low)[0] > 0), numbers(high)[0] >= 0) == (ranking.beats(leader, rival), True)
    for words, pairs in {"Better": lambda name: (name, baseline), "Worse": lambda name: (baseline, name)}.items():
        listed = re.findall(r"(\w+) \(", "".join(re.findall(rf"{words} than \w+: (.*?\))\.", text)))
        assert listed == [name for name in ranking.names if ranking.beats(*pairs(name)) and len(ranking.names) > 2]
        seen[words] += len(listed)
    assert set(re.findall(r"from (\w+) (?:would take|about|over)", text)) <= unbeaten
    assert "which saves" not in text or ranking.beats(leader, baseline)


def test_no_two_statements_conflict(monkeypatch):
    monkeypatch.setattr(stats, "_RESAMPLES", 200)
    rng, seen = np.random.default_rng(0), Counter()
    for _ in range(80):
        results = random_results(rng)
        [comparison], [other] = group_results(results), group_results(results, baseline="p")
        spoken = {verdict.scope: verdict for verdict in verdicts.verdicts(comparison)}
        if not comparison.is_tested:
            assert not any(re.search("The winner|beats", each.answer) for each in spoken.values())
            continue
        accuracy, labels = tables.accuracy(comparison, "final"), tables.labels_needed(comparison)
        [tests] = tables.differences(comparison)
        for data in comparison.datasets:
            ranking, cells = comparison.ranking(data), column(accuracy, data)
            rows = {name: [each for each in results if (each.agent, each.data) == (name, data)] for name in cells}
            is_complete = {name: all(each.status == "finished" for each in rows[name]) for name in rows}
            assert all(is_complete[name] for name in ranking.names)
            assert len({rows[name][1].labels for name in ranking.names}) <= 1
            if "The winner" in spoken[data].answer:
                assert all(is_complete[name] or name in comparison.standings[data].apart for name in rows)
            if not ranking.is_tested:
                assert spoken[data].answer.startswith(("No winner", "Too few seeds"))
                assert not any(set(cell.text) & set("▲▼") for cell in cells.values())
                continue
            check_sentences(spoken[data], ranking, "random", seen)
            if set(ranking.names) == set(other.ranking(data).names):
                pairs = list(itertools.permutations(cells, 2))
                assert [ranking.beats(*pair) for pair in pairs] == [other.ranking(data).beats(*pair) for pair in pairs]
            figures = {
                name: numbers(cell.text)[0] for name, cell in cells.items() if "±" in cell.text and cell.text[0] != "("
            }
            assert set(figures) == set(ranking.names)
            assert {figures[name] for name in cells if cells[name].bold} == {max(figures.values())}
            seen["unranked"] += len(cells) - len(figures)
            for name in set(ranking.names) - {"random"} if "random" in ranking else ():
                sign = ranking.beats(name, "random") - ranking.beats("random", name)
                assert ("▲" in cells[name].text) - ("▼" in cells[name].text) == sign
                cell, reach = column(tests, data)[name], column(labels, data)[name].text
                assert numbers(cell.text)[0] == pytest.approx(figures[name] - figures["random"], abs=0.151)
                assert cell.bold == bool(sign)
                if " to " in cell.text and "no spread" not in cell.text:
                    _, low, high, p = numbers(cell.text)
                    assert ((low > 0) - (high < 0), p < 0.05) == (sign, bool(sign))
                    assert high == 0 or (">" not in reach) == (sign > 0)
        if comparison.overall.is_tested:
            check_sentences(spoken["all 3 sets"], overall := comparison.overall, "random", seen)
            means = {name: each.value for name, each in comparison.interquartile_means.items()}
            assert means.get(comparison.overall_winner, 1) >= max(means.values())
            for one, rival in itertools.permutations(overall.names, 2):
                assert comparison.improvement(one, rival).low <= 0.5 or overall.beats(one, rival)
                seen["improves"] += comparison.improvement(one, rival).low > 0.5
    assert len(seen) == 5
    assert min(seen.values()) >= 5, seen


def test_the_answer_has_the_winner_its_gap_its_interval_and_the_labels_saved():
    # The gaps are 10 ± 1.58 points, and t(4) = 2.776. From 20%, good gains 4 points a label, and needs 30.
    assert said(USUAL) == (
        "The winner is good, at 60.0%. It beats random by +10.0 points (+8.0 to +12.0). Interpolated between rounds, "
        "it reaches the final accuracy of random with 8 labels (7 to 8) in place of 10, which saves 2 (20%)."
    )


def test_an_open_question_gets_the_seeds_that_would_settle_it_and_no_promise():
    close = made_up_results({"random": np.full(5, 0.5), "new": 0.5 + NOISE + NOISE.std(ddof=1) / 2})
    assert "If the true gap is as measured, to tell new from random would take about 29 more seeds." in said(close)
    assert "would take over 1,000 more seeds" in said(made_up_results({"random": 0.5 + NOISE, "new": 0.5 - NOISE}))


def test_rows_that_end_alike_on_every_seed_are_told_so_and_get_no_count_of_seeds():
    assert said(made_up_results({"random": 0.5 + NOISE, "twin": 0.5 + NOISE})) == (
        "No clear winner: random shares the highest mean, 50.0%, but cannot be told from twin. On every seed it ends "
        "exactly as twin does."
    )


def test_many_rows_get_a_short_answer():
    finals = {f"agent{index}": 0.5 - index / 1000 + np.roll(NOISE, index) * (1 + index / 5) for index in range(12)}
    text = said(made_up_results(finals))
    assert text.startswith("No clear winner: agent0 has the highest mean, 50.0%, but cannot be told from agent1 and 10")
    assert "agent2" not in text


def test_a_lead_on_one_set_alone_is_not_the_overall_win():
    results = made_up_results({"random": 0.1 + NOISE, "odd": 0.4 + 1.1 * NOISE})
    for data, level in (("b", 0.5), ("c", 0.6), ("d", 0.9)):
        results += made_up_results({"random": level + NOISE, "odd": level - 0.02 + 1.1 * NOISE}, data)
    [comparison] = group_results(results)
    answer = verdicts.verdicts(comparison)[0].answer
    assert answer.startswith("No clear winner: odd has the highest mean, 58.5%. It beats random by +6.0 points")
    assert "But random has the highest interquartile mean. On b, odd is worse than random." in answer
    assert comparison.mean_ranks() == {"random": 1.25, "odd": 1.75}


@pytest.mark.parametrize(
    ("finals", "words"),
    [
        ([0.9, 0.91, None, 0.9, 0.92], "other: 1 of 5 failed."),
        ([0.99], "other: only 1 seed."),
    ],
)
def test_a_row_that_cannot_be_ranked_is_named_and_keeps_the_question_open(finals, words):
    text = said(USUAL + made_up_results({"other": finals}))
    assert text.startswith("No winner is named while rows are unranked: good has the highest mean of the ranked rows")
    assert words in text


@pytest.mark.parametrize("seeds", [1, 4])
def test_too_few_seeds_give_an_order_and_a_gap_but_no_winner(seeds):
    finals = {"random": 0.19 + NOISE[:seeds], "new": 0.89 + NOISE[:seeds]}
    mean = 90 if seeds == 1 else 89
    assert said(made_up_results(finals)) == (
        f"{verdicts.TOO_FEW_SEEDS} So far, new has the highest mean, {mean}.0%. Its gap to random is +70.0 points."
    )
    [comparison] = group_results(made_up_results(finals) + made_up_results(finals, "b"))
    assert [each.scope for each in verdicts.verdicts(comparison)] == ["all 2 sets"]
    cells = column(tables.accuracy(comparison, "final"), "b")
    assert [(name, cell.bold) for name, cell in cells.items()] == [("new", True), ("random", False)]


def test_copies_of_one_run_name_no_winner():
    copies = said(made_up_results({"random": np.full(20, 0.5), "new": np.full(20, 0.501)}))
    assert "is not tested against random, since neither varies with the seed" in copies


@pytest.mark.parametrize(
    ("finals", "half"),
    [
        ({"random": 0.5 + NOISE, "new": 0.6 + 2 * NOISE}, 1.963),  # 2.776 · 1.58 / √5
        ({"random": 0.5 + NOISE[:3], "new": 0.9 + 2 * NOISE[:3]}, math.nan),  # too few seeds
        ({"random": np.full(9, 0.5), "new": np.full(9, 0.6)}, math.nan),  # copies of one run
        ({"random": 0.5 + NOISE, "new": 0.6 + NOISE}, math.nan),  # the sign test finds nothing in five seeds
    ],
)
def test_a_band_of_gains_excludes_zero_only_where_the_test_finds_a_gap(finals, half):
    [plot] = figures.gains(*group_results(made_up_results(finals)))
    assert plot.panels[0].lines["new"].half[-1] == pytest.approx(half, abs=0.001, nan_ok=True)


def test_an_episode_that_lacks_rounds_counts_as_failed():
    assert "good: 1 of 5 failed." in said(USUAL[:-1])


def test_rows_are_ranked_and_shown_on_the_seeds_that_they_share():
    luck = np.linspace(0.3, 0.9, 9)
    results = made_up_results({"random": luck, "new": luck[:5] + 0.1 + NOISE})
    cells = column(tables.accuracy(*group_results(results), "final"), "a")
    assert [(cell.text[:4], cell.bold) for cell in cells.values()] == [("55.0", True), ("45.0", False)]
    assert "Only the seeds that all ranked rows share are used. random: 5 of 9 seeds." in said(results)
    later = [dataclasses.replace(each, seed=each.seed + 5 * (each.agent == "good")) for each in USUAL]
    assert "no two rows have the same seeds" in said(later)


@pytest.mark.parametrize(
    ("facts", "name", "words"),
    [
        (None, "query_size", "labels 40, not 10"),
        ({"learner": "coop"}, "learner", "learner coop, not residual"),
        ({"backbone": "big"}, "backbone", "backbone big, not b"),
        ({"self_training": True}, "self_training", "self-training on, not off"),
        ({"preset": "paper"}, "preset", "preset paper, not default"),
        ({"pool_share": 0.8}, "pool_share", "pool_share 0.8, not 1"),
        ({"pool_family": "30% junk"}, "pool", "pool 30% junk, not clean"),
        ({"pool_family": "x", "settings": '{"noise_rate": 0.2}'}, "noise", "noise_rate 0.2, not the default"),
        ({"settings": '{"ust": {"per_class": 3}}'}, "ust", "ust.per_class 3, not the default"),
        ({"evaluated_on": "val"}, None, "scored on val, not test"),
        ({"balanced": True}, None, "class-balanced accuracy on, not off"),
    ],
)
def test_a_row_of_another_task_is_ranked_only_where_that_is_the_question(facts, name, words):
    other = made_up_results({"other": 0.9 - NOISE})
    results = USUAL + (changed(other, **facts) if facts else with_more_labels(other))
    unasked = said(results, varies=["descriptions"])
    assert unasked.startswith("The winner of the ranked rows is good")
    assert f"‡: plays another task than random, and is not ranked. other: {words}." in unasked
    if name:
        asked = said(results, varies=[name])
        assert asked.startswith("The winner is other†")
        assert f"as the experiment asks, so a gap is not due to the queries alone. other: {words}." in asked


def test_an_agents_own_settings_are_no_other_task():
    given = json.dumps({"psp": {"gamma": 0}, "hybrid": {"beta": 0}, "sampling": "top_k"})
    assert said(USUAL + made_up_results({"psp": 0.9 - NOISE}, settings=given)).startswith("The winner is psp, at")


def test_areas_over_other_budgets_are_never_ranked():
    [comparison] = group_results(USUAL + with_more_labels(made_up_results({"rich": 0.9 - NOISE})), varies=["budget"])
    assert (comparison.ranking("a").names[0], comparison.ranking("a", "area").names) == ("rich", ["good", "random"])
    assert "Areas are ranked only over the same span of labels." in tables.accuracy(comparison, "area").notes


def test_a_row_of_another_task_is_in_brackets_also_where_nothing_is_ranked():
    results = made_up_results({"random": 0.5 + NOISE}) + with_more_labels(made_up_results({"rich": 0.9 + NOISE}))
    cells = column(tables.accuracy(*group_results(results), "final"), "a")
    assert [cell.text for cell in cells.values()] == ["50.0 ± 2.0", "(90.0 ± 2.0)"]


def test_rows_are_in_order_while_a_set_has_not_begun():
    waiting = changed(made_up_results({"random": [None], "good": [None]}, "b"), status=UNPLAYED)
    assert group_results(USUAL + waiting)[0].ranked_agents == ["good", "random"]


def test_a_bound_is_ranked_only_as_the_baseline():
    bounds = made_up_results({"8-shot": 0.4 - NOISE, "all": 0.9 - NOISE}, is_bound=True)
    results = USUAL + changed([each for each in bounds if each.round], round=0, labels=80)
    assert group_results(results)[0].ranking("a").names == ["good", "random"]
    assert "span of labels" not in " ".join(tables.accuracy(*group_results(results), "area").notes)
    assert group_results(results, baseline="8-shot")[0].ranking("a").names == ["good", "random", "8-shot"]
    assert "8-shot: labels 80, not 10; rounds 0, not 1." in said(results, baseline="8-shot")


@pytest.mark.usefixtures("folder")
def test_an_unfinished_comparison_names_no_winner_until_it_is_finished_or_cut_short():
    settings = {"rounds": 1, "self_training": False}
    experiment = Experiment(
        data=["things.npz"],
        agents=["random", "margin", "herding"],
        learners="residual",
        seeds=7,
        settings=settings,
        overlap_seeds=0,
    )
    run_experiment(experiment, "results", skip=lambda cell, seed: seed >= {"herding": 0}.get(cell.facts["agent"], 5))
    [comparison] = read_sources(Path("results"))[0].comparisons()
    assert [each.answer for each in verdicts.verdicts(comparison)] == ["No winner is named while runs are missing."]
    assert "random, margin: 5 of 7 played. herding: 0 of 7 played." in verdicts.cautions(comparison)[0].text
    printed = compare(f"--agents random,margin --seeds 5 {QUICK}")
    assert "No winner is named while rows are unranked" in printed
    assert "not ranked. herding: 0 of 7 played." in printed


@pytest.mark.usefixtures("folder", "undrawn_figures")
def test_commands_that_add_to_a_folder_say_what_its_report_says():
    Path("rich.toml").write_text(
        "agents = ['random', 'margin']\nseeds = 5\n"
        "variants = [{ name = 'rich', settings.query_size = 16 }, { name = 'same', settings.noise_rate = 0 }]"
    )
    compare(f"rich.toml --agents random,margin,same {QUICK}")
    printed = compare(f"rich.toml --agents rich {QUICK}")
    spoken = printed[printed.index("Final accuracy on") : printed.index("\nFor tests")]
    assert spoken in apl("report")
    assert "is not ranked. rich: labels 16, not 4.\n" in spoken
    assert "add --varies budget" in spoken
    assert "rich†" in compare(f"rich.toml --varies query-size {QUICK}")
    assert read_sources(Path("results"))[0].comparisons()[0].ranking("things").names[0] == "rich"
    assert "Did you mean 'budget'" in apl("report", "--varies", "budgte", fails=True)
    assert "Did you mean 'learner'" in compare("--varies lerner", fails=True)


def test_the_terminal_ranks_the_rows_and_cuts_no_cell_of_many_sets():
    finals = {"random": 0.5 + NOISE, "good": 0.6 + 2 * NOISE}
    [comparison] = group_results([each for data in range(9) for each in made_up_results(finals, f"set-{data}")])
    console = Console(file=io.StringIO(), width=80)
    print_summary(comparison, "", console)
    rows = re.findall(r"^(good|random) +\d.*", printed := console.file.getvalue(), re.MULTILINE)
    assert rows == ["good", "random"] * 2
    assert printed.count("60.0 ± 3.9 ▲") == 9
    assert "▲ and ▼: better and worse than random" in printed


def test_a_small_gap_never_reads_as_zero():
    assert [verdicts.format_points(share) for share in (0.016, -0.0002, 0)] == ["+1.6", "−0.02", "+0.0"]
    assert [verdicts.format_seeds(count) for count in (7, 121, math.inf)] == ["about 7", "about 130", "over 1,000"]
