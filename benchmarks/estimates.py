"""Compare `apl compare`'s estimate of the time with the processor time that the runs then take, on one thread."""

import argparse
import tempfile
import time
from pathlib import Path

from apl_bench.experiment import Experiment
from apl_bench.runner.estimate import seconds_by_setup
from apl_bench.runner.executors import Job, play_job
from apl_bench.runner.grid import expand
from apl_bench.runner.planning import Planner

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--data", default="demo-clip")
parser.add_argument("--learner", default="residual", help="Names, with commas between.")
parser.add_argument("--agents", default="psp,random,badge_pcb,coreset,alfa_mix,gcnal,herding,learned")
parser.add_argument("--rounds", type=int, default=8)
flags = parser.parse_args()

print("| learner | agent | estimate, s | run, s | ratio |\n|---|---|---|---|---|")
for learner in flags.learner.split(","):
    for agent in flags.agents.split(","):
        settings = {"learner": learner, "rounds": flags.rounds}
        experiment = Experiment(data=[flags.data], agents=[agent], seeds=1, settings=settings)
        plan = Planner(experiment, threads=1).plan(expand(experiment))
        [setup] = plan.setups.values()
        with tempfile.TemporaryDirectory() as folder:
            job = Job(setup=setup, seed=0, overlap=True, keep_model=False, root=Path(folder))
            estimate, start = sum(seconds_by_setup([job], plan)[setup.id]), time.process_time()
            error = play_job(job, plan.envs).record.error
            run = time.process_time() - start
        print(error or f"| {learner} | {agent} | {estimate:.2f} | {run:.2f} | {estimate / run:.2f} |", flush=True)
