"""Compare the estimate of an episode's time with the processor time that it then takes."""

import itertools
import tempfile
import time
from pathlib import Path
from typing import Annotated

import typer

from apl_bench.experiment import Experiment
from apl_bench.runner.estimate import seconds_by_setup
from apl_bench.runner.executors import Job, play_job
from apl_bench.runner.grid import expand
from apl_bench.runner.planning import Planner

_AGENTS = "psp,random,badge_pcb,coreset,alfa_mix,gcnal,herding,learned"


def estimates(
    data: Annotated[str, typer.Option(help="The data set.")] = "demo-clip",
    learner: Annotated[str, typer.Option(help="Names, with commas between.")] = "residual",
    agents: Annotated[str, typer.Option(help="Names, with commas between.")] = _AGENTS,
    rounds: Annotated[int, typer.Option(min=1)] = 8,
) -> None:
    """Estimate and then play one episode of each learner and agent, on one thread, and print both times."""
    print("| learner | agent | estimate, s | run, s | ratio |\n|---|---|---|---|---|")
    for name, agent in itertools.product(learner.split(","), agents.split(",")):
        experiment = Experiment(data=[data], agents=[agent], seeds=1, settings={"learner": name, "rounds": rounds})
        plan = Planner(experiment, threads=1).plan(expand(experiment))
        [setup] = plan.setups.values()
        with tempfile.TemporaryDirectory() as folder:
            job = Job(setup=setup, seed=0, overlap=True, keep_model=False, root=Path(folder))
            estimate, start = sum(seconds_by_setup([job], plan)[setup.id]), time.process_time()
            error = play_job(job, plan.envs).record.error
            run = time.process_time() - start
        print(error or f"| {name} | {agent} | {estimate:.2f} | {run:.2f} | {estimate / run:.2f} |", flush=True)
