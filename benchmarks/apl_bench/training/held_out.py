"""Leave one set out: train `learned` on the other sets, and score it beside other agents on the one left out."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import scipy.stats
from rich.table import Table

import apl_agents
from apl_gym.bank.bank import Bank
from apl_gym.env import ActivePromptEnv

Areas = dict[str, np.ndarray]  # in %, for each agent and seed


def areas_on(
    bank: Bank, agents: Mapping[str, Mapping[str, Any]], seeds: int, pool_share: float, **keywords: Any
) -> Areas:
    """Each seed keeps its own `pool_share` of the pool, for all agents alike.

    On one pool, `learned` and `herding` pick the same rows whatever the seed, so twenty seeds would be one episode.
    """
    areas = {name: np.empty(seeds) for name in agents}
    for seed in range(seeds):
        env = ActivePromptEnv(data=part_of_pool(bank, pool_share, seed), **keywords)
        for name, settings in agents.items():
            areas[name][seed] = 100 * area(apl_agents.make(name, env, seed, **settings), env, seed)
    return areas


def area(agent: apl_agents.Agent, env: Any, seed: int) -> float:
    """The area under the learning curve: the mean accuracy after each query."""
    agent.reset(seed)
    (observation, _), accuracies = env.reset(seed=seed), []
    while env.is_running:
        action = agent.compute_action(observation)
        observation, _, _, _, info = env.step(action)
        accuracies.append(info["accuracy"])
    return float(np.mean(accuracies))


def part_of_pool(bank: Bank, share: float, seed: int) -> Bank:
    rows = np.sort(np.random.default_rng(seed).permutation(len(bank.pool))[: max(1, round(share * len(bank.pool)))])
    parts = {name: array[rows] for name, array in vars(bank).items() if name.startswith("pool") and array is not None}
    return dataclasses.replace(bank, **parts)


def lead(ours: np.ndarray, theirs: np.ndarray) -> tuple[float, float]:
    """The mean of the paired differences, and half the width of its 95% interval by Student's t."""
    gaps = ours - theirs
    return float(gaps.mean()), float(scipy.stats.t.ppf(0.975, len(gaps) - 1) * scipy.stats.sem(gaps))


def table(names: Sequence[str], results: Sequence[Areas]) -> Table:
    """A column for each set, and one for their mean, seed by seed."""
    agents = list(results[0])
    columns = [*results, {agent: np.mean([areas[agent] for areas in results], axis=0) for agent in agents}]
    shown = Table("area under the curve, %", *names, "mean", caption="± is a 95% interval over paired seeds")
    for agent in agents:
        shown.add_row(agent, *(f"{areas[agent].mean():.2f}" for areas in columns), end_section=agent == agents[-1])
    for rival in (agent for agent in agents if agent != "learned"):
        leads = (lead(areas["learned"], areas[rival]) for areas in columns)
        shown.add_row(f"learned − {rival}", *(f"{mean:+.2f} ± {margin:.2f}" for mean, margin in leads))
    return shown
