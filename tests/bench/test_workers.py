"""What becomes of runs when workers die or have other code, and which GPU a worker takes.

The Dask workers here are threads of this process. test_parallel.py has real ones.
"""

import asyncio
import contextlib
import types

import pytest
import torch
from commands import results

from apl_bench.experiment import Experiment
from apl_bench.runner import gpus
from apl_bench.runner.session import run_experiment
from apl_gym.errors import AplError

pytestmark = pytest.mark.usefixtures("folder")


@pytest.fixture
def cluster(monkeypatch):
    """A scheduler on loopback. `play` runs four seeds on it, and `news` has what the command said."""
    distributed = pytest.importorskip("distributed")
    import dask
    from rich.console import Console

    monkeypatch.setattr("apl_bench.runner.cluster._SECONDS_BETWEEN_ROLL_CALLS", 0.01)
    loopback = {"host": "127.0.0.1", "protocol": "tcp://", "dashboard_address": "127.0.0.1:0"}
    with contextlib.ExitStack() as closing, distributed.LocalCluster(n_workers=0, processes=False, **loopback) as local:
        workers, news = [], []

        def wait_for(work):
            return asyncio.run_coroutine_threadsafe(work, local.loop.asyncio_loop).result(60)

        async def start(name):
            workers.append(await distributed.Worker(local.scheduler_address, host="127.0.0.1", name=name, nthreads=1))

        def say(line):
            news.append(line)
            if "The last worker is gone" in line:
                wait_for(start(len(workers)))

        def play():
            settings = {"learner": "residual", "rounds": 1}
            experiment = Experiment(data="things.npz", agents="random", seeds=4, settings=settings, overlap_seeds=0)
            console = Console(quiet=True)
            console.print = say
            return run_experiment(experiment, "results", cluster=local.scheduler_address, console=console)

        yield types.SimpleNamespace(
            play=play,
            news=news,
            close=lambda: wait_for(local.scheduler.close()),
            add=lambda name: wait_for(start(name)),
            here=distributed.get_worker,
            lose=lambda worker: wait_for(local.scheduler.remove_worker(worker.address, stimulus_id="test")),
        )
        if local.scheduler.status != distributed.Status.running:  # or closing would try to reach it for 30 s
            closing.enter_context(dask.config.set({"distributed.comm.timeouts.connect": "0.2s"}))
        for worker in workers:
            wait_for(worker.close())


def test_a_run_that_kills_its_workers_fails_alone_and_the_last_ones_death_is_told(cluster, monkeypatch):
    from apl_bench.runner.cluster import MAX_DEATHS, play_job

    def deadly(job, envs):
        if job.seed == 0:
            cluster.lose(cluster.here())
        return play_job(job, envs)

    monkeypatch.setattr("apl_bench.runner.cluster.play_job", deadly)
    cluster.add("first")
    assert [record.seed for record in cluster.play().failed] == [0]
    assert [row["seed"] for row in results(status="finished", round="1")] == ["1", "2", "3"]
    assert sum("died while it played things, random, seed 0" in line for line in cluster.news) == MAX_DEATHS
    assert any("The last worker is gone, with 4 episodes to play" in line for line in cluster.news)


def test_a_worker_with_other_code_plays_nothing(cluster, monkeypatch):
    from apl_bench.runner import code

    def code_of_worker(*run, usual=code.run_code):
        return usual(*run) | ({"apl_gym/core/episode.py": "other"} if cluster.here().name == "stale" else {})

    monkeypatch.setattr(code, "run_code", code_of_worker)
    cluster.add("stale")
    with pytest.raises(AplError, match=r"No worker can play the last 4 episodes.*in apl_gym/core/episode\.py"):
        cluster.play()
    assert not results()
    cluster.add("current")
    assert not cluster.play().failed
    assert len(results(round="1")) == 4


def test_a_worker_without_the_gpu_fails_no_run(cluster, monkeypatch):
    monkeypatch.setattr("apl_bench.runner.cluster.ClusterExecutor.hardware", lambda *_: ("cuda:99", "fp32"))
    cluster.add("without")
    with pytest.raises(AplError, match="it has no device cuda:99"):
        cluster.play()
    assert not results()


def test_a_scheduler_that_stops_ends_the_command_and_loses_nothing(cluster, monkeypatch):
    monkeypatch.setattr("apl_bench.runner.cluster.CONNECT_SECONDS", 0.5)
    monkeypatch.setattr("apl_bench.runner.session._Progress.run_finished", lambda *_: cluster.close())
    cluster.add("only")
    with pytest.raises(AplError, match=r"is gone\. What was finished is kept"):
        cluster.play()
    assert {row["status"] for row in results()} == {"finished"}


def test_the_workers_of_a_machine_take_its_gpus_in_turn(monkeypatch):
    taken = []
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "set_device", taken.append)

    def start_worker(device="cuda"):
        gpus._worker_number.cache_clear()
        monkeypatch.setattr(gpus, "_held_until_exit", held := everything.enter_context(contextlib.ExitStack()))
        gpus.take_own_gpu(device)
        gpus.take_own_gpu(device)  # its second run
        return held

    with contextlib.ExitStack() as everything:
        everything.callback(gpus._worker_number.cache_clear)
        _, second, _ = start_worker(), start_worker(), start_worker()
        second.close()
        start_worker()
        start_worker("cuda:1")
    assert taken == [0, 0, 1, 1, 0, 0, 1, 1]
