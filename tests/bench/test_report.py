"""What a report holds: its parts, its captions, and the names of its files."""

import json
import re
import shutil
import statistics
import subprocess
import sys
from pathlib import Path

import pytest
from bs4 import BeautifulSoup
from commands import apl, compare, made_up_results, results
from markdown_it import MarkdownIt

from apl_bench.analysis.comparison import group_results
from apl_bench.report import figures, tables
from apl_bench.report.markdown import to_markdown
from apl_bench.results.csv_io import csv_bytes

pytestmark = pytest.mark.usefixtures("folder", "undrawn_figures")
RELEASED = Path(__file__).with_name("released")
ODD = r"_<script>$\x$ & 5% | *a* [b](c) β"
QUICK = "--seeds 1 --overlap-seeds 0 --self-training off"
LUCK = [0.50, 0.52, 0.54, 0.56, 0.58]


def page(path="results/report/index.html"):
    return BeautifulSoup(Path(path).read_text(encoding="utf-8"), "html.parser")


def written(pattern, out="results/report"):
    return {path.name: path.read_text(encoding="utf-8") for path in Path(out).glob(pattern)}


def rows_of(table):
    return {row.th.text: [cell.text for cell in row.find_all("td")] for row in table.select("tbody tr")}


def texts(table):
    return {row[0].text: [cell.text for cell in row[1:]] for group in table.groups for row in group}


def report_on(rows, name="mine.csv"):
    Path(name).write_bytes(csv_bytes(rows, header=True))
    return apl("report", name)


def test_a_report_has_every_part_and_each_caption_stands_alone():
    Path("grid.toml").write_text(
        "data = 'things.npz'\nagents = ['random', 'psp']\nbounds = ['all']\nseeds = 5\n"
        "settings = { learner = 'residual', rounds = 3, noise_rate = 0.2, self_training = 'published', "
        "psp.hidden = 8, pool_share = 1 }\n"
        "published = { source = 'A paper', backbone = 'RN50', rows = [{ name = 'psp', accuracy.things = 65.66 }] }"
    )
    apl("compare", "grid.toml")
    apl("report", "results", "--agents", "random,psp")
    report, floats = page(), written("*.tex")
    plots = {"curves", "gains", "wins", "balance", "pseudo-labels", "wrong-labels", "rewards", "losses"}
    assert {name.partition("_")[0] for name in written("*.pdf")} == plots
    others = {"accuracy", "tests", "seeds", "published", "area", "labels", "overlap", "overlap-by-round", "time"}
    assert {name.partition("_")[0] for name in floats} == plots | others
    assert {name for code in report("code") for name in code.text.split(", ")} == written("*_*").keys()
    assert report.h1.find_next("p", class_="caution").find_previous("dd").text.startswith("No clear winner")

    for name, text in floats.items():
        [caption] = re.findall(r"\\caption\[.*?\]\{(.*)\}", text)
        conditions = ["Learner: residual", "Backbone: unknown", "12 labels. Rounds: 3", r"20\% wrong", "5 seeds"]
        for part in [*conditions, "Data: things", "self-training on, not off", "The report leaves out 1"]:
            assert part in caption, name
        assert not re.search(r"-\{\}-\w|apl |noise: none", caption)
        assert f":{name.removesuffix('.tex')}}}" in text

    finals = [100 * float(row["accuracy"]) for row in results(agent="random", round="3")]
    cell = f"{statistics.mean(finals):.1f} ± {2.776445 * statistics.stdev(finals) / 5**0.5:.1f}"
    assert rows_of(report.table)["random"] == [cell]
    assert cell in written("accuracy_*.md").popitem()[1]
    assert cell.replace("±", r"$\pm$") in written("accuracy_*.tex").popitem()[1]
    [curve] = json.loads(report.select_one(".plot")["data-plot"])["panels"]
    assert dict(curve["lines"])["random"]["y"][-1] == pytest.approx(statistics.mean(finals))
    assert {"torch", "code", "set things"} <= rows_of(report.find_all("table")[-1]).keys()


def test_a_name_stays_with_its_table_whatever_else_is_played():
    def play(flags):
        compare(f"--agents random --rounds 1 {QUICK} {flags}")
        apl("report")
        return written("accuracy_*.tex")

    seen = play("--noise-rate 0.2")
    [first] = seen
    assert re.fullmatch(r"accuracy_residual_noise-rate-0p2_rounds-1_self-training-off_[\da-f]{6}\.tex", first)
    for flags in ("--noise-rate 0.4", "--noise-rate 0.2 --rounds 2", "--noise-rate 0.2 --learner transductive"):
        now = play(flags)
        assert len(now) == len(seen) + 1
        assert now.items() >= seen.items()
        seen = now

    grown = play("--noise-rate 0.2 --agents margin,random --seeds 2")
    assert [name for name in grown if grown[name] != seen[name]] == [first]
    assert "margin" in grown[first]

    Path("grid.toml").write_text(
        "data = 'things.npz'\nagents = 'random'\nseeds = 1\noverlap_seeds = 0\ngrid.noise_rate = [0.4, 0.2]\n"
        "settings = { learner = 'residual', rounds = 1, self_training = false }"
    )
    apl("compare", "grid.toml", "--out", "elsewhere")
    apl("report", "elsewhere")
    assert written("accuracy_*.tex", "elsewhere/report").keys() == {name for name in seen if "0p4" in name} | {first}


def test_an_edited_agent_gets_new_names_and_the_earlier_table_keeps_its_own():
    agent = "import apl_agents\nclass Mine(apl_agents.Agent):\n    def weights(self, state):\n        return {}\n"

    def play(weights, **outcome):
        Path("mine.py").write_text(agent.format(weights))
        sys.modules.pop("mine", None)
        compare(f"--agents random,mine:Mine --rounds 1 {QUICK}", **outcome)
        return apl("report")

    play("1 / 0", fails=True)
    [first] = written("accuracy_*.md")
    assert "stay with earlier runs" not in play("state.probabilities[:, 0]")  # it only mends the failed runs
    table = written("accuracy_*.md")[first]
    assert f"*_{first.removeprefix('accuracy_').removesuffix('.md')} stay with earlier" in play(
        "state.probabilities[:, 1]"
    )
    both = written("accuracy_*.md")
    assert both.pop(first).startswith(table.rstrip())  # a caution on the other code follows
    apl("report", "results/results.csv")
    assert written("accuracy_*.md") == both


def test_conditions_that_read_alike_get_names_that_any_system_takes():
    conditions = [
        "template=A {}",
        "template=a {}",
        "template=猫 {}",
        "template=犬 {}",
        r"noise=C:\a b\x.csv",
        "x=" + "y" * 300,
    ]
    report_on([row for each in conditions for row in made_up_results({"random": [0.5]}, condition=each)])
    names = written("accuracy_*.tex", "report")
    assert len(names) == len(conditions)
    assert all(re.fullmatch(r"[a-z\d_-]{,100}\.tex", name) for name in names)
    report_on(made_up_results({"random": [0.5]}, condition=conditions[1]))
    assert written("accuracy_*.tex", "report").items() < names.items()


def test_a_released_folder_opens_whole_and_without_torch():
    shutil.copytree(RELEASED, "results")
    code = (
        "import sys, matplotlib.figure; matplotlib.figure.Figure.savefig = lambda *_, **__: 0;"
        "from apl_app.cli import app; app(['report'], standalone_mode=False); print(*sys.modules)"
    )
    assert "torch" not in subprocess.check_output([sys.executable, "-c", code], text=True).split()
    report = page()
    assert [heading.text for heading in report("h2")] == ["results.csv", "results-1.csv"]
    for part, (file, agent, last) in enumerate([("results", "psp", "3"), ("results-1", "entropy", "2")], 1):
        finals = [100 * float(row["accuracy"]) for row in results(RELEASED / f"{file}.csv", agent=agent, round=last)]
        table = report.find(id=f"part-{part}").find_next("table")
        [cell] = next(cells for name, cells in rows_of(table).items() if name.startswith(agent))
        assert cell.lstrip("(").startswith(f"{statistics.mean(finals):.1f} ± ")


def test_names_stay_text_and_a_failure_is_shown():
    finals = {"random": [0.5, 0.6], ODD: [0.7, 0.8], "=broken": [0.9, None]}
    assert "So far" in report_on(made_up_results(finals, data="$a^$"))
    report = page("report/index.html")
    expected = {ODD: ["75.0 ± 63.5"], "random": ["55.0 ± 63.5"], "=broken": ["1 of 2 failed"]}
    assert rows_of(report.table) == {"=broken": ["$a^$", "1", "<i>oops"]}
    assert rows_of(report.find_all("table")[1]) == expected
    assert all("±" in each.text for each in report.select("section script, i, b"))  # only the highest means are bold
    markdown = MarkdownIt("commonmark").enable("table").render(written("accuracy_*.md", "report").popitem()[1])
    shown = [[cell.text for cell in row("td")] for row in BeautifulSoup(markdown, "html.parser").select("tbody tr")]
    assert shown == [[name, *cells] for name, cells in expected.items()]
    assert "Did you mean 'random'" in apl("report", "mine.csv", "--baseline", "randon", fails=True)


def test_a_table_marks_findings_and_counts_uneven_seeds():
    finals = {"random": LUCK, "poor": [0.3, 0.31, 0.3, 0.32, 0.3], "good": [0.8, 0.81, 0.8, 0.82, 0.8], "slow": [0.9]}
    [comparison] = group_results(made_up_results(finals))
    assert to_markdown(tables.accuracy(comparison, "final")).splitlines()[4:8] == [
        "| good | **80.6 ± 1.1 ▲** | 5 |",
        "| random | 54.0 ± 3.9 | 5 |",
        "| poor | 30.6 ± 1.1 ▼ | 5 |",
        "| slow | (90.0) | 1 |",
    ]
    assert texts(tables.labels_needed(comparison))["poor"] == [">10"]
    assert not [*tables.more_seeds(comparison), *tables.aggregates(comparison), *figures.intervals(comparison)]


def test_the_aggregates_and_the_seeds_to_come_are_shown():
    finals = {"random": LUCK, "good": [0.8, 0.81, 0.8, 0.82, 0.8], "close": [0.53, 0.51, 0.56, 0.55, 0.59]}
    [comparison] = group_results([*made_up_results(finals, "a"), *made_up_results(finals, "b")])
    [table], [plot], [seeds] = (
        tables.aggregates(comparison),
        figures.intervals(comparison),
        tables.more_seeds(comparison),
    )
    mean, gap, interquartile, improvement = texts(table)["good"]
    assert (mean, improvement) == ("80.6 ± 1.1", "100 (100 to 100)")
    assert re.fullmatch(r"\+26\.6 \(\+.* to \+.*\) ▲", gap)
    assert interquartile.startswith("80.3 (")  # the middle six of ten: four of 80 and two of 81
    assert [panel.intervals["good"].value for panel in plot.panels] == pytest.approx([482 / 6, 100])
    assert texts(seeds).keys() == {"close"}
    assert all(re.fullmatch(r"about \d+", cell) for cell in texts(seeds)["close"])


@pytest.mark.parametrize("seeds", [1, 3, 5])
def test_a_caption_describes_only_the_intervals_that_are_there(seeds):
    finals = {"random": LUCK[:seeds], "good": [0.8, 0.81, 0.8, 0.82, 0.8][:seeds]}
    [comparison] = group_results([*made_up_results(finals, "a"), *made_up_results(finals, "b")])
    exhibits = (*tables.aggregates(comparison), *figures.curves(comparison), *figures.gains(comparison))
    aggregates, curves, gains = (" ".join(each.notes) for each in exhibits)
    assert ["±" in aggregates, "band" in curves] == [seeds > 1] * 2
    assert ["bootstrap" in aggregates, "band" in gains, "Holm" in gains] == [seeds >= 5] * 3
    assert "above those of random" in aggregates


def test_a_caption_says_why_nothing_is_set_against_a_baseline_that_failed():
    finals = {"random": [*LUCK[:4], None], "good": LUCK[::-1], "poor": LUCK}
    [comparison] = group_results([*made_up_results(finals, "a"), *made_up_results(finals, "b")])
    for table in (*tables.differences(comparison), tables.labels_needed(comparison), *tables.aggregates(comparison)):
        assert re.search("–: .*random is not ranked", table.notes[-1])
    assert "probability" not in " ".join(next(figures.intervals(comparison)).notes)


def test_a_caption_names_the_rows_without_queries_and_the_conditions_that_they_lack():
    bound = made_up_results({"all": [0.9]}, is_bound=True, learner="upl")[:1]
    [comparison] = group_results(made_up_results({"random": [0.5], "good": [0.6]}, self_training=True) + bound)
    for each in (tables.accuracy(comparison, "final"), tables.episode_times(comparison), *figures.curves(comparison)):
        assert each.notes[-1] == (
            "all: no queries, so neither a budget nor a rank; learner upl, not residual; self-training off, not on."
        )
