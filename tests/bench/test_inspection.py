"""Seeing inside a run: its final model, its TensorBoard log, and a slow round's progress."""

import io
import json
import re
from pathlib import Path

import numpy as np
import pytest
from commands import PLUGIN_FLAGS, compare, edit_plugin, results, untimed, write_plugins
from rich.console import Console
from support import made_up_bank
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from apl_bench.experiment import Experiment
from apl_bench.runner.session import run_experiment
from apl_gym import Classifier, Prompts
from apl_gym.errors import InputError
from apl_gym.learners.residual import Residual
from apl_gym.utils.progress import track_steps

pytestmark = pytest.mark.usefixtures("folder")
BANK = made_up_bank(noise=0.5)


def model_of(row):
    return Path("results/runs", row["setup"], f"seed-{row['seed']}.model")


def accuracy(scores):
    return (np.asarray(scores).argmax(axis=1) == BANK.test_labels).mean()


def logged(folder):
    """The (step, value) pairs of each tag, as TensorBoard reads them."""
    events = EventAccumulator(str(folder)).Reload()
    return {tag: [(each.step, each.value) for each in events.Scalars(tag)] for tag in events.Tags()["scalars"]}


@pytest.mark.parametrize("learner", ["residual", "own_learner:ClassMeans"])
def test_a_kept_classifier_has_its_runs_final_accuracy(learner):
    write_plugins()
    output = compare(f"--agents random --seeds 2 --bounds 0 --learner {learner} --keep-models")
    finals = results(round="3") + results(is_bound="True")
    assert len(finals) == 4
    for row in finals:
        assert [path.name for path in model_of(row).iterdir()] == ["classifier.safetensors"]
        assert accuracy(Classifier.load(model_of(row)).probabilities(BANK.test)) == float(row["accuracy"])
    assert str(model_of(finals[0])) in output


def test_kept_prompts_have_their_runs_final_accuracy(tiny_clip):
    compare(f"--agents random --learner coop --backbone {tiny_clip} --device cpu --set prompt.steps=2 --keep-models")
    [row] = results(round="3")
    prompts = Prompts.load(model_of(row) / "prompts.safetensors")
    assert accuracy(prompts.logits(BANK.test).cpu()) == float(row["accuracy"])
    assert accuracy(Classifier.load(model_of(row)).probabilities(BANK.test)) == float(row["accuracy"])


def test_a_finished_run_is_played_again_for_its_model_and_its_results_stay(played):
    compare("--agents entropy --seeds 2 --overlap-seeds 2")
    before = Path("results/results.csv").read_bytes()
    assert "2 to play" in compare("--agents entropy --seeds 2 --keep-models --dry-run")
    for flags in ("--keep-models", "--keep-models --tensorboard", ""):
        compare(f"--agents entropy --seeds 2 {flags}")
        assert len(played) == 4
        assert Path("results/results.csv").read_bytes() == before
        assert all(model_of(row).is_dir() for row in results())
    assert len([*Path("results/runs").iterdir()]) == 1


def test_a_run_that_fails_or_differs_when_played_again_loses_no_record(monkeypatch):
    compare("--agents entropy --seeds 1")
    before, [record] = untimed("results"), Path("results").glob("runs/*/seed-0.json")
    first, fit = json.loads(record.read_text()), Residual.fit
    with monkeypatch.context() as patch:
        patch.setattr(Residual, "fit", lambda *_: 1 / 0)
        assert "1 run failed" in compare("--agents entropy --seeds 1 --keep-models", fails=True)
    assert untimed("results") == before
    monkeypatch.setattr(Residual, "fit", lambda self, ids, targets, weights: fit(self, ids, targets.flip(1), weights))
    assert "came out differently" in compare("--agents entropy --seeds 1 --keep-models --overlap-seeds 0")
    assert json.loads(record.with_name("seed-0.earlier-1.json").read_text()) == first
    assert untimed("results") != before
    assert results(round="3")[0]["overlap_entropy"] == "1.0"


def test_a_learner_that_cannot_be_exported_is_refused_before_any_work(played):
    write_plugins()
    edit_plugin("own_learner", "def head(", "def other(")
    experiment = Experiment(data="absent.npz", agents="random", learners=["residual", "own_learner:ClassMeans"])
    with pytest.raises(InputError, match=r"own_learner:ClassMeans cannot be kept.*`head` method"):
        run_experiment(experiment, "results", keep_models=True)
    assert not played
    assert not Path("results").exists()


def test_tensorboard_has_each_rounds_figures_once_also_for_runs_that_were_there(played):
    compare("--agents psp --seeds 1")
    for _ in range(2):
        assert "tensorboard --logdir results/tensorboard" in compare("--agents random --seeds 2 --tensorboard")
    assert len(played) == 3
    assert len([*Path("results/tensorboard").rglob("*tfevents*")]) == 3
    for agent, seed in (("random", "1"), ("psp", "0")):
        rows = results(agent=agent, seed=seed)
        log = logged(f"results/tensorboard/things/{agent}-{rows[0]['setup']}/seed-{seed}")
        for tag in ("accuracy", "reward", "agent/q_loss"):
            column = tag.removeprefix("agent/")
            assert log.get(tag, []) == [(int(row["round"]), np.float32(row[column])) for row in rows if row[column]]
    assert log["agent/q_loss"]


def test_a_users_own_metrics_are_logged_and_no_name_leaves_the_folder():
    write_plugins()
    compare(f"{PLUGIN_FLAGS} --seeds 1 --tensorboard")
    [run] = Path("results/tensorboard").glob("things/own_agent_Novel-*/seed-0")
    log = logged(run)
    assert log["agent/twice_the_reward"] == [(step, 2 * reward) for step, reward in log["reward"][1:]]
    odd = {"variants": [{"name": "../../odd"}], "learners": "residual", "seeds": 1, "grid": {"rounds": [1]}}
    run_experiment(Experiment(data="things.npz", **odd), "odd", tensorboard=True)
    assert len([*Path("odd/tensorboard/rounds=1/things").glob("*odd-*/seed-0/*tfevents*")]) == 1


@pytest.mark.timed  # the bar moves by the estimated seconds
def test_a_slow_rounds_steps_show_under_the_comparisons_bar(monkeypatch):
    screen, fit = io.StringIO(), Residual.fit

    def slow_fit(self, *examples):
        with track_steps("training", 7, delay=0) as advance:
            advance()
            console.print("drawn")  # which draws the bars again, under it
        fit(self, *examples)

    monkeypatch.setattr(Residual, "fit", slow_fit)
    monkeypatch.setenv("TERM", "xterm")
    console = Console(file=screen, force_terminal=True, color_system=None, width=120)
    experiment = Experiment(data="things.npz", agents="random", learners="residual", seeds=1, settings={"rounds": 2})
    run_experiment(experiment, "results", console=console)
    assert re.search(r"things, random, seed 0, round 1 [^\n]*\ntraining [^\n]* 1/7", screen.getvalue())
    assert " 100% " in screen.getvalue()


def test_a_log_gets_a_line_for_a_round_only_if_it_was_slow(monkeypatch):
    assert "is done" not in compare("--agents random --seeds 1 --rounds 1")
    monkeypatch.setattr("apl_bench.runner.session.MAX_QUIET_SECONDS", 0)
    assert "seed 1, round 1 is done.\n[1/1] things, random, seed 1: " in compare("--agents random --seeds 2 --rounds 1")
