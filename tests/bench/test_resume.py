"""Whatever stops a comparison, the same command ends with the results of an unbroken one."""

import errno
import itertools
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from commands import compare, results, untimed

from apl_gym.learners.cocoop import CoCoOp
from apl_gym.learners.coop import CoOp
from apl_gym.learners.transductive import Distilled

pytestmark = [pytest.mark.usefixtures("folder"), pytest.mark.skipif(os.name != "posix", reason="it needs signals")]

DOOMED = """
import os, signal, torch, apl_agents

class Doomed(apl_agents.Agent):
    def reset(self, seed=None):
        self.seed = seed

    def weights(self, state):
        if self.seed == 1 and state.round == 2 and os.environ.get("DOOM"):
            signal.raise_signal(int(os.environ["DOOM"]))
        return torch.rand(len(state.indices)).numpy()  # from the global generator, as users' agents do
"""
FLAGS = "--agents psp,doomed:Doomed --seeds 3 --set psp.hidden=8"
SCRIPT = Path(__file__).resolve().parents[2] / "benchmarks/compare.py"


@pytest.fixture
def unbroken(folder, played):
    Path("doomed.py").write_text(DOOMED)
    compare(f"{FLAGS} --out unbroken")
    played.clear()
    return untimed("unbroken")


def test_after_a_kill(unbroken, played):
    """The script, which finds the user's agent in the current folder, is killed, and the command goes on."""
    command = [sys.executable, SCRIPT, "--data", "things.npz", "--learner", "residual"]
    doom = os.environ | {"DOOM": str(signal.SIGKILL.value)}
    killed = subprocess.run([*command, "--rounds", "3", *FLAGS.split()], env=doom, capture_output=True)
    assert killed.returncode == -signal.SIGKILL
    assert len(results(round="3")) == len(results(round="0")) == 3
    compare(FLAGS)
    assert len(played) == 3
    assert untimed("results") == unbroken


def test_after_ctrl_c(unbroken, played, monkeypatch):
    monkeypatch.setenv("DOOM", str(signal.SIGINT.value))
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # a test run in the background ignores it
    assert "the same command goes on" in compare(FLAGS, fails=130)
    signal.signal(signal.SIGINT, before)
    assert {row["status"] for row in results()} == {"finished"}
    monkeypatch.delenv("DOOM")
    compare(FLAGS)
    assert len(played) == 4 + 3
    assert untimed("results") == unbroken


def test_after_a_disk_that_fills_at_any_write(monkeypatch):
    flags, sync = "--agents random --seeds 2 --rounds 1", os.fsync
    compare(f"{flags} --out unbroken")
    for room in range(6):  # the setup, the manifest, results.csv, two runs, and results.csv again
        writes = itertools.count()

        def filling(file, room=room, writes=writes):
            if next(writes) >= room:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            sync(file)

        with monkeypatch.context() as patch:
            patch.setattr(os, "fsync", filling)
            assert "No space left on device. What was finished is kept" in compare(f"{flags} --out {room}", fails=True)
        compare(f"{flags} --out {room}")
        assert untimed(room) == untimed("unbroken")
        assert not [*Path(str(room)).rglob("*.draft"), *Path(str(room)).glob("results-*")]


def test_after_a_write_that_stops_in_the_middle_of_a_row(played):
    import resource

    compare("--agents random --seeds 12 --out unbroken")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (Path("unbroken/results.csv").stat().st_size * 3 // 4, limits[1]))
    try:
        output = compare("--agents random --seeds 12", fails=True)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert "Cannot write results/results.csv" in output
    assert 0 < len(results()) == 4 * len(results(round="3", status="finished")) < 48
    compare("--agents random --seeds 12")
    assert len(played) == 24
    assert untimed("results") == untimed("unbroken")


@pytest.mark.parametrize(
    ("learner", "more"),
    [
        (CoOp, "--set prompt.steps=2"),
        (CoOp, "--set prompt.schedule=paper --set prompt.epochs=2"),  # which draws from the learner's generator
        (CoOp, "--set prompt.steps=2 --training joapr --noise-rate 0.3"),
        (Distilled, "--learner distilled"),
        (CoCoOp, "--learner cocoop --set prompt.steps=1 --pool-size 24 --test-size 8 --views 0"),
    ],
)
def test_a_slow_run_goes_on_from_its_last_finished_round(tiny_clip, monkeypatch, learner, more):
    flags = f"--agents psp --learner coop --backbone {tiny_clip} --device cpu --rounds 4 --set psp.hidden=8 {more}"
    trained, fit = [], learner.fit

    def watched(self, ids, *rest):
        trained.append(ids.tolist())
        if len(trained) == 4 + 3:
            raise KeyboardInterrupt
        fit(self, ids, *rest)

    monkeypatch.setattr(learner, "fit", watched)
    monkeypatch.setattr("apl_bench.runner.folder.MIN_SECONDS_TO_SAVE_A_FIT", 0)
    compare(f"{flags} --out unbroken")
    compare(flags, fails=130)
    assert len([*Path("results").rglob("*.safetensors")]) == 2
    compare(flags)
    assert trained[7:] == trained[2:4]
    assert untimed("results") == untimed("unbroken")
    assert not [*Path("results").rglob("*.safetensors")]
