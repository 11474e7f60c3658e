"""No command replaces what it cannot make again."""

import dataclasses
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from commands import apl, compare, results
from support import made_up_bank

from apl_bench.report.output import write_output
from apl_gym.bank.npz import save_bank

pytestmark = pytest.mark.usefixtures("folder")
QUICK = "--rounds 1 --overlap-seeds 0"


def edit_a_cell():
    own = Path("results/results.csv")
    own.write_bytes(own.read_bytes().replace(b",finished,,", b",finished,my note,", 1))


@pytest.mark.parametrize(
    "damage",
    [
        lambda: shutil.rmtree("results/runs"),
        lambda: next(Path("results").glob("runs/*/seed-1.json")).unlink(),
        lambda: next(Path("results").glob("runs/*/seed-1.json")).write_text("{"),
        lambda: Path("results/results.json").unlink(),
        edit_a_cell,
    ],
)
def test_rows_that_the_records_would_not_give_are_kept(damage):
    compare(f"--agents random --seeds 2 {QUICK}")
    damage()
    before = {path.suffix: path.read_bytes() for path in Path("results").glob("results.*")}
    assert "the earlier one is now results/results-1.csv" in compare(f"--agents margin --seeds 1 {QUICK}")
    assert {path.suffix: path.read_bytes() for path in Path("results").glob("results-1.*")} == before
    compare(f"--agents margin --seeds 2 {QUICK}")
    assert not Path("results/results-2.csv").exists()


def test_rows_are_kept_whose_records_vanish_during_the_command(monkeypatch):
    def clean_up(folder, run=None):
        if run and run.seed == 1:
            next(folder.root.glob("runs/*/seed-0.json")).unlink()

    monkeypatch.setattr("apl_bench.runner.folder.Folder.write_logs", clean_up)
    compare(f"--agents random --seeds 2 --tensorboard {QUICK}")
    assert [row["seed"] for row in results("results/results-1.csv", round="1")] == ["0", "1"]


def test_a_model_and_a_damaged_record_are_kept():
    compare(f"--agents random --seeds 1 --keep-models {QUICK}")
    [record] = Path("results").glob("runs/*/seed-0.json")
    record.write_text("{")
    compare(f"--agents random --seeds 1 {QUICK}")
    assert record.with_suffix(".earlier-1.json").read_text() == "{"
    assert (record.with_suffix(".earlier-1.model") / "classifier.safetensors").exists()


def files():
    return {path.name: path.read_text().partition("<!--")[0] for path in Path("paper").iterdir()}


def test_a_report_replaces_only_what_a_report_wrote():
    (out := Path("paper")).mkdir()
    for name in ("index.html", "a_x.tex"):
        (out / name).write_text("mine")
    with pytest.warns(UserWarning, match="kept as a_x-1.tex, index-1.html"):
        write_output(out, "first", {"a_x.md": b"1", "a_x.tex": b"1", "b_x.md": b"1", "c_x.md": b"1"})
    for name in ("a_x.md", "b_x.md"):
        (out / name).write_text("edited")
    with pytest.warns(UserWarning, match="kept as a_x-1.md, b_x-1.md"):
        write_output(out, "new", {"a_x.md": b"2", "a_x.tex": b"2"})
    kept = {"index-1.html": "mine", "a_x-1.tex": "mine", "a_x-1.md": "edited", "b_x-1.md": "edited"}
    assert files() == {"index.html": "new", "a_x.md": "2", "a_x.tex": "2", **kept}


@pytest.mark.parametrize(
    "page",
    [
        "<figcaption><code>1-accuracy.tex, ../outside.md</code></figcaption> <code>curves.pdf</code></figcaption>",
        "<!-- written: 1-accuracy.tex=0 curves.pdf=0 index.html=e3b0c44298fc1c14 -->\n",
    ],
)
def test_files_with_a_released_name_are_left_for_the_paper_that_includes_them(page, recwarn):
    (out := Path("paper")).mkdir()
    old = {"1-accuracy.tex": "table", "curves.pdf": "figure"}
    for name, text in {"index.html": page, "../outside.md": "", **old}.items():
        (out / name).write_bytes(text.encode())
    for _ in range(2):
        with pytest.warns(UserWarning, match=r"no longer updated: 1-accuracy\.tex, curves\.pdf\."):
            write_output(out, "new", {"accuracy_x.tex": b"2"})
        assert files() == {"index.html": "new", "accuracy_x.tex": "2", **old}
    for name in old:
        (out / name).unlink()
    write_output(out, "new", {})
    assert not recwarn
    assert Path("outside.md").exists()


@pytest.mark.usefixtures("undrawn_figures")
def test_the_results_record_how_many_test_images_have_copies():
    bank = made_up_bank(noise=0.5)
    save_bank(dataclasses.replace(bank, test=np.concatenate([bank.pool[:3], bank.test[3:]])), "things.npz")
    sentence = "3 of the test images of things have copies in the pool or the validation set."
    assert sentence in compare(f"--agents random --seeds 1 {QUICK}")
    assert {row["test_copies"] for row in results()} == {"3"}
    assert json.loads(Path("results/results.json").read_text())["cells"][0]["facts"]["test_copies"] == 3
    assert json.loads(next(Path("results").glob("runs/*/seed-0.json")).read_text())["test_copies"] == 3
    apl("report")
    assert sentence in next(Path("results/report").glob("accuracy_*.md")).read_text(encoding="utf-8")
