import importlib
import shlex
import sys

import pytest
import torch
from support import made_up_bank
from typer.testing import CliRunner

from apl_app.cli import app
from apl_bench.studies import train as training
from apl_gym.bank.npz import save_bank


@pytest.fixture(autouse=True)
def tiny_tensors_on_one_thread():
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.fixture
def write_module(tmp_path, monkeypatch):
    """Writes a module into the current folder. The next command imports them all afresh, as a new process would."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    names = set()

    def forget():
        for name in names:
            sys.modules.pop(name, None)
        importlib.invalidate_caches()

    def write(name, text):
        (tmp_path / f"{name}.py").write_text(text)
        names.add(name)
        forget()

    yield write
    forget()


@pytest.fixture
def apl(tmp_path, monkeypatch, untimed_runs):
    """Runs `apl` in a folder with two small banks."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(training, "EVALUATION_TASKS", 2)
    save_bank(made_up_bank(), "a.npz")
    save_bank(made_up_bank(n_classes=3, dim=8, seed=1), "b.npz")

    def run(words, status=0):
        result = CliRunner().invoke(app, shlex.split(words), catch_exceptions=False)
        assert result.exit_code == status, result.output
        return result.output

    return run
