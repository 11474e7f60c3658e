import sys

import pytest
from support import made_up_bank

import apl_bench.runner.executors
from apl_gym.bank.npz import save_bank


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """An empty current folder, but for things.npz. Modules imported from it are forgotten afterwards."""
    monkeypatch.chdir(tmp_path)
    save_bank(made_up_bank(noise=0.5), tmp_path / "things.npz")
    yield tmp_path
    for name, module in list(sys.modules.items()):
        if str(vars(module).get("__file__") if hasattr(module, "__dict__") else "").startswith(str(tmp_path)):
            del sys.modules[name]


@pytest.fixture
def played(monkeypatch):
    """The agent and seed of each run that this process begins."""
    begun, play = [], apl_bench.runner.executors.play

    def counted(job, *more):
        begun.append((job.setup.agent, job.seed))
        return play(job, *more)

    monkeypatch.setattr(apl_bench.runner.executors, "play", counted)
    return begun
