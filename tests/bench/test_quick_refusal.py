"""A misspelling is refused before torch is imported, which is what takes the seconds."""

import importlib.util
import json
import subprocess
import sys

FLAGS = {
    "--agnets psp": "No such option",
    "--agents random,bagde": "Did you mean 'badge'",
    "--agents psp_published,bagde_published": "Did you mean 'badge'",
    "--agents nowhere:Agent": "no module 'nowhere'",
    "--agents heavy:Agent --learner residual,resdual": "Did you mean 'residual'",
    "--learner nowhere:Learner": "no module 'nowhere'",
    "--learner heavy:Learner --reward acuracy": "Did you mean 'accuracy'",
    "--oracle nowhere:Oracle": "no module 'nowhere'",
    "--wrappers heavy:Wrapper,nowhere:Wrapper": "no module 'nowhere'",
    "--rules heavy:Rule,margn": "Did you mean 'margin'",
    "--preset papr": "Did you mean 'paper'",
    "--self-training published --set prompt.step=3": "Did you mean 'prompt.steps'",
    "--set psp.gama=1": "Did you mean 'gamma'",
    "--set badge_pcb.proposal_shar=1": "Did you mean 'proposal_share'",
    "psp_table1": "Did you mean 'psp-table1'",
    "psp-table1 --agents randon": "Did you mean 'random'",
    "psp-table10 --set round=1": "Did you mean 'rounds'",
}
FILES = {
    "agents = 'bagde'": "Did you mean 'badge'",
    "agents = 'psp'\nlearners = 'resdual'": "Did you mean 'residual'",
    "agents = 'psp'\nsettings.preset = 'papr'": "Did you mean 'paper'",
    "agents = 'psp'\ngrid.reward = ['hybrid', 'acuracy']": "Did you mean 'accuracy'",
    "agents = 'psp'\ngrid.psp.gama = [0, 1]": "Did you mean 'gamma'",
    "[[variants]]\nname = 'x'\nagent = 'psp_published'\nsettings.round = 1": "Did you mean 'rounds'",
}
SCRIPT = """
import json, sys
from typer.testing import CliRunner
from apl_app.cli import app

answers = []
for words in json.loads(sys.argv[1]):
    result = CliRunner().invoke(app, words, catch_exceptions=False)
    answers.append([result.exit_code, result.output, "torch" in sys.modules])
from apl_bench.results import csv_io, records, tensorboard_logs, terminal
print(json.dumps([answers, "torch" in sys.modules]))
"""


def test_help_and_misspellings_load_no_torch(folder):
    (folder / "heavy.py").write_text("import torch")
    cases = [(["--help"], "compare"), (["compare", "--help"], "--keep-models")]
    cases += [(["compare", *flags.split()], message) for flags, message in FLAGS.items()]
    if importlib.util.find_spec("skactiveml"):
        cases.append((["compare", "--agents", "skactiveml:Clue_pcb,skactiveml:TypiClus"], "Did you mean 'TypiClust'"))
    for number, (content, message) in enumerate(FILES.items()):
        (folder / f"{number}.toml").write_text(content)
        cases.append((["compare", f"{number}.toml"], message))
    command = [sys.executable, "-c", SCRIPT, json.dumps([words for words, _ in cases])]
    answers, results_need_torch = json.loads(subprocess.run(command, check=True, capture_output=True).stdout)
    for (words, message), (code, output, has_torch) in zip(cases, answers, strict=True):
        assert message in output, words
        assert (code == 0, has_torch) == ("--help" in words, False), words
    assert not results_need_torch
    assert not (folder / "results").exists()


def test_the_package_runs_as_a_module():
    assert "--rules" in subprocess.check_output([sys.executable, "-m", "apl_app", "train", "--help"], text=True)
