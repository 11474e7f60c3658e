"""Leave one set out: train `learned` on the other sets, and score it beside other agents on the one left out."""

import dataclasses
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from rich.table import Table

import apl_agents
from apl_bench.analysis import stats
from apl_gym.bank.bank import Bank
from apl_gym.envs.active_prompt import ActivePromptEnv

Areas = dict[str, np.ndarray]  # in %, for each agent and seed


def areas_on(
    bank: Bank, agents: Mapping[str, Mapping[str, Any]], seeds: int, pool_share: float, **keywords: Any
) -> Areas:
    """Each seed keeps its own `pool_share` of the pool, for all agents alike.

    On one pool, `learned` and `herding` pick the same rows whatever the seed, so twenty seeds would be one episode.
    """
    areas = {name: np.empty(seeds) for name in agents}
    for seed in range(seeds):
        with warnings.catch_warnings(action="ignore", category=UserWarning):  # said once already, of the whole bank
            env = ActivePromptEnv(data=part_of_pool(bank, pool_share, seed), **keywords)
        for name, settings in agents.items():
            areas[name][seed] = 100 * area(apl_agents.make(name, env, seed, **settings), env, seed)
    return areas


def area(agent: apl_agents.Agent, env: Any, seed: int) -> float:
    """Under the learning curve of one episode, as reports measure it. The agent is told no reward."""
    agent.reset(seed)
    observation, info = env.reset(seed=seed)
    curve = [(info["labels_used"], info["accuracy"])]
    while env.is_running:
        observation, _, _, _, info = env.step(agent.compute_action(observation))
        curve.append((info["labels_used"], info["accuracy"]))
    return float(stats.area(*np.transpose(curve)))


def part_of_pool(bank: Bank, share: float, seed: int) -> Bank:
    rows = np.sort(np.random.default_rng(seed).permutation(len(bank.pool))[: max(1, round(share * len(bank.pool)))])
    parts = {name: array[rows] for name, array in vars(bank).items() if name.startswith("pool") and array is not None}
    return dataclasses.replace(bank, **parts)


def table(names: Sequence[str], results: Sequence[Areas]) -> Table:
    """A column for each set, and for several sets one for their mean, seed by seed."""
    agents = list(results[0])
    columns, headings = list(results), list(names)
    if len(results) > 1:
        columns.append({agent: np.mean([areas[agent] for areas in results], axis=0) for agent in agents})
        headings.append("mean")
    shown = Table("area, %", *headings, caption="± is a 95% interval over paired seeds")
    for agent in agents:
        shown.add_row(agent, *(f"{areas[agent].mean():.2f}" for areas in columns), end_section=agent == agents[-1])
    for rival in (agent for agent in agents if agent != "learned"):
        leads = (stats.band(areas["learned"] - areas[rival]) for areas in columns)
        shown.add_row(f"learned − {rival}", *(f"{mean:+.2f} ± {margin:.2f}" for mean, margin in leads))
    return shown
