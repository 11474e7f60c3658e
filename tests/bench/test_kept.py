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
PAGE = "<figcaption><code>a.md, a.tex</code></figcaption>"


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
    for name in ("index.html", "a.tex"):
        (out / name).write_text("mine")
    with pytest.warns(UserWarning, match="kept as a-1.tex, index-1.html"):
        write_output(out, PAGE, {"a.md": b"1", "a.tex": b"1", "b.md": b"1", "c.md": b"1"})
    for name in ("a.md", "b.md"):
        (out / name).write_text("edited")
    with pytest.warns(UserWarning, match="kept as a-1.md, b-1.md"):
        write_output(out, "new", {"a.md": b"2", "a.tex": b"2"})
    kept = {"index-1.html": "mine", "a-1.tex": "mine", "a-1.md": "edited", "b-1.md": "edited"}
    assert files() == {"index.html": "new", "a.md": "2", "a.tex": "2", **kept}


def test_a_released_report_is_replaced():
    (out := Path("paper")).mkdir()
    for name, text in {"index.html": PAGE, "a.md": "1", "a.tex": "1"}.items():
        (out / name).write_text(text)
    write_output(out, "new", {"a.md": b"2"})
    assert files() == {"index.html": "new", "a.md": "2"}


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
    assert sentence in Path("results/report/accuracy.md").read_text(encoding="utf-8")
