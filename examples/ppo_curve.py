"""Train ppo_tianshou.py's policy, and compare it with `random` on new seeds.

Usage: python examples/ppo_curve.py
"""

import argparse
import copy
import time
from pathlib import Path

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from ppo_tianshou import STEPS, make_env, make_ppo, train
from scipy.stats import sem, t

import apl_agents

FIRST_SEED = 10_000  # training's four envs have the seeds 0 to 3
CHECKPOINTS = 6


def play(env, act, seeds):
    """Play episodes, and return their test accuracy in %, shape (seeds, rounds)."""
    curves = []
    for seed in range(FIRST_SEED, FIRST_SEED + seeds):
        (obs, _), done, curve = env.reset(seed=seed), False, []
        while not done:
            obs, _, done, _, info = env.step(act(obs))
            curve.append(100 * info["accuracy"])
        curves.append(curve)
    return np.array(curves)


def lead(curves, others):
    """Return the mean lead in accuracy over all rounds, paired by seed, and half the width of its 95% interval."""
    gains = (curves - others).mean(axis=1)
    return gains.mean(), t.ppf(0.975, len(gains) - 1) * sem(gains)


def trained_policies(env, data, steps):
    """Train PPO, and return copies of its policy by training step, and the CPU minutes taken."""
    ppo, policies = make_ppo(env), {}

    def keep(_, done):
        if done >= len(policies) * steps / CHECKPOINTS:
            policies[done] = policy = copy.deepcopy(ppo.policy)
            policy.is_within_training_step = False  # or it would go on exploring

    start = time.process_time()
    train(ppo, data, steps, training_fn=keep)
    return policies | {steps: ppo.policy}, (time.process_time() - start) / 60


def plot(learning, rivals, file):
    """Draw the lead over `random` by training step, and the accuracy by round."""
    figure = Figure((9, 3.4), layout="constrained")
    left, right = figure.subplots(1, 2)
    steps = list(learning)
    means, halves = np.array([lead(curves, rivals["random"]) for curves in learning.values()]).T
    left.fill_between(steps, means - halves, means + halves, alpha=0.2)
    left.plot(steps, means, "o-")
    rounds = 1 + np.arange(rivals["random"].shape[1])
    right.plot(rounds, learning[steps[-1]].mean(axis=0), "o-", label="PPO, trained")
    for (name, curves), colour in zip(rivals.items(), ("grey", "C1", "C2"), strict=True):
        left.axhline((curves - rivals["random"]).mean(), color=colour, linestyle="--")
        right.plot(rounds, curves.mean(axis=0), "--", color=colour, label=name)
    left.locator_params(axis="x", nbins=5)
    left.set(xlabel="training steps", ylabel="lead over random (points)")
    right.set(xlabel="round", ylabel="test accuracy (%)")
    right.legend(frameon=False)
    figure.savefig(file, dpi=100)


def main(data="demo", steps=STEPS, seeds=100, out=Path("results/ppo")):
    """Write curve.csv and curve.png into `out`, and return the table."""
    if seeds < 2:
        raise SystemExit("An interval needs at least two seeds.")
    out.mkdir(parents=True, exist_ok=True)
    env = make_env(data)
    policies, minutes = trained_policies(env, data, steps)
    learning = {done: play(env, policy.compute_action, seeds) for done, policy in policies.items()}
    rivals = {
        "random": play(env.env, apl_agents.make("random", env, seed=0).compute_action, seeds),
        "shortlist, equal scores": play(env, lambda _: np.zeros(env.size), seeds),
        "margin": play(env.env, apl_agents.make("margin", env, seed=0).compute_action, seeds),
    }
    played = rivals | {f"PPO after {done} steps": curves for done, curves in learning.items()}
    rows = {
        name: (curves.mean(), curves[:, -1].mean(), *lead(curves, rivals["random"]), *lead(learning[steps], curves))
        for name, curves in played.items()
    }
    columns = ["all_rounds", "last_round", "over_random", "over_random_95", "trained_leads", "trained_leads_95"]
    table = pd.DataFrame.from_dict(rows, orient="index", columns=columns)
    table.to_csv(out / "curve.csv", index_label="policy")
    plot(learning, rivals, out / "curve.png")
    print(f"Training took {minutes:.1f} minutes of CPU time.\n{table.round(2).to_string()}")
    return table


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", default="demo")
    parser.add_argument("--steps", type=int, default=STEPS)
    parser.add_argument("--seeds", type=int, default=100)
    parser.add_argument("--out", type=Path, default=Path("results/ppo"))
    main(**vars(parser.parse_args()))
