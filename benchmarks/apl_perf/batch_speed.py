"""Time `APL-Tasks-v0` as one batch and one task at a time, with its resets and its validation reward."""

import statistics
import time
from collections.abc import Callable
from typing import Annotated, Any, NamedTuple

import numpy as np
import torch
import typer

from apl_gym.envs.tasks import FAMILIES
from apl_gym.envs.vector import TaskVectorEnv
from apl_gym.wrappers.task_sampler import TaskSampler

TARGET = 5000
TASKS = FAMILIES["clean"] | {"pool_per_class": 30}
"""Ten classes, 300 candidates, and eight rounds of ten."""
_SINGLE_EPISODES = 8


class Rate(NamedTuple):
    """The rounds in one repeat, and the median rounds in a second of the clock and of the process's CPU time."""

    steps: int
    by_clock: float
    by_cpu: float


def measure(play: Callable[[], int], repeats: int) -> Rate:
    """Time `play`, which returns the rounds that it played, after one call to warm up."""
    steps, by_clock, by_cpu = play(), [], []
    for _ in range(repeats):
        clock, cpu = time.perf_counter(), time.process_time()
        steps = play()
        by_clock.append(steps / (time.perf_counter() - clock))
        by_cpu.append(steps / max(time.process_time() - cpu, 1e-9))
    return Rate(steps, statistics.median(by_clock), statistics.median(by_cpu))


def batch_episodes(envs: TaskVectorEnv) -> Callable[[], int]:
    """Return a function that plays an episode of every task with random scores, and the autoreset that follows."""
    rng = np.random.default_rng(0)
    envs.reset(seed=0)

    def play() -> int:
        steps = 0
        for _ in range(envs.sizes.rounds + 1):
            steps += int(envs.batch.running.sum())  # the call in which a task is reset is not a step
            envs.step(rng.random((envs.num_envs, envs.sizes.rows), np.float32))
        return steps

    return play


def single_episodes(env: TaskSampler, episodes: int = _SINGLE_EPISODES) -> Callable[[], int]:
    """Return a function that plays some episodes with random weights, each from its reset."""
    rng = np.random.default_rng(0)
    env.reset(seed=0)

    def play() -> int:
        steps = 0
        for _ in range(episodes):
            env.reset()
            while env.is_running:
                env.step(rng.random(env.task.pool_size))
                steps += 1
        return steps

    return play


def batch_speed(
    data: Annotated[str, typer.Option(help="Sets' names or embedding files, with commas between.")] = "demo-clip",
    num_envs: Annotated[int, typer.Option(help="Tasks in the batch.", min=1)] = 256,
    threads: Annotated[int, typer.Option(help="Torch's threads.", min=1)] = 2,
    repeats: Annotated[int, typer.Option(help="Timed episodes of each task.", min=1)] = 9,
    device: Annotated[str, typer.Option(help="cpu, cuda, cuda:N or mps.")] = "cpu",
) -> None:
    """Print the steps a second of the single and of the batched environment, on the same kind of task."""
    torch.set_num_threads(threads)
    shared: dict[str, Any] = {"data": data.split(","), "device": device, "views": 0}
    typer.echo(f"Ten classes, 300 candidates and eight rounds of ten, on {data}; {device}, threads: {threads}.")
    typer.echo("| environment | steps a second | steps a CPU-second |\n|---|---|---|")

    def report(name: str, play: Callable[[], int]) -> None:
        rate = measure(play, repeats)
        typer.echo(f"| {name} | {rate.by_clock:,.0f} | {rate.by_cpu:,.0f} |")

    report("one task at a time", single_episodes(TaskSampler(tasks=TASKS, **shared)))
    batches: dict[str, dict[str, Any]] = {
        f"a batch of {num_envs}": {"tasks": TASKS},
        "a batch with `full_state=True, copy=False`": {"tasks": TASKS, "full_state": True, "copy": False},
        "a batch of all families": {"tasks": TASKS | {"families": "all"}},
    }
    for name, keywords in batches.items():
        report(name, batch_episodes(TaskVectorEnv(num_envs, **shared, **keywords)))
    typer.echo(f"The target for the plain batch is {TARGET:,} steps a second on two cores.")
