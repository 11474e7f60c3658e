"""Train `learned` on all data sets but one, and score it beside other agents on the one left out."""

import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from rich.console import Console
from rich.table import Table

import apl_agents
from apl_app.commands.options import option, split
from apl_app.commands.studies import Banks, Episodes, TrainSettings
from apl_bench.analysis import stats
from apl_bench.studies.train import TrainingRun, episode_area, train
from apl_gym.bank.bank import Bank
from apl_gym.bank.build import open_bank
from apl_gym.config.overrides import apply_assignments
from apl_gym.envs.active_prompt import ActivePromptEnv, check_against_data
from apl_gym.envs.keywords import resolve_settings
from apl_gym.errors import InputError
from apl_perf.synthetic import keep_rows

Areas = dict[str, np.ndarray]  # areas under learning curves in %, for each agent and seed


def leave_one_out(
    data: Banks,
    rivals: Annotated[str, option("The agents to set beside it.", True)] = "herding,badge_pcb,badge,margin,random",
    episodes: Episodes = 2048,
    seeds: Annotated[int, option("Scored episodes for each agent and set.", True, min=2)] = 20,
    pool_share: Annotated[float, option("Of the pool, drawn anew for each seed.", True, min=0.01, max=1)] = 0.8,
    learner: Annotated[str, option("The learner of the scored episodes.", True)] = "residual",
    evaluate_on: Annotated[str, option("test, or val for choosing settings.", True)] = "test",
    out: Annotated[Path, option("The folder for the trainings, which resume.", True)] = Path("trained/held-out"),
    assignments: TrainSettings = None,
) -> None:
    """Train `learned` without each set in turn, and score it on that set. --set changes the training."""
    training = apply_assignments({}, assignments or (), ["learned"])
    for name in split(rivals):
        if apl_agents.resolve(name).agent_class.learns_from_reward:
            raise InputError(f"{name} learns as it plays, and the rivals here are told no reward. Use `apl compare`.")
    scoring = {"learner": learner, "self_training": False, "evaluate_on": evaluate_on}
    banks = [open_bank(resolve_settings(data=name, views=0, **scoring)) for name in split(data)]
    names = [bank.name for bank in banks]
    if len(banks) < 2 or len(set(names)) < len(names):
        raise InputError(f"--data needs two sets or more, each with a name of its own, but has {names}.")
    for bank in banks:
        check_against_data(resolve_settings(reward="likelihood", **scoring), bank)

    console, results = Console(markup=False, highlight=False, emoji=False), []
    for bank in banks:
        run = TrainingRun("learned", [other for other in banks if other is not bank], 0, training)
        file = train(run, episodes, out.expanduser() / f"without-{bank.name}", console, check_every=0)
        console.print(f"Scoring on {bank.name}.")
        agents: dict[str, Any] = {name: {} for name in split(rivals)} | {"learned": {"checkpoint": file}}
        results.append(score_agents(bank, agents, seeds, pool_share, **scoring))
        console.print(make_table([bank.name], results[-1:]))
    console.print(make_table(names, results))


def score_agents(
    bank: Bank, agents: Mapping[str, Mapping[str, Any]], seeds: int, pool_share: float, **keywords: Any
) -> Areas:
    """Score each agent on `seeds` episodes. Each seed keeps its own `pool_share` of the pool, for all agents alike.

    On one pool, `learned` and `herding` pick the same rows whatever the seed, so twenty seeds would be one episode.
    """
    areas = {name: np.empty(seeds) for name in agents}
    for seed in range(seeds):
        with warnings.catch_warnings(action="ignore", category=UserWarning):  # said once already, of the whole bank
            env = ActivePromptEnv(data=subsample_pool(bank, pool_share, seed), **keywords)
        for name, settings in agents.items():
            areas[name][seed] = 100 * episode_area(apl_agents.make(name, env, seed, **settings), env, seed)
    return areas


def subsample_pool(bank: Bank, share: float, seed: int) -> Bank:
    """Return the bank with a random `share` of its pool."""
    rows = np.sort(np.random.default_rng(seed).permutation(len(bank.pool))[: max(1, round(share * len(bank.pool)))])
    return keep_rows(bank, "pool", rows)


def make_table(names: Sequence[str], results: Sequence[Areas]) -> Table:
    """Lay out a column for each data set and, if there are several, one for their mean, taken seed by seed."""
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
