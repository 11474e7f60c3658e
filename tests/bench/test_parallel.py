"""Several processes, and a Dask cluster on loopback, give the results of one process."""

import multiprocessing
import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from commands import compare, results, untimed
from threadpoolctl import threadpool_info

from apl_bench.runner.executors import reproducibly
from apl_gym.bank.bank import Bank

pytestmark = [pytest.mark.usefixtures("folder"), pytest.mark.skipif(os.name != "posix", reason="it needs signals")]

AGENT = """
import os, signal, apl_agents
from .rule import score

if log := os.environ.get("IMPORT_LOG"):
    with open(log, "a") as file:
        print(os.getpid(), file=file)

class Mine(apl_agents.Agent):
    def reset(self, seed=None):
        self.seed = seed

    def weights(self, state):
        if state.round == 1 and os.environ.get("DIE_AT") in (str(self.seed), "any"):
            signal.raise_signal(signal.SIGKILL)
        return score(state) * self.rng.random(len(state.indices))
"""
FLAGS = "--agents psp,badge_pcb,own.agent:Mine --noise noise.csv --seeds 3"


@pytest.fixture
def serial(folder):
    Path("own").mkdir()
    Path("own/__init__.py").touch()
    Path("own/agent.py").write_text(AGENT)
    Path("own/rule.py").write_text("def score(state): return state.probabilities[:, 0]")
    np.savetxt("noise.csv", np.eye(4) + 0.1, delimiter=",")
    compare(f"{FLAGS} --out serial")
    return untimed("serial")


def test_jobs_give_the_serial_results_and_a_process_that_dies_fails_only_its_run(serial, played, monkeypatch):
    monkeypatch.setenv("DIE_AT", "2")
    assert "2 at a time" in compare(f"{FLAGS} --jobs 2", fails=True)
    assert not played
    assert not multiprocessing.active_children()
    *finished, failed = untimed("results")
    assert finished == serial[:-4]
    assert (failed["status"], failed["seed"]) == ("failed", "2")
    assert "died with code -9" in failed["error"]


def test_an_episode_has_the_threads_of_its_setup_and_keeps_them_on_resuming():
    before = torch.get_num_threads()
    with reproducibly(3, seed=0):
        assert {torch.get_num_threads()} == {pool["num_threads"] for pool in threadpool_info()} == {3}
    assert torch.get_num_threads() == before
    compare("--agents random --seeds 1 --threads 2")
    compare("--agents random --seeds 2")
    assert '"threads": 2' in Path("results/runs", results()[0]["setup"], "seed-1.json").read_text()


def test_a_cluster_that_loses_a_worker_gives_the_serial_results(serial, folder, played, monkeypatch, tmp_path_factory):
    distributed = pytest.importorskip("distributed")
    pickled, state = [], Bank.__getstate__
    monkeypatch.setattr(Bank, "__getstate__", lambda bank: pickled.append(bank.name) or state(bank))
    elsewhere = tmp_path_factory.mktemp("workers")  # which has neither the bank nor the agent
    loopback = {"host": "127.0.0.1", "protocol": "tcp://", "dashboard_address": "127.0.0.1:0"}
    with distributed.LocalCluster(n_workers=0, **loopback) as cluster:
        command = [sys.executable, "-m", "dask", "worker", cluster.scheduler_address, "--host", "127.0.0.1"]
        command += ["--nthreads", "1", "--no-nanny", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
        shared = os.environ | {"IMPORT_LOG": str(elsewhere / "imports")}
        workers = [
            subprocess.Popen([*command, "--local-directory", elsewhere], cwd=elsewhere, env=shared | own)
            for own in ({"DIE_AT": "any"}, {})
        ]
        try:
            cluster.wait_for_workers(2, timeout=120)
            compare(f"--cluster {cluster.scheduler_address} {FLAGS} --agents own.agent:Mine --seeds 8 --out mine")
            assert [worker.poll() for worker in workers] == [-signal.SIGKILL, None]
            imports = (elsewhere / "imports").read_text().split()
            assert sorted(map(int, imports)) == sorted(worker.pid for worker in workers)
            assert pickled == ["things"]
            compare(f"--cluster {cluster.scheduler_address} {FLAGS}")
            assert not cluster.scheduler.worker_plugins.keys() - {"shuffle"}
        finally:
            for worker in workers:
                worker.kill()
                worker.wait()
    assert not played
    assert untimed("results") == serial
    compare(f"{FLAGS} --agents own.agent:Mine --seeds 8 --out alone")
    assert untimed("mine") == untimed("alone")


def test_a_scheduler_that_does_not_answer_is_named(monkeypatch):
    pytest.importorskip("distributed")
    monkeypatch.setattr("apl_bench.runner.cluster.CONNECT_SECONDS", 0.2)
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        address = f"tcp://127.0.0.1:{deaf.getsockname()[1]}"
        assert f"No Dask scheduler answers at {address}" in compare(f"--cluster {address}", fails=True)


def test_without_dask_the_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "distributed", None)
    monkeypatch.delitem(sys.modules, "apl_bench.runner.cluster", raising=False)
    assert "apl-gym[cluster]" in compare("--cluster tcp://127.0.0.1:1", fails=True)
