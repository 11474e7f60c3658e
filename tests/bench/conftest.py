import socket
import sys

import pytest
from support import made_up_bank

import apl_bench.runner.executors
from apl_bench.report.pdf import Pdf
from apl_gym.bank.npz import save_bank


@pytest.fixture
def folder(tmp_path, monkeypatch, untimed_runs):
    """An empty current folder, but for things.npz. Modules imported from it are forgotten afterwards."""
    monkeypatch.chdir(tmp_path)
    save_bank(made_up_bank(noise=0.5), tmp_path / "things.npz")
    monkeypatch.setattr(sys, "dont_write_bytecode", True)  # an edit within a second can hide behind a cached module
    yield tmp_path
    for name, module in list(sys.modules.items()):
        if str(vars(module).get("__file__") if hasattr(module, "__dict__") else "").startswith(str(tmp_path)):
            del sys.modules[name]


@pytest.fixture
def played(monkeypatch):
    """The agent and seed of each run that this process begins."""
    begun, play = [], apl_bench.runner.executors.play_job

    def counted(job, *more):
        begun.append((job.setup.agent, job.seed))
        return play(job, *more)

    monkeypatch.setattr(apl_bench.runner.executors, "play_job", counted)
    return begun


@pytest.fixture
def undrawn_figures(monkeypatch):
    """Reports make their figures and do not draw them, which takes most of their time."""
    monkeypatch.setattr("apl_bench.report.pdf.draw", lambda plot: Pdf(content=b"", width=1, heights=[1]))


@pytest.fixture
def deaf_address():
    """The address of a loopback port that this test holds, and at which nothing listens."""
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        yield f"tcp://127.0.0.1:{deaf.getsockname()[1]}"
