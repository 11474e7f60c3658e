"""Runs of different code never share a mean, and an edit that cannot change a result costs no run."""

import importlib
import json
import sys
import types
from pathlib import Path

import pytest
from commands import apl, compare, edit_built_in, results

from apl_bench.analysis.comparison import group_results
from apl_bench.results.csv_io import read_results
from apl_bench.runner.code import code_digest, run_code
from apl_gym.learners import LEARNERS
from apl_gym.utils.code_digest import changed_code, source_digest

pytestmark = pytest.mark.usefixtures("folder")

QUICK = "--rounds 1 --overlap-seeds 0"
AGENT = """
import apl_agents
{top}
class Mine(apl_agents.Agent):
    def weights(self, state):
        {inside}
        return state.zero_shot[:, 0]
"""


def write(path, text):
    """Write a module, as if before a new command."""
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(text)
    for name in ("mine", "lab", "lab.first", "lab.second", "helper"):
        sys.modules.pop(name, None)
    importlib.invalidate_caches()


def install(version, source, *more):
    """Put the distribution `lab` in site/, as pip would."""
    write("site/lab/__init__.py", source)
    write("site/lab-1.dist-info/METADATA", f"Name: lab\nVersion: {version}\n")
    for name in ("RECORD", *more):
        write(f"site/lab-1.dist-info/{name}", "lab/__init__.py,,\n")


@pytest.mark.parametrize(
    ("module", "old", "new", "changed"),
    [
        ("apl_agents.heuristics.simple", "class Entropy(", "class Entropy(list, ", {"entropy"}),
        ("apl_agents.heuristics.herding", "class Herding(", "class Herding(list, ", {"herding_tail"}),
        ("apl_agents.heuristics.pcb", "class PCB(", "class PCB(list, ", {"random_pcb"}),
        ("apl_agents.settings", "gamma: Annotated", "gamma: list", {"psp"}),
        ("apl_gym.learners.coop", "class CoOp(", "class CoOp(list, ", {"coop"}),
        ("apl_gym.mixture.em", "\ndef ", "\n@list\ndef ", {"coop", "transductive"}),
        ("apl_gym.core.query", "def draw_query(", "def draw_query(more, ", "all"),
        ("apl_gym.core.self_training", "def pseudo_label(", "def pseudo_label(more, ", "all"),
        ("apl_bench.runner.rollout", 'info["accuracy"]', 'info["area"]', "all"),
        ("apl_gym.core.episode", '    """', '    """ ', set()),
        ("apl_gym.core.episode", "\nclass ", "\n# A comment.\n\nclass ", set()),
        ("apl_gym.core.query", 'InputError(f"', 'InputError(f"Sorry. ', set()),
        ("apl_gym.envs.rendering", "def draw(", "def draw(more, ", set()),
        ("apl_bench.report.tables", "def accuracy(", "def accuracy(more, ", set()),
    ],
)
def test_an_edit_of_apl_gym_counts_for_the_runs_that_it_can_change(monkeypatch, module, old, new, changed):
    def digests():
        agents = ("random", "random_pcb", "entropy", "herding_tail", "psp")
        runs = {name: (name, "residual") for name in agents} | {name: (None, name) for name in ("coop", "transductive")}
        return {name: code_digest(*run) for name, run in runs.items()}

    before = digests()
    edit_built_in(monkeypatch, module, old, new)
    after = digests()
    assert {name for name in before if before[name] != after[name]} == (set(before) if changed == "all" else changed)


def test_shipped_weights_and_descriptions_count(monkeypatch):
    def code():
        return run_code("learned", {"descriptions": "builtin"})

    before, read = code(), Path.read_bytes
    monkeypatch.setattr(Path, "read_bytes", lambda path: read(path) + b"0" * (path.suffix == ".safetensors"))
    monkeypatch.setattr("apl_bench.runner.code.SHIPPED_FOLDER", Path.cwd())
    assert changed_code(before, code()) == ["apl_agents/learned/shipped.safetensors", "the built-in descriptions"]


@pytest.mark.usefixtures("undrawn_figures")
def test_a_changed_agent_is_played_again_and_its_earlier_runs_are_reported_apart(monkeypatch, played):
    compare(f"--agents entropy,random --seeds 1 {QUICK}")
    first = Path("results/results.csv").read_bytes()
    edit_built_in(monkeypatch, "apl_agents.heuristics.simple", "class Entropy(", "class Entropy(list, ")
    output = compare(f"--agents entropy,random --seeds 2 {QUICK}")
    assert "1 of the episodes were played before by other code (in apl_agents/heuristics/simple.py)" in output
    assert played[2:] == [("entropy", 0), ("entropy", 1), ("random", 1)]
    assert Path("results/results-1.csv").read_bytes() == first
    report = apl("report")
    assert "results-1.csv (other code)" in report
    assert "with which they share no mean: entropy." in report

    Path("joined.csv").write_bytes(first + Path("results/results.csv").read_bytes())
    [comparison] = group_results(read_results(Path("joined.csv")))
    seeds = sorted((name.split()[0], len(runs.seeds)) for (name, _), runs in comparison.runs.items())
    assert seeds == [("entropy", 1), ("entropy", 2), ("random", 2)]


def test_a_table_has_one_environment_and_one_code_for_each_row(monkeypatch):
    compare(f"--agents entropy --seeds 1 {QUICK}")
    edit_built_in(monkeypatch, "apl_agents.heuristics.simple", "class Entropy(", "class Entropy(list, ")
    compare(f"--agents entropy --seeds 1 {QUICK} --data demo")
    assert {row["data"] for row in results()} == {"demo"}
    edit_built_in(monkeypatch, "apl_gym.learners.residual", "class Residual(", "class Residual(list, ")
    compare(f"--agents random --seeds 1 {QUICK}")
    assert {row["agent"] for row in results()} == {"random"}


def test_a_noise_study_plays_again_with_a_changed_loss(monkeypatch):
    command = "noise --data things.npz --noise pair --noise-rate 0.25 --shots 1 --training plain --seeds 1"
    apl(*command.split(), "--set", "residual.steps=2")
    edit_built_in(monkeypatch, "apl_gym.training.losses", "\nclass ", "\n@list\nclass ")
    assert "1 of them were played before by other code" in apl(*command.split(), "--set", "residual.steps=2")
    assert len({row["setup"] for row in results("results/noise.csv")}) == 2


@pytest.mark.parametrize(
    ("top", "inside"),
    [
        ("import lab.first", ""),
        ("", "from lab import first"),
        ("import importlib", "importlib.import_module('lab.first')"),
        ("", "import sys; sys.path.append(str(Path(__file__).parent / 'hidden')); import helper"),
        ("import os, sys", "lib = os.path.dirname(__file__) + '/hidden'; sys.path.insert(0, lib); import helper"),
        ("import os, sys; HIDDEN = os.path.abspath('hidden')", "sys.path.append(HIDDEN); import helper"),
    ],
)
def test_a_helper_counts_wherever_and_whenever_it_is_imported(monkeypatch, top, inside):
    write("mine.py", AGENT.format(top=top, inside=inside))
    write("hidden/helper.py", "import lab.first")
    write("elsewhere/lab/first.py", "def score():\n    from . import second")
    monkeypatch.syspath_prepend(Path("elsewhere").absolute())
    digests = []
    for source in ("RATE = 1", '"""The rate."""\nRATE = (1)  # a comment', "RATE = 2"):
        write("elsewhere/lab/second.py", source)
        digests.append(code_digest("mine:Mine"))
    assert digests[0] == digests[1] != digests[2]


def test_reading_a_module_runs_none_of_its_functions():
    write("mine.py", AGENT.format(top="import os, sys", inside="sys.path.append(os.mkdir('made'))"))
    code_digest("mine:Mine")
    assert not Path("made").exists()


def test_the_digest_of_a_users_module_is_the_one_that_training_folders_store():
    assert source_digest(AGENT.format(top="", inside="").encode())[:16] == "5029ca576148a5e0"


def test_a_helper_that_is_imported_late_from_the_current_folder_runs_and_counts(played):
    write("mine.py", AGENT.format(top="", inside="import helper"))
    for source in ("RATE = 1", "RATE = 1  # a comment", "RATE = 2"):
        write("helper.py", source)
        compare(f"--agents mine:Mine --seeds 1 {QUICK}")
    assert len(played) == 2
    assert "helper.py" in json.loads(Path("results/runs", results()[0]["setup"], "setup.json").read_text())["code"]


def test_an_edit_counts_once_the_module_is_loaded_again(monkeypatch):
    write("mine.py", source := AGENT.format(top="", inside=""))
    monkeypatch.syspath_prepend(Path.cwd())
    before = code_digest("mine:Mine")
    Path("mine.py").write_text(source.replace("0]", "1]"))
    assert code_digest("mine:Mine") == before
    importlib.reload(sys.modules["mine"])
    assert code_digest("mine:Mine") != before


@pytest.mark.parametrize(
    ("agent", "more", "source_counts"),
    [("lab:Mine", [], True), ("mine:Mine", [], False), ("mine:Mine", ["direct_url.json"], True)],
)
def test_an_installed_package_counts_by_its_version_and_ones_own_by_its_source_too(
    monkeypatch, agent, more, source_counts
):
    write("mine.py", AGENT.format(top="import lab", inside=""))
    monkeypatch.syspath_prepend(Path("site").absolute())
    digests = []
    for version, inside in (("1.0", ""), ("1.1", ""), ("1.1", "state = state")):
        install(version, AGENT.format(top="", inside=inside), *more)
        digests.append(code_digest(agent))
    assert digests[0] != digests[1]
    assert (digests[1] != digests[2]) == source_counts


def test_a_users_agent_counts_with_the_built_in_one_that_it_makes(monkeypatch):
    write("mine.py", AGENT.format(top="", inside="apl_agents.make('entropy', self.task)"))
    before = code_digest("mine:Mine")
    edit_built_in(monkeypatch, "apl_agents.heuristics.simple", "class Entropy(", "class Entropy(list, ")
    assert code_digest("mine:Mine") != before


def test_classes_and_factories_of_a_notebook_count_by_their_code(monkeypatch):
    monkeypatch.setitem(sys.modules, "__main__", notebook := types.ModuleType("__main__"))

    def digest_after(cell):
        exec(cell, vars(notebook))
        monkeypatch.setitem(LEARNERS, "mine", notebook.factory)
        return code_digest("__main__:Mine", "mine")

    cell = AGENT.format(top="RATE = 1\ndef rate(): return RATE\nfactory = lambda *_: 1", inside="rate()")
    edits = ("RATE = 2", "def rate(): return -RATE", "factory = lambda *_: 2", cell.replace("0]", "1]"))
    for rate in (1, 2):
        edits += (f"import types; RATE = types.SimpleNamespace(value={rate})",)
        edits += (f"class Config: pass\nRATE = Config(); RATE.value = {rate}; RATE.own = RATE",)
        edits += (f"import functools; RATE = functools.cache(lambda: {rate})",)
        edits += (f"import functools; factory = functools.partial(rate, value={rate})",)
        edits += (f"import numpy; RATE = numpy.eye(2) * {rate}", f"import torch; RATE = torch.eye(2) * {rate}")
        edits += (f"import torch; RATE = torch.nn.PReLU(init={rate})",)
    digests = [digest_after(each) for each in (cell, f"# a comment{cell}", *edits)]
    assert digests[0] == digests[1]
    assert len(set(digests)) == 1 + len(edits)


def test_code_that_changes_during_a_command_stops_it_and_fails_no_run(monkeypatch):
    write("helper.py", "RATE = 1")
    write("mine.py", AGENT.format(top="", inside="import helper"))
    monkeypatch.setattr(
        "apl_bench.runner.folder.Folder.write_logs", lambda *_: Path("helper.py").write_text("RATE = 2")
    )
    output = compare(f"--agents random,mine:Mine --seeds 1 --tensorboard {QUICK}", fails=True)
    assert "has other code than the command began with, in helper.py" in output
    assert {(row["agent"], row["status"]) for row in results()} == {("random", "finished")}
