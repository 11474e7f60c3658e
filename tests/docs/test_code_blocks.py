"""Every code block of the docs runs, or says why it cannot and is then checked as far as that is possible."""

import importlib
import json
import re
import sys
import tomllib
from pathlib import Path

import pytest
import typer
from commands import apl
from docs.pages import PAGES, ROOT, blocks, commands, read
from labelling.colours import ColourBackbone, paint, swatch
from PIL import Image

from apl_app.cli import app
from apl_gym.backbones import loading


def is_run(block):
    return block.excuse is None and (block.file is not None or block.language in ("python", "sh"))


@pytest.fixture
def folder(tmp_path, monkeypatch, untimed_runs):
    """An empty current folder, whose modules can be imported and are forgotten afterwards."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    yield tmp_path
    for file in tmp_path.glob("*.py"):
        sys.modules.pop(file.stem, None)


@pytest.fixture
def photos(folder, monkeypatch):
    """The reader's images, a model that can embed them, and a reader who accepts every guess."""
    for name, colour in {"cat": "red", "dog": "green", "fox": "blue"}.items():
        paint(folder / "photos" / name, [colour])
    swatch("red", "new").save("new.jpg")
    model = ColourBackbone()
    monkeypatch.setenv("APL_CACHE", str(folder / "cache"))
    monkeypatch.setattr(loading, "load_backbone", lambda *_: model)
    monkeypatch.setattr("builtins.input", lambda prompt: "")


def run(page):
    """Run a page's blocks in order, with one namespace for its Python."""
    names = {"__name__": "__main__"}
    for block in filter(is_run, blocks(page)):
        if block.file:
            Path(block.file).write_text(block.code, encoding="utf-8")
            importlib.invalidate_caches()
        elif block.language == "python":
            exec(compile(block.code, f"a block of {page}", "exec"), names)
        else:
            for program, *words in commands(block.code):
                assert program == "apl", f"Only apl commands are run. Mark the block that has {program}."
                print(apl(*words))


def check_labelling(output):
    assert Path("export/labels.csv").read_text(encoding="utf-8").count(".png") == 20
    assert "new.jpg" in output


def check_inspecting(output):
    assert Image.open("episode.gif").n_frames == 9
    assert Path("demo.safetensors").is_file()
    assert list(Path("results/tensorboard").rglob("events*"))


def check_experiments(output):
    assert "50 runs" in output
    study = "".join(block.code for block in blocks("docs/how-to/run-experiments.md") if block.language == "toml")
    assert "[published]" in study
    Path("whole.toml").write_text(study, encoding="utf-8")
    assert "50 runs" in apl("compare", "whole.toml", "--dry-run")


def check_training(output):
    assert [len(line.split()) for line in output.splitlines()[-3:]] == [3, 3, 3]
    assert Path("trained/mine/agent.safetensors").is_file()


def check_own_learner(output):
    results = Path("results/results.csv").read_text(encoding="utf-8")
    assert ",my_learner:ClassMeans," in results
    assert ",residual," in results
    assert re.search("(Its gap to|It beats) class means†", output)


def check_report(output):
    assert Path("results/report/index.html").is_file()


CHECKS = {
    "docs/how-to/inspect-a-run.md": check_inspecting,
    "docs/how-to/label-images.md": check_labelling,
    "docs/how-to/run-experiments.md": check_experiments,
    "docs/how-to/train-across-tasks.md": check_training,
    "docs/how-to/write-a-learner.md": check_own_learner,
    "docs/how-to/write-a-report.md": check_report,
}
RUN_PAGES = [page for page in PAGES if any(map(is_run, blocks(page)))]


@pytest.mark.parametrize("page", sorted({*RUN_PAGES, *CHECKS}))
def test_a_pages_code_runs(page, folder, request, capsys):
    if any("photos/" in block.code for block in filter(is_run, blocks(page))):
        request.getfixturevalue("photos")
    run(page)
    if page in CHECKS:
        CHECKS[page](capsys.readouterr().out)


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page)])
def test_all_code_is_well_formed_even_where_it_cannot_run(page):
    assert read(page).count("```") == 2 * len(blocks(page)), "A fence was not understood."
    assert read(page).count("<!-- not run") == sum(block.excuse is not None for block in blocks(page))
    checks = {
        "python": lambda code: compile(code, page, "exec"),
        "sh": check_commands,
        "toml": tomllib.loads,
        "json": json.loads,
        "text": str,
    }
    for block in blocks(page):
        checks[block.language](block.code)


def check_commands(script):
    """Parse the flags of each `apl` command without running it, and look for each script."""
    for program, *words in commands(script):
        if [program, *words[:1]] == ["python", "benchmarks/compare.py"]:
            program, words = "apl", ["compare", *words[1:]]
        if program == "apl":
            typer.main.get_command(app).commands[words[0]].make_context(words[0], words[1:])
        elif program == "python":
            assert (ROOT / words[0]).is_file()


def test_a_flag_that_does_not_exist_is_noticed():
    with pytest.raises(Exception, match="--agent-list"):
        check_commands("OMP_NUM_THREADS=1 apl compare --seeds 2 \\\n  --agent-list psp  # a comment")
