"""Runs of an earlier revision of the built-in methods are kept and shown, and never reused."""

import shutil
from pathlib import Path

import pytest
from commands import apl, results

from apl_bench.analysis.sources import read_sources
from apl_bench.runner import planning

EARLIER = Path(__file__).with_name("revision-1")  # written by revision 1, with these two commands
COMPARE = "compare --data demo --learner residual --agents random --seeds 2 --rounds 1 --self-training on"
NOISE = "noise --noise pair --noise-rate 0.25 --shots 2 --training plain --seeds 1"


@pytest.fixture(autouse=True)
def earlier_folder(folder):
    shutil.copytree(EARLIER, "results")


def test_the_same_command_plays_afresh_and_keeps_the_earlier_runs(played):
    assert "the earlier one is now results/results-1.csv" in apl(*COMPARE.split())
    assert played == [("random", 0), ("random", 1)]
    for path in (EARLIER / "results.csv", EARLIER / "results.json", *EARLIER.glob("runs/*/*")):
        kept = Path("results", str(path.relative_to(EARLIER)).replace("results.", "results-1."))
        assert kept.read_bytes() == path.read_bytes()
    shown = [(source.manifest.revision, len(source.results)) for source in read_sources(Path("results"))]
    assert shown == [(planning.REVISION, 4), (1, 4)]
    assert "2 of 2 runs came out the same" in apl("replay")


def test_the_next_revision_neither_joins_a_table_nor_reuses_a_run(played, monkeypatch):
    apl(*COMPARE.split())
    monkeypatch.setattr(planning, "REVISION", planning.REVISION + 1)
    apl(*COMPARE.replace("random", "entropy").split())
    assert {row["agent"] for row in results()} == {"entropy"}
    apl(*COMPARE.split())
    assert played.count(("random", 0)) == 2


@pytest.mark.usefixtures("undrawn_figures")
def test_an_earlier_folder_is_reported_whole():
    apl("report")
    page = Path("results/report/index.html").read_text(encoding="utf-8")
    assert "76.3" in page
    assert "revision of the methods" in page


def test_a_replay_names_the_earlier_revision():
    assert "played by an earlier revision of the built-in methods (1;" in apl("replay", fails=True)


def test_a_noise_study_runs_afresh_and_keeps_the_earlier_rows():
    assert "1 runs to do" in apl(*NOISE.split())
    old, new = results("results/noise.csv")
    assert [old] == results(EARLIER / "noise.csv")
    assert old["setup"] != new["setup"]
