"""Prints seeded results and run ids as JSON, through the public interface alone.

Run it before and after a change that should alter no result, on one machine, and compare the two outputs. The quick
part is also held to seeded.json by test_seeded.py.
"""

import json
import tempfile
from pathlib import Path

import gymnasium as gym
from typer.testing import CliRunner

import apl_agents
import apl_gym.wrappers
from apl_app.cli import app

AGENTS = ("random", "entropy", "margin", "coreset", "badge", "alfa_mix", "gcnal", "herding", "learned", "psp")
# With random queries, no rounding can change which rows are picked, so these repeat on any machine.
QUICK = {
    "residual": {},
    "transductive": {"learner": "transductive"},
    "no self-training": {"self_training": False},
    "likelihood reward": {"reward": "likelihood", "initial_labels": 7},
    "accuracy reward": {"reward": "accuracy", "max_candidates": 100},
    "pair noise": {"noise": "pair", "noise_rate": 0.3, "self_training": False},
    "paper preset": {"preset": "paper", "shots": 1},
    "hard pool": {"long_tail": 10, "junk": 0.3, "near_copies": 0.2, "misleading_names": 0.3, "pool_share": 0.8},
}
PROMPTS = {"precision": "fp32", "rounds": 2, "prompt": {"steps": 3}}
SLOW = {
    **{name: {"agent": name} for name in (*AGENTS, "badge_pcb", "psp_pcb", "entropy_pcb")},
    **{name: {"training": name, "noise_rate": 0.3} for name in ("gce", "joapr", "joapr_star")},
    **{name: {"learner": name, **PROMPTS} for name in ("coop", "distilled", "upl")},
    "cocoop": {"learner": "cocoop", **PROMPTS, "rounds": 1, "pool_size": 30, "test_size": 20, "self_training": False},
    "paper schedule": {**PROMPTS, "learner": "coop", "preset": "paper", "rounds": 1, "prompt": {"epochs": 2}},
}
COMPARISONS = (
    "--agents random,badge_pcb,psp --set psp.gamma=0.5 --set ust.per_class=3 --pool-share 1",
    "--agents herding --learner transductive --noise-rate 0.25 --reward accuracy --bounds 0,2 --pool-share 1",
    "--agents random --preset paper --training gce --set residual.epochs=1",
    "--agents random",
)


def episode(agent="random", **keywords):
    env = gym.make("APL-DemoCLIP-v0", **{"learner": "residual", "rounds": 3, "device": "cpu", **keywords})
    policy = apl_agents.make(agent, env, seed=1)
    obs, info = env.reset(seed=1)
    accuracy, rewards = [info["accuracy"]], []
    while env.unwrapped.is_running:
        action = policy.compute_action(obs)
        next_obs, reward, terminated, _, info = env.step(action)
        policy.observe(obs, action, reward, next_obs, terminated)
        accuracy.append(info["accuracy"])
        rewards.append(reward)
        obs = next_obs
    return {"rows": env.unwrapped.labelled_rows.tolist(), "accuracy": accuracy, "rewards": rewards}


def shortlist():
    env = apl_gym.wrappers.Shortlist(gym.make("APL-DemoCLIP-v0", learner="residual", device="cpu"))
    env.reset(seed=1)
    obs = env.step(range(env.size))[0]
    return {"slots": env.slots.ravel().tolist(), "sum": float(obs.sum())}


def task_sampler():
    env = apl_gym.wrappers.TaskSampler(["demo", "demo-clip"], device="cpu")
    return [float(env.reset(seed=seed)[0]["probabilities"].var()) for seed in range(4)]


def run_ids(flags):
    """The half of each id that stands for the settings. The other changes with the source."""
    with tempfile.TemporaryDirectory() as folder:
        usual = ["compare", "--learner", "residual", "--rounds", "1", "--seeds", "1", "--device", "cpu"]
        usual += ["--precision", "fp32"]  # "auto" depends on the processor, and is part of the id
        result = CliRunner().invoke(app, [*usual, *flags.split(), "--out", folder], catch_exceptions=False)
        assert result.exit_code == 0, result.output
        return sorted(path.name.partition("-")[0] for path in Path(folder, "runs").glob("*/"))


if __name__ == "__main__":
    record = {name: episode(**keywords) for name, keywords in (QUICK | SLOW).items()}
    record |= {"shortlist": shortlist(), "task sampler": task_sampler()}
    record |= {flags: run_ids(flags) for flags in COMPARISONS}
    print("{\n" + ",\n".join(f"{json.dumps(name)}: {json.dumps(value)}" for name, value in record.items()) + "\n}")
