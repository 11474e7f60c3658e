"""Runs `apl` in this process, and reads what it wrote."""

import csv
import importlib.util
import math
import shlex
import shutil
import sys
from pathlib import Path

from typer.testing import CliRunner

from apl_app.cli import app
from apl_bench.results.records import Result
from apl_gym.utils import code_digest

EXAMPLES = Path(__file__).resolve().parents[1] / "examples"
ENV_PLUGINS = ("learner", "reward", "oracle", "wrapper", "rule")
PLUGIN_FLAGS = (
    "--agents own_agent:Novel --learner own_learner:ClassMeans --reward own_reward:WorstClassGain "
    "--oracle own_oracle:Hasty --wrappers own_wrapper:Novelty "
    "--rules own_rule:DenseDoubt,random --set shortlist_size=20"
)
NOVEL = """
import apl_agents

class Novel(apl_agents.Agent):
    def weights(self, state):
        return state.extras["novelty"]

    def observe(self, obs, action, reward, next_obs, terminated):
        self.reward = reward

    def pop_metrics(self):
        return {"twice_the_reward": 2 * self.reward}
"""


def apl(*words, fails=False):
    result = CliRunner().invoke(app, list(words), catch_exceptions=False)
    assert result.exit_code == fails, result.output
    return result.output


def compare(flags, fails=False):
    usual = ["--data", "things.npz", "--learner", "residual", "--rounds", "3"]
    return apl("compare", *usual, *shlex.split(flags), fails=fails)


def results(path="results/results.csv", **wanted):
    with Path(path).open(newline="", encoding="utf-8") as file:
        return [row for row in csv.DictReader(file) if wanted.items() <= row.items()]


def untimed(folder):
    """All of a results.csv that two runs of one command must agree on."""
    return [row | {"seconds": ""} for row in results(f"{folder}/results.csv")]


def write_plugins(folder="."):
    """Put the modules of `PLUGIN_FLAGS` in a folder: the examples, and an agent that needs the wrapper's key."""
    Path(folder).mkdir(exist_ok=True)
    for kind in ENV_PLUGINS:
        shutil.copy(EXAMPLES / f"own_{kind}.py", folder)
    Path(folder, "own_agent.py").write_text(NOVEL)
    forget_plugins()


def forget_plugins():
    """As a new command would start: without them. Other tests may have imported the examples too."""
    for kind in ("agent", *ENV_PLUGINS):
        sys.modules.pop(f"own_{kind}", None)


def edit_plugin(module, old, new):
    source = Path(f"{module}.py").read_text(encoding="utf-8")
    assert old in source
    Path(f"{module}.py").write_text(source.replace(old, new), encoding="utf-8")
    forget_plugins()


def edit_built_in(monkeypatch, module, old, new):
    """Let the digests of the code see an edit of one of apl-gym's modules. What runs stays as it is."""
    read = code_digest._source_in_use
    assert old in Path(importlib.util.find_spec(module).origin).read_text(encoding="utf-8")

    def edited(name, file):
        return read(name, file).replace(old.encode(), new.encode()) if name == module else read(name, file)

    monkeypatch.setattr(code_digest, "_source_in_use", edited)


def made_up_results(finals, data="a", **facts):
    """Two rounds for each agent and seed, from 0.2 to the final accuracy given. None is a run that failed."""
    usual = {"learner": "residual", "self_training": False, "backbone": "b", "preset": "default", "split": "given"}
    usual |= {"evaluated_on": "test", "learned_from_validation": False, "settings": "{}", "schedule": "none"}
    usual |= {"data": data, "reward": 0.0, "seconds": 1.0, "pseudo_labels": 0, "pseudo_accuracy": 0.0, **facts}
    made = []
    for agent, values in finals.items():
        for seed, final in enumerate(values):
            run = usual | {"agent": agent, "seed": seed}
            if final is None:
                made.append(Result(**run, round=1, labels=0, accuracy=math.nan, status="failed", error="<i>oops"))
            else:
                made += [Result(**run, round=n, labels=10 * n, accuracy=float(x)) for n, x in enumerate((0.2, final))]
    return made
