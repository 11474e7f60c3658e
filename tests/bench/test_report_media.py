"""A crowded report with awkward names, as a paper and a browser show it."""

import dataclasses
import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
from commands import apl, made_up_results
from matplotlib.backends.backend_pdf import PdfPages
from matplotlib.text import Text
from playwright.sync_api import expect

from apl_bench.analysis.comparison import group_results
from apl_bench.report import captions, figures, latex, pdf, tables
from apl_bench.results.csv_io import csv_bytes

pytestmark = [pytest.mark.usefixtures("folder"), pytest.mark.filterwarnings("ignore:Glyph")]
TAG = "<a href='x'>&amp;%{y}</a>"
AGENTS = [
    *("random", "entropy", "entropy_pcb", "10", "2", "psp", "W" * 40, "猫 ü ą «ж» β", '--x, "q" #1 ~^{}'),
    *(r"_</script>$\x$ & 5% | *a* [b]", "my_package.strategies.long_module:UncertaintyWeightedHerding", TAG),
]
SETS = ["$a^$_b", "a rather long name of a data set that someone typed in full", *(f"set-{n}" for n in range(9))]


def crowd(sets):
    rng = np.random.default_rng(0)
    finals = ({name: 0.5 + 0.02 * n + rng.normal(0, 0.003, 5) for n, name in enumerate(AGENTS)} for _ in sets)
    facts = {"backbone": "models/" + "x" * 50, "test_copies": 3}
    return [row for data, own in zip(sets, finals, strict=True) for row in made_up_results(own, data, **facts)]


@pytest.fixture(scope="module")
def plots():
    """Each kind of figure, with its PDF and its pages as they were laid out."""
    [comparison], drawn, save = group_results(crowd(SETS[:2])), {}, PdfPages.savefig
    with pytest.MonkeyPatch.context() as patch:
        for plot in (*figures.curves(comparison), *figures.intervals(comparison), *figures.wins(comparison)):
            pages = []
            patch.setattr(PdfPages, "savefig", lambda file, page, pages=pages: pages.append(page) or save(file, page))
            plot = dataclasses.replace(plot, notes=[*plot.notes, *captions.shared_notes(comparison)])
            drawn[plot.name] = plot, pdf.draw(plot), pages
    return drawn


def test_figures_fit_a_column_or_a_page_whole_and_in_legible_type(plots):
    for _, drawn, pages in plots.values():
        assert drawn.width in (3.25, 6.75)
        assert b"/FontFile2" in drawn.content
        assert b"/Type3" not in drawn.content
        for page in pages:
            ink, (width, height) = page.get_tightbbox(), page.get_size_inches()
            assert min(ink.x0, ink.y0, width - ink.x1, height - ink.y1) > -0.005
            assert min(text.get_fontsize() for text in page.findobj(Text)) >= 7


def test_twelve_curves_are_spread_over_panels_and_differ_in_more_than_colour(plots):
    plot, _, [page] = plots["curves"]
    assert len({(look.marker, look.dash, look.is_hollow) for look in plot.looks.values()}) == len(AGENTS)
    assert [len(axes.lines) for axes in page.axes] == [5, 5, 5, 5, 4, 4]  # each with the baseline
    assert len({axes.get_ylim() for axes in page.axes}) == 2


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="there is no `pdflatex` on the PATH")
def test_a_two_column_paper_takes_every_float_as_it_is(plots):
    Path("report").mkdir()
    floats = {}
    for name, (plot, drawn, _) in plots.items():
        Path(f"report/{name}_x.pdf").write_bytes(drawn.content)
        floats[name] = latex.figure_floats(plot, f"{name}_x", drawn.width, drawn.heights)
    [narrow], [wide] = group_results(crowd(SETS[:1])), group_results(crowd(SETS))
    for comparison, table in [(narrow, tables.accuracy(narrow, "final")), (wide, *tables.differences(wide))]:
        table = dataclasses.replace(table, notes=[*table.notes, *captions.shared_notes(comparison)])
        floats[table.name] = latex.table_floats(table, f"{table.name}_x")
    for name, text in floats.items():
        Path(f"report/{name}_x.tex").write_text(text, encoding="utf-8")
    Path("paper.tex").write_text(
        r"\documentclass[twocolumn]{article}\usepackage{booktabs,graphicx}"
        r"\textwidth=6.75in \columnsep=0.25in \textheight=9in"
        r"\let\resize\resizebox\renewcommand\resizebox[3]{\sbox0{#3}\typeout{TABLE \the\wd0 \space IN \the\linewidth}"
        r"\resize{#1}{#2}{#3}}\begin{document}"
        + "".join(rf"Text. \input{{report/{name}_x}}" for name in floats)
        + r"\end{document}"
    )
    run = subprocess.run(["pdflatex", "-interaction=nonstopmode", "-draftmode", "paper"], capture_output=True)
    log = run.stdout.decode(errors="replace")
    assert run.returncode == 0, log
    assert not re.search("Overfull|too large", log), log
    widths = np.array(re.findall(r"TABLE ([\d.]+)pt *IN ([\d.]+)pt", log), float)
    assert len(widths) > 3
    assert (widths[:, 1] / widths[:, 0]).min() > 0.85  # the type is hardly shrunk
    assert floats["tests"].count("p ") >= len(SETS) * (len(AGENTS) - 1)
    assert r"\_\textless{}/script\textgreater{}\$\textbackslash{}x\$ \& 5\% \textbar{}" in floats["accuracy"]


@pytest.mark.usefixtures("undrawn_figures")
def test_a_phone_shows_all_and_its_reader_picks_agents_and_reads_values(browser):
    rows = crowd(SETS[:3])
    Path("crowd.csv").write_bytes(csv_bytes(rows, header=True))
    apl("report", "crowd.csv")
    with browser.new_context(viewport={"width": 375, "height": 700}, offline=True) as context:
        page, faults, address = context.new_page(), [], Path("report/index.html").resolve().as_uri()
        page.on("pageerror", lambda error: faults.append(error))
        page.on("console", lambda message: faults.append(message.text))
        page.on("request", lambda request: request.url != address and faults.append(request.url))
        page.goto(address)
        cut_off = "[...document.querySelectorAll('html, .scroll')].filter(e => e.scrollWidth > e.clientWidth).length"
        assert page.evaluate(cut_off) == 0
        headings = page.locator("figure").first.locator("thead th:visible").all_text_contents()
        assert list(filter(None, headings)) == [*SETS[:3], "mean rank"]

        curves = page.locator("figure", has_text="Test accuracy in %, against")
        curves.get_by_role("button", name="None").click()
        for name in ("random", TAG):
            curves.get_by_label(name, exact=True).check()
        (panel := curves.get_by_role("img", name=SETS[0])).scroll_into_view_if_needed()
        expect(panel.locator(".scatterlayer .trace")).to_have_count(4, timeout=60_000)  # two lines and their bands
        panel.hover(position={"x": 300, "y": 100})
        finals = {
            name: 100
            * np.mean([row.accuracy for row in rows if (row.agent, row.data, row.round) == (name, SETS[0], 1)])
            for name in (TAG, "random")
        }
        for start, final in zip(("<a href='x'", "random"), finals.values(), strict=True):
            line = panel.locator(".hoverlayer .legendtext", has_text=start)
            expect(line).to_contain_text(f"{final:.1f} ± ", timeout=60_000)
        assert not panel.locator("a").count()
        rewards = page.locator("figure", has_text="The reward of each round").get_by_role("img", name=SETS[0])
        rewards.scroll_into_view_if_needed()
        expect(rewards.locator(".xtick")).to_have_text(["0", "1", "2"], timeout=20_000)
    assert faults == []
