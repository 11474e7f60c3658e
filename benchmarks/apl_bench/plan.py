"""What a comparison will run, checked before any of it does."""

import dataclasses
import json
from collections.abc import Mapping, Sequence
from typing import Any

import apl_agents
from apl_bench.experiment import check_names
from apl_bench.runner.rollout import Entry
from apl_gym.core.state import Task
from apl_gym.envs.active_prompt import ActivePromptEnv
from apl_gym.errors import InputError
from apl_gym.learners.coop import CoOp

SEEDS, SEEDS_WHEN_SLOW = 5, 1
_SMALL_TASK = Task(
    pool_size=2,
    n_classes=2,
    dim=2,
    query_size=1,
    rounds=1,
    preset="default",
    device="cpu",
    sampling="multinomial",
    reward_has_indicator=True,
)


def plan(agents: Sequence[str], data: Sequence[str], keywords: Mapping[str, Any]) -> list[Entry]:
    """Every agent on every data set. A keyword named after an agent holds that agent's settings."""
    check_names("agent", agents)
    check_names("data set", data)
    for agent in agents:
        check_agent_settings(agent, keywords.get(agent, {}))
    if "data" in keywords:
        raise InputError("The data is not a setting. Give it as --data.")
    env_keywords = {name: value for name, value in keywords.items() if name not in agents}
    entries = []
    for source in data:
        env = ActivePromptEnv(**env_keywords, data=source)
        for agent in agents:
            entry = Entry(
                data=source,
                env=env,
                agent=agent,
                agent_settings=keywords.get(agent, {}),
                changed_settings=as_record(keywords),
            )
            entry.make_agent(0)  # a user's agent may refuse, and should before the others have run
            entries.append(entry)
    return _named_briefly(entries)


def as_record(keywords: Mapping[str, Any]) -> str:
    """The `settings` column."""
    changed = {name: value for name, value in keywords.items() if name not in ("data_root", "learner", "preset")}
    return json.dumps(changed, sort_keys=True, default=str, ensure_ascii=False)


def check_agent_settings(agent: str, settings: object) -> None:
    """Before any image is embedded. Only the built-in agents are sure to accept a task that is made up."""
    if not isinstance(settings, Mapping):
        raise InputError(f"Name one of the agent's settings, as in {agent}.NAME={settings}.")
    if taken := sorted(settings.keys() & {"name", "env", "task", "seed", "base"}):
        raise InputError(f"{agent}.{taken[0]} is not a setting: the comparison chooses it.")
    if ":" not in agent:
        own = {name: value for name, value in settings.items() if name != "checkpoint"}  # it suits only the real task
        apl_agents.make(agent, _SMALL_TASK, 0, **own)


def _named_briefly(entries: list[Entry]) -> list[Entry]:
    """Data sets go by their banks' names, unless two share one."""
    names = {entry.data: entry.env.bank.name for entry in entries}
    if len(set(names.values())) < len(names):
        return entries
    return [dataclasses.replace(entry, data=names[entry.data]) for entry in entries]


def default_seeds(entries: Sequence[Entry]) -> int:
    is_slow = any(isinstance(entry.env.learner, CoOp) and entry.env.task.device == "cpu" for entry in entries)
    return SEEDS_WHEN_SLOW if is_slow else SEEDS
