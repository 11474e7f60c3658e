"""Measure the private memory (USS) of each env in a vector env, as Linux reports it."""

import os
import re
import tempfile
from pathlib import Path
from typing import Annotated, Any

import gymnasium as gym
import typer

from apl_gym.errors import AplError


def private_megabytes(process: int | str = "self") -> float:
    """Return the memory that a process shares with no other, in MB."""
    report = Path(f"/proc/{process}/smaps_rollup").read_text(encoding="ascii")
    return sum(map(int, re.findall(r"Private_(?:Clean|Dirty):\s+(\d+) kB", report))) * 1024 / 1e6


def make_stepped_envs(data: Any, count: int, mode: str) -> Any:
    """Make a "sync" or "async" vector env of `count` envs, and take one step in it."""
    from apl_gym.wrappers import Shortlist

    options = {"context": "spawn"} if mode == "async" else {}
    keywords = {"data": data, "learner": "residual", "max_candidates": 1000, "device": "cpu"}
    envs = gym.make_vec("apl_gym:APL-Custom-v0", count, mode, options, [Shortlist], **keywords)
    envs.reset(seed=0)
    envs.step(envs.action_space.sample())
    return envs


def async_worker_megabytes(data: Any) -> float:
    """Return the private memory of a worker process of an async vector env."""
    envs = make_stepped_envs(data, 2, "async")
    megabytes = max(private_megabytes(process.pid) for process in envs.processes)
    envs.close()
    return megabytes


def sync_env_megabytes(data: Any) -> float:
    """Return the private memory that one more env adds to this process."""
    first = make_stepped_envs(data, 2, "sync")  # with two, a mapped file's pages count as shared already
    before = private_megabytes()
    second = make_stepped_envs(data, 1, "sync")
    megabytes = private_megabytes() - before
    for envs in (first, second):
        envs.close()
    return megabytes


def worker_memory(pool: Annotated[int, typer.Option(help="Rows of the made-up bank.", min=1000)] = 150_000) -> None:
    """Open a large bank as a file and as a `Bank` in memory, in sync and async vector envs."""
    if not Path("/proc/self/smaps_rollup").exists():
        raise AplError("This measurement needs Linux's /proc.")
    from apl_gym.bank.npz import save_bank
    from apl_perf.synthetic import random_bank

    names = [f"class {number}" for number in range(10)]
    bank = random_bank(names, pool, 1000, 512)
    print(f"The bank has {bank.pool.nbytes / 1e6:.0f} MB. An env's own memory, in MB:")
    with tempfile.TemporaryDirectory() as folder:
        os.environ["APL_CACHE"] = folder
        save_bank(bank, file := Path(folder) / "bank.npz")
        for name, data in (("1,000 rows", random_bank(names, 1000, 1000, 512)), ("file", file), ("in memory", bank)):
            worker, extra = async_worker_megabytes(data), sync_env_megabytes(data)
            print(f"{name:>10}: async worker {worker:4.0f}, one more sync env {extra:4.0f}")
