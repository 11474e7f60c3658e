"""Published figures beside ours, with all that differs between the two setups."""

import dataclasses
from pathlib import Path

import pytest
from commands import compare, made_up_results

from apl_bench.analysis import protocol, tasks
from apl_bench.analysis.comparison import group_results
from apl_bench.analysis.sources import read_sources
from apl_bench.experiment import Quote, read_experiment, shipped_experiments
from apl_bench.report import published
from apl_bench.runner.grid import all_quotes, expand
from apl_bench.runner.identity import as_json
from apl_gym.envs.keywords import resolve_settings

ORIGIN = {"backbone": "ViT-B/32", "split": "published", "schedule": "paper"}


def texts(table):
    return [[cell.text for cell in row] for group in table.groups for row in group]


@pytest.mark.parametrize(
    ("ours", "marks"),
    [
        ({}, ""),
        ({"backbone": "google/siglip"}, " [B]"),
        ({"split": "published; subset"}, " [S]"),
        ({"data": "dtd-72px"}, " [S]"),
        ({"evaluated_on": "val", "schedule": "fast"}, " [ST]"),
        ({"pool_family": "25% wrong answers"}, ""),
        ({"pool_share": 0.8}, " [S]"),
        ({"pool_family": "30% junk"}, " [S]"),
    ],
)
def test_a_published_figure_is_marked_where_ours_is_made_otherwise(ours, marks):
    as_published = {"data": "dtd", "backbone": "ViT-B-32:openai", "split": "published", "schedule": "paper"}
    [comparison] = group_results(made_up_results({"PSP": [0.6]}, **as_published | ours))
    quotes = [
        Quote(name="PSP", accuracy={"dtd": 65.66}, spread={"dtd": 0.88}, by_round={"dtd": {"accuracy": [9]}}, **ORIGIN),
        Quote(name="XPL", accuracy={"dtd": 62.29}, **ORIGIN),
        Quote(name="PSP", accuracy={"dtd": 1}, when={"backbone": "RN50"}),
    ]
    final, by_round = published.tables(comparison, published.quotes_for(quotes, {"backbone": "ViT-B/32"}))
    assert texts(final) == [["PSP", "60.0", f"65.66 ± 0.88{marks}"], ["XPL (quoted only)", "–", f"62.29{marks}"]]
    assert [row[1] for row in texts(by_round)] == ["60.0", "9.0"]
    assert "The source's setup is known only in part, so more may differ than is marked." in final.notes


def test_a_published_figure_stands_only_at_its_value_of_a_finer_setting():
    quotes = [Quote(name="PSP", when={"hybrid": {"beta": beta}}) for beta in (0.5, 0.7)]
    assert published.quotes_for(quotes, {"hybrid.beta": 0.7}) == quotes[1:]


@pytest.mark.usefixtures("folder")
def test_flags_that_depart_from_the_paper_are_listed():
    flags = "--agents PSP --seeds 1 --overlap-seeds 0 --noise-rate 0.1 --set psp.hidden=8 --set psp.updates_per_round=0"
    Path("things.npz").rename("dtd-small.npz")
    compare(f"psp-table2 --data dtd-small.npz --rounds 1 --set residual.schedule=fast {flags}")
    [source] = read_sources(Path("results"))
    [table] = published.tables(*source.comparisons(), source.manifest.quotes)
    assert {row[0]: row[2] for row in texts(table)}["PSP"].endswith("[BSTDVULQNO]")
    notes = " ".join(table.notes)
    for words in (
        "D, descriptions: none here, and PCB's, by GPT-3 there.",
        "ust.per_class is 16 here, and no stated cap there",
        "L, learner: residual here, and coop there.",
        "Q, budget: rounds is 1 here, and 8 there.",
        "noise_rate is 0.1 here, and none there",
        "agent.hidden is 8 here, and as published there",
        "first layer of low rank",
    ):
        assert words in notes
    assert "agree" not in notes
    assert "only in part" not in notes


@pytest.mark.parametrize("name", shipped_experiments())
def test_a_shipped_experiment_ranks_all_its_rows_and_lists_its_departures(name):
    experiment = read_experiment(name)
    rows = expand(experiment)
    results, settings = [], {}
    for row in (row for row in rows if row.condition is rows[0].condition):
        env = resolve_settings(**row.keywords)
        facts = {"learner": env.learner, "self_training": env.self_training, "schedule": env.prompt.schedule}
        facts |= {"preset": env.preset, "is_bound": env.rounds == 0, "settings": row.settings_column, "setup": row.name}
        made = made_up_results({row.name: [0.5]}, **facts)
        labels = env.rounds * (env.query_size or 10) + 10 * (env.shots != 0)
        results += [dataclasses.replace(each, labels=labels * bool(each.round or not env.rounds)) for each in made]
        settings[row.name] = tasks.dotted(as_json(env) | {"views": 5, "agent": row.agent_settings})
    [comparison] = group_results(results, experiment.baseline, experiment.varies, settings)
    assert not comparison.standings["a"].apart
    for quote in published.quotes_for(all_quotes(experiment), rows[0].condition.values):
        if runs := comparison.runs.get((quote.name, "a")):
            ours = runs.settings
            expected = {"descriptions"} if ours["descriptions"] else set()
            expected |= {"views", "ust.per_class"} if ours["self_training"] else set()
            expected |= {"train_views"} if ours["shots"] != 0 or ours["learner"].startswith("upl") else set()
            assert {each.name for each in protocol.of_the_settings(quote, runs)} == expected, quote.name
