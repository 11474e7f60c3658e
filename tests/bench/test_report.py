"""The report's page, figures and tables."""

import csv
import io
import shutil
import statistics
import subprocess
import sys
from pathlib import Path

import pytest
from bs4 import BeautifulSoup
from commands import apl, made_up_results, results
from markdown_it import MarkdownIt

from apl_bench.analysis.stats import group_results
from apl_bench.experiment import Quote
from apl_bench.report import published, tables
from apl_bench.results.csv_io import csv_bytes, read_results
from apl_gym.errors import InputError

pytestmark = pytest.mark.usefixtures("folder")
RELEASED = Path(__file__).with_name("released")
ODD = r"_<script>$\x$ & 5% | *a* [b](c) β"


def page(path="results/report/index.html"):
    return BeautifulSoup(Path(path).read_text(encoding="utf-8"), "html.parser")


def rows_of(table):
    return {row.th.text: [cell.text for cell in row.find_all("td")] for row in table.select("tbody tr")}


def texts(table):
    return [[cell.text for cell in row] for group in table.groups for row in group]


def test_a_report_has_every_part_and_needs_no_other_file():
    Path("grid.toml").write_text(
        "data = 'things.npz'\nagents = ['random', 'psp']\nbounds = ['all']\nseeds = 5\n"
        "settings = { learner = 'residual', rounds = 3, noise_rate = 0.2, self_training = 'published', "
        "psp.hidden = 8 }\n"
        "published = { source = 'A paper', backbone = 'RN50', rows = [{ name = 'psp', accuracy.things = 65.66 }] }"
    )
    apl("compare", "grid.toml")
    assert "Only some rows have self-training (psp)" in apl("report", "results")
    report, names = page(), ["curves", "gains", "wins", "balance", "pseudo-labels", "wrong-labels", "rewards", "losses"]
    assert [image["src"][:26] for image in report.find_all("img")] == ["data:image/svg+xml;base64,"] * len(names)
    assert not report.select("script, link, [href]:not([href^='#'])")
    for name in names:
        content = Path(f"results/report/{name}.pdf").read_bytes()
        assert content.startswith(b"%PDF")
        assert b"/Type3" not in content
    written = {path.stem for path in Path("results/report").glob("*.tex")}
    assert written == {"accuracy", "tests", "published", "area", "labels", "overlap", "overlap-by-round", "time"}
    finals = [100 * float(row["accuracy"]) for row in results(agent="random", round="3")]
    cell = f"{statistics.mean(finals):.1f} ± {2.776445 * statistics.stdev(finals) / 5**0.5:.1f}"
    assert rows_of(report.table)["random"] == [cell]
    assert cell in Path("results/report/accuracy.md").read_text(encoding="utf-8")
    assert cell.replace("±", r"$\pm$") in Path("results/report/accuracy.tex").read_text(encoding="utf-8")
    assert "65.66 [BST]" in report.text
    assert {"torch", "code", "set things"} <= rows_of(report.find_all("table")[-1]).keys()


def test_a_released_folder_opens_whole_and_without_torch():
    shutil.copytree(RELEASED, "results")
    code = "import sys; from apl_app.cli import app; app(['report'], standalone_mode=False); print(*sys.modules)"
    assert "torch" not in subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert [heading.text for heading in page().find_all("h2")] == ["results.csv", "results-1.csv"]
    for part, (file, agent, last) in enumerate([("results", "psp", "3"), ("results-1", "entropy", "2")], 1):
        finals = [100 * float(row["accuracy"]) for row in results(RELEASED / f"{file}.csv", agent=agent, round=last)]
        table = page().find(id=f"part-{part}").find_next("table")
        [cell] = next(cells for name, cells in rows_of(table).items() if name.startswith(agent))
        assert cell.startswith(f"{statistics.mean(finals):.1f} ± ")


def test_names_stay_text_and_a_failure_is_shown():
    finals = {"random": [0.5, 0.6], ODD: [0.7, 0.8], "=broken": [0.9, None]}
    Path("odd.csv").write_bytes(csv_bytes(made_up_results(finals, data="$a^$"), header=True))
    Path("report").mkdir()
    for name in ("report/2-accuracy.tex", "report/my-notes.md", "outside.md"):
        Path(name).touch()
    Path("report/index.html").write_text("<code>2-accuracy.md, 2-accuracy.tex, ../outside.md</code></figcaption>")
    assert "No winner is named" in apl("report", "odd.csv")
    assert not Path("report/2-accuracy.tex").exists()  # an earlier report's
    assert Path("report/my-notes.md").exists()
    assert Path("outside.md").exists()
    report = page("report/index.html")
    expected = {"random": ["55.0 ± 63.5"], ODD: ["75.0 ± 63.5"], "=broken": ["1 of 2 failed"]}
    assert rows_of(report.table) == {"=broken": ["$a^$", "1", "<i>oops"]}
    assert rows_of(report.find_all("table")[1]) == expected
    assert not report.select("script, i, b")
    markdown = MarkdownIt("commonmark").enable("table").render(Path("report/accuracy.md").read_text(encoding="utf-8"))
    shown = [[cell.text for cell in row("td")] for row in BeautifulSoup(markdown, "html.parser").select("tbody tr")]
    assert shown == [[name, *cells] for name, cells in expected.items()]
    escaped = r"\_\textless{}script\textgreater{}\$\textbackslash{}x\$ \& 5\% \textbar{} {*}a{*} {[}b{]}(c) $\beta$"
    assert escaped in Path("report/accuracy.tex").read_text(encoding="utf-8")
    assert "Did you mean 'random'" in apl("report", "odd.csv", "--baseline", "randon", fails=True)


def test_a_table_marks_findings_and_counts_uneven_seeds():
    luck = [0.50, 0.52, 0.54, 0.56, 0.58]
    finals = {"random": luck, "poor": [0.3, 0.31, 0.3, 0.32, 0.3], "good": [0.8, 0.81, 0.8, 0.82, 0.8], "slow": [0.9]}
    [comparison] = group_results(made_up_results(finals))
    assert tables.to_markdown(tables.accuracy(comparison, "final")).splitlines()[4:8] == [
        "| slow | 90.0 | 1 |",
        "| good | **80.6 ± 1.1 ▲** | 5 |",
        "| random | 54.0 ± 3.9 | 5 |",
        "| poor | 30.6 ± 1.1 ▼ | 5 |",
    ]
    assert dict(texts(tables.labels_needed(comparison)))["poor"] == ">10"


@pytest.mark.parametrize(
    ("ours", "marks"),
    [
        ({}, ""),
        ({"backbone": "google/siglip"}, " [B]"),
        ({"split": "published; subset"}, " [S]"),
        ({"data": "dtd-72px"}, " [S]"),
        ({"evaluated_on": "val", "schedule": "fast"}, " [ST]"),
    ],
)
def test_a_published_figure_is_marked_where_ours_is_made_otherwise(ours, marks):
    as_published = {"data": "dtd", "backbone": "ViT-B-32:openai", "split": "published", "schedule": "paper"}
    [comparison] = group_results(made_up_results({"PSP": [0.6]}, **as_published | ours))
    origin = {"backbone": "ViT-B/32", "split": "published", "schedule": "paper"}
    quotes = [
        Quote(name="PSP", accuracy={"dtd": 65.66}, spread={"dtd": 0.88}, by_round={"dtd": {"accuracy": [9]}}, **origin),
        Quote(name="XPL", accuracy={"dtd": 62.29}, **origin),
        Quote(name="PSP", accuracy={"dtd": 1}, when={"backbone": "RN50"}),
    ]
    final, by_round = published.tables(comparison, published.quotes_for(quotes, {"backbone": "ViT-B/32"}))
    assert texts(final) == [["PSP", "60.0", f"65.66 ± 0.88{marks}"], ["XPL (quoted only)", "–", f"62.29{marks}"]]
    assert [row[1] for row in texts(by_round)] == ["60.0", "9.0"]


def test_a_published_figure_stands_only_at_its_value_of_a_finer_setting():
    quotes = [Quote(name="PSP", when={"hybrid": {"beta": beta}}) for beta in (0.5, 0.7)]
    assert published.quotes_for(quotes, {"hybrid.beta": 0.7}) == quotes[1:]


def test_results_that_a_spreadsheet_saved_read_the_same():
    rows = list(csv.reader(io.StringIO((RELEASED / "results.csv").read_text())))
    cells = [[cell.upper() if cell in ("True", "False") else cell.replace(".", ",") for cell in row] for row in rows]
    with Path("saved.csv").open("w", encoding="utf-8-sig", newline="") as file:
        csv.writer(file, delimiter=";").writerows([["My results"], *cells, [""] * 19])
    assert read_results(Path("saved.csv")) == read_results(RELEASED / "results.csv")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("a,b\n1,2\n", "needs the columns"),
        ("{header}\na,x,0,0,0,61.5\n", "line 2 .* not a share"),
        ("{header}\na,x,0,0,0,\n", "accuracy is empty"),
        ("{header}\na,x,0,0,0,0,5\n", "7 cells"),
        ("{header}\na,x,one,0,0,0.5\n", "seed is 'one'"),
        ("{header}\na,x,0,0,3.5,0.5\n", "labels is '3.5'"),
        ("{header},format_version\na,x,0,0,0,0.5,3\n", "format version 3"),
        ("{header}\na,x,0,0,0,0.5\na,x,0,0,0,0.6\n", "two results for x on a"),
    ],
)
def test_a_wrong_results_file_is_explained(content, message):
    Path("wrong.csv").write_text(content.format(header="data,agent,seed,round,labels,accuracy"))
    with pytest.raises(InputError, match=message):
        group_results(read_results(Path("wrong.csv")))


def test_a_folder_without_results_is_explained():
    assert "There is no results.csv in nowhere" in apl("report", "nowhere", fails=True)
