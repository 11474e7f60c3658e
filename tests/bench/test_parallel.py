"""Several processes, and a Dask cluster on loopback, give the results of one process."""

import multiprocessing
import os
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from commands import PLUGIN_FLAGS, apl, compare, edit_plugin, results, untimed, write_plugins
from safetensors.numpy import load_file
from threadpoolctl import threadpool_info

from apl_bench.runner.executors import reproducibly

pytestmark = [pytest.mark.usefixtures("folder"), pytest.mark.skipif(os.name != "posix", reason="it needs signals")]

AGENT = """
import os, signal, warnings, apl_agents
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
        if self.seed == 0 and os.path.exists(os.environ.get("DIE_ONCE", "")):  # as if for another's memory
            os.remove(os.environ["DIE_ONCE"])
            signal.raise_signal(signal.SIGKILL)
        warnings.warn("Mine is in doubt.")
        return score(state) * self.rng.random(len(state.indices))
"""
LARGE_AGENT = """
import functools, os, time, apl_agents

@functools.cache
def model():
    time.sleep(1.1)  # loky looks at the memory once a second
    with open("loads", "a") as file:
        print(os.getpid(), file=file)
    return b"1" * 400_000_000

class Large(apl_agents.Agent):
    def weights(self, state):
        return self.rng.random(len(state.indices)) * len(model())
"""
FLAGS = "--agents psp,badge_pcb,own.agent:Mine --noise noise.csv --seeds 3 --keep-models --set psp.hidden=8"
ONLY_MINE = "--agents own.agent:Mine --noise noise.csv --seeds 8 --keep-models"
PLUGIN_EXPERIMENT = """
data = "things.npz"
agents = "own_agent:Novel"
learners = "own_learner:ClassMeans"
seeds = 2

[settings]
rounds = 2
reward = "own_reward:WorstClassGain"
oracle = "own_oracle:Hasty"
wrappers = ["own_wrapper:Novelty"]
rules = ["own_rule:DenseDoubt"]
"""
SCRIPT = """
import os, signal, time, apl_agents
from pathlib import Path
from apl_bench.experiment import read_experiment
from apl_bench.runner.session import run_experiment

class Killer(apl_agents.Agent):
    def weights(self, state):
        while Path("results/results.csv").read_text().count("finished") < 6:
            time.sleep(0.1)
        os.kill(int(os.environ["MAIN_PID"]), signal.SIGKILL)
        time.sleep(900)

if __name__ == "__main__":
    os.environ["MAIN_PID"], home = str(os.getpid()), Path("study/plan.toml")
    only = ["own_agent:Novel", "__main__:Killer"]
    skip = lambda cell, seed: "Killer" in cell.name and seed == 0
    run_experiment(read_experiment(home), "results", home=home, only=only, jobs=2, skip=skip)
"""


def models(folder):
    """The kept classifiers' tensors, by their runs."""
    files = Path(folder).glob("runs/*/*.model/classifier.safetensors")
    return {file.relative_to(folder): {name: x.tolist() for name, x in load_file(file).items()} for file in files}


@pytest.fixture
def serial(folder):
    Path("own").mkdir()
    Path("own/__init__.py").touch()
    Path("own/agent.py").write_text(AGENT)
    Path("own/rule.py").write_text("def score(state): return state.probabilities[:, 0]")
    np.savetxt("noise.csv", np.eye(4) + 0.1, delimiter=",")
    compare(f"{FLAGS} --out serial")
    return untimed("serial")


@pytest.mark.timed
def test_jobs_give_the_serial_results_and_a_process_that_dies_fails_only_its_run(serial, played, monkeypatch):
    monkeypatch.setenv("DIE_AT", "2")
    monkeypatch.setenv("DIE_ONCE", str(shutil.copy("noise.csv", "once")))
    monkeypatch.setattr("apl_bench.runner.session.MAX_QUIET_SECONDS", 0)
    output = compare(f"{FLAGS} --jobs 2", fails=True)
    assert "2 at a time" in output
    assert "Caution: own.agent:Mine: Mine is in doubt." in output
    assert re.findall(r"badge_pcb, seed 1, round (\d) is done", output) == list("0123")
    assert not played
    assert not Path("once").exists()
    assert not multiprocessing.active_children()
    *finished, failed = untimed("results")
    assert finished == serial[:-4]
    assert (failed["status"], failed["seed"]) == ("failed", "2")
    assert "died with code -9, also when alone" in failed["error"]
    assert len(models("results")) == 8
    assert models("results").items() < models("serial").items()


def test_a_process_that_has_loaded_a_model_is_kept_for_its_next_run():
    Path("large.py").write_text(LARGE_AGENT)
    compare("--agents large:Large --seeds 4 --jobs 2")
    assert len(results(status="finished")) == 4 * 4
    assert len({*Path("loads").read_text().split()} - {str(os.getpid())}) <= 2


def test_a_script_plays_plugins_of_every_kind_in_jobs_whose_processes_end_with_it(folder):
    """The plug-ins lie beside the experiment's file, but for an agent in the script, which kills the main process."""
    write_plugins("study")
    Path("study/plan.toml").write_text(PLUGIN_EXPERIMENT)
    Path("script.py").write_text(SCRIPT)
    # The workers inherit the output's pipe, so this returns only once they have ended too.
    ended = subprocess.run([sys.executable, "script.py"], capture_output=True, text=True, timeout=600)
    assert ended.returncode == -signal.SIGKILL, ended.stderr
    apl("compare", "study/plan.toml", "--out", "serial")
    assert len(results(status="finished")) == 2 * 3
    by_seed = sorted(untimed("results"), key=lambda row: row["seed"])  # a kill leaves them as they finished
    assert by_seed == untimed("serial")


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
    from apl_bench.runner.cluster import _bank_fields

    sent = []
    monkeypatch.setattr(
        "apl_bench.runner.cluster._bank_fields", lambda bank: sent.append(bank.name) or _bank_fields(bank)
    )
    write_plugins()
    elsewhere = tmp_path_factory.mktemp("workers")  # which has neither the bank nor the plug-ins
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
            compare(f"--cluster {cluster.scheduler_address} {ONLY_MINE} --out mine")
            assert [worker.poll() for worker in workers] == [-signal.SIGKILL, None]
            imports = (elsewhere / "imports").read_text().split()
            assert sorted(map(int, imports)) == sorted(worker.pid for worker in workers)
            assert sent == ["things"]
            compare(f"--cluster {cluster.scheduler_address} {FLAGS}")
            for version in ("first", "edited"):  # the worker must not keep the first version's modules
                compare(f"--cluster {cluster.scheduler_address} {PLUGIN_FLAGS} --seeds 2 --keep-models --out {version}")
                compare(f"{PLUGIN_FLAGS} --seeds 2 --keep-models --out {version}-alone")
                edit_plugin("own_oracle", "< 0.", "< 0.9 + 0.")
            assert not cluster.scheduler.worker_plugins.keys() - {"shuffle"}
        finally:
            for worker in workers:
                worker.kill()
                worker.wait()
    assert played == [("own_agent:Novel", 0), ("own_agent:Novel", 1)] * 2  # only those without --cluster
    assert untimed("results") == serial
    assert results(agent="own.agent:Mine")[0]["cautions"] == "Mine is in doubt."
    assert models("results") == models("serial")
    for version in ("first", "edited"):
        assert (untimed(version), models(version)) == (untimed(f"{version}-alone"), models(f"{version}-alone"))
    assert results("first/results.csv")[-1]["wrong_labels"] != results("edited/results.csv")[-1]["wrong_labels"]
    compare(f"{ONLY_MINE} --out alone")
    assert untimed("mine") == untimed("alone")


def test_a_scheduler_that_does_not_answer_is_named(monkeypatch, deaf_address):
    pytest.importorskip("distributed")
    monkeypatch.setattr("apl_bench.runner.cluster.CONNECT_SECONDS", 0.2)
    assert f"No Dask scheduler answers at {deaf_address}" in compare(f"--cluster {deaf_address}", fails=True)


def test_jobs_and_a_cluster_are_refused_together(deaf_address):
    assert "not both" in compare(f"--jobs 2 --cluster {deaf_address}", fails=True)
    assert not Path("results").exists()


def test_without_dask_the_extra_is_named(monkeypatch, deaf_address):
    monkeypatch.setitem(sys.modules, "distributed", None)
    monkeypatch.delitem(sys.modules, "apl_bench.runner.cluster", raising=False)
    assert "apl-gym[cluster]" in compare(f"--cluster {deaf_address}", fails=True)
