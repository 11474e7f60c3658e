"""Warnings are stored with the runs, and shown again by every later report and summary."""

import json
import re
import shutil
import warnings
from pathlib import Path

import pytest
from commands import apl, compare
from rich.console import Console
from support import made_up_bank

from apl_bench.analysis import verdicts
from apl_bench.analysis.sources import read_sources
from apl_bench.experiment import Experiment
from apl_bench.runner.session import run_experiment
from apl_bench.studies.noise import Trial, print_trials
from apl_gym.bank.npz import save_bank

pytestmark = pytest.mark.usefixtures("folder")

QUICK = "--self-training off --overlap-seeds 0 --seeds 2"
DOUBTFUL = """
import warnings
import numpy as np
import pytest
import apl_agents

class Doubtful(apl_agents.Agent):
    def weights(self, state):
        warnings.warn(f"Only {len(state.indices)}\\ncandidates are left")
        warnings.warn("This call is old", DeprecationWarning)
        return np.ones(len(state.indices))
"""


def stored(place="results"):
    return [each.text for each in verdicts.cautions(*read_sources(Path(place))[0].comparisons())]


def test_a_warning_about_the_data_outlasts_its_command(undrawn_figures):
    bank = made_up_bank()
    bank.pool[7] = bank.test[0]
    save_bank(bank, Path("leaky.npz"))
    leak = "leaky: These rows of the pool are in the test set too"
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        settings = {"rounds": 3, "self_training": False, "long_tail": 900}
        experiment = Experiment(
            data=["leaky.npz"], agents=["random", "margin"], learners="residual", seeds=1, settings=settings
        )
        run_experiment(experiment, "results")
    Path("leaky.npz").unlink()
    later = compare(f"--agents random,margin --long-tail 900 {QUICK}")
    assert f"Caution: {leak}" in later
    assert "Caution: leaky: 'leaky' has too few images for long_tail=900" in later
    assert f"Caution: {leak}" in apl("report")
    assert leak in Path("results/report/index.html").read_text(encoding="utf-8")
    shutil.copy("results/results.csv", "alone.csv")
    assert stored("alone.csv") == stored()


@pytest.mark.filterwarnings("ignore:This call is old")
def test_a_plugins_warnings_and_versions_are_stored():
    Path("doubtful.py").write_text(DOUBTFUL)
    assert compare(f"--agents random,doubtful:Doubtful {QUICK}").count("Warning: Only 96 candidates are left") == 1
    caution = "doubtful:Doubtful: Only 96 candidates are left. There were more like it, with other numbers."
    assert stored() == [caution]
    assert caution in compare(f"--agents random {QUICK}")
    [source] = read_sources(Path("results"), ["doubtful:Doubtful"])
    versions = next(source.records(*source.comparisons())).versions
    assert versions["pytest"] == pytest.__version__
    assert Path("results/files", versions["plug-in doubtful.py"].removeprefix("source ")).read_text() == DOUBTFUL


def test_runs_of_several_versions_of_a_library_get_a_caution():
    compare(f"--agents random {QUICK}")
    [path] = Path("results/runs").glob("*/seed-0.json")
    record = json.loads(path.read_text())
    path.write_text(json.dumps(record | {"versions": record["versions"] | {"torch": "1.0"}}))
    assert "Caution: The runs had several versions of torch," in compare(f"--agents margin {QUICK}")


def test_a_noise_study_repeats_its_cautions_and_tests_its_trainings():
    Path("wary.py").write_text(
        "import warnings\nfrom apl_gym.learners.residual import GradientResidual\n\n"
        "class Wary(GradientResidual):\n    def fit(self, *examples):\n"
        "        warnings.warn('The fit is poor.')\n        super().fit(*examples)\n"
    )
    flags = "noise --data things.npz --learner wary:Wary --noise pair --noise-rate 0.5 --shots 4 --training plain,gce"
    flags += " --set residual.steps=2 --seeds"
    assert verdicts.describe_arrows("plain") in apl(*flags.split(), "5")
    again = apl(*flags.split(), "2")
    assert "0 runs to do" in again
    assert "Caution: The fit is poor." in again
    assert verdicts.TOO_FEW_SEEDS in again


def test_a_noise_table_marks_what_differs_from_plain_training(capsys):
    same = {"data": "a", "learner": "residual", "noise": "pair", "noise_rate": 0.5, "shots": 4, "labels": 8}
    same |= {"wrong_labels": 4, "zero_shot": 0.3, "auroc": None, "seconds": 1.0, "evaluated_on": "test"}
    same |= {"backbone": "b", "settings": "{}", "setup": "x"}
    finals = {"gce": [51, 49, 52, 48, 50], "plain": [50, 51, 49, 52, 48], "joapr": [70, 72, 69, 71, 68]}
    trials = [
        Trial(**same, training=training, seed=seed, accuracy=final / 100)
        for training, some in finals.items()
        for seed, final in enumerate(some)
    ]
    print_trials(trials, Console())
    assert re.search(r"4 +50.0 ± 2.0 +50.0 ± 2.0 +▲ 70.0 ± 2.0\n", capsys.readouterr().out)
