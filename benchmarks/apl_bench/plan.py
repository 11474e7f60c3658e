"""What a comparison will run, checked before any of it does."""

import dataclasses
import json
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import apl_agents
from apl_bench.runs import Entry
from apl_gym.env import ActivePromptEnv
from apl_gym.errors import InputError
from apl_gym.learners.coop import CoOp

_SEEDS, _SEEDS_WHEN_SLOW = 5, 1


def plan(agents: Sequence[str], data: Sequence[str], keywords: Mapping[str, Any]) -> list[Entry]:
    """Every agent on every data set. A keyword named after an agent holds that agent's settings.

    Unless `keywords` has `self_training`, each agent runs as it was published.
    """
    for kind, names in (("agent", agents), ("data set", data)):
        if not names:
            raise InputError(f"Name at least one {kind}.")
        if repeated := [name for name, count in Counter(names).items() if count > 1]:
            raise InputError(f"The {kind} {repeated[0]!r} is named twice.")
    published = {agent: apl_agents.resolve(agent).self_training for agent in agents}
    env_keywords = {name: value for name, value in keywords.items() if name not in agents}
    changed = {name: value for name, value in keywords.items() if name not in ("data_root", "learner", "preset")}
    entries = []
    for source in data:
        envs: dict[bool, ActivePromptEnv] = {}
        for agent in agents:
            self_training = env_keywords.get("self_training", published[agent])
            if self_training not in envs:
                own: dict[str, Any] = {"data": source, "self_training": self_training}
                envs[self_training] = ActivePromptEnv(**env_keywords | own)
            agent_settings = keywords.get(agent, {})
            if not isinstance(agent_settings, Mapping):
                raise InputError(f"Name one of the agent's settings, as in {agent}.NAME={agent_settings}.")
            entry = Entry(
                data=source,
                env=envs[self_training],
                agent=agent,
                agent_settings=agent_settings,
                changed_settings=json.dumps(changed, sort_keys=True, default=str, ensure_ascii=False),
            )
            entry.make_agent(0)  # refuses wrong settings now, not after the other agents have run
            entries.append(entry)
    return _named_briefly(entries)


def _named_briefly(entries: list[Entry]) -> list[Entry]:
    """Data sets go by their banks' names, unless two share one."""
    names = {entry.data: entry.env.bank.name for entry in entries}
    if len(set(names.values())) < len(names):
        return entries
    return [dataclasses.replace(entry, data=names[entry.data]) for entry in entries]


def default_seeds(entries: Sequence[Entry]) -> int:
    is_slow = any(isinstance(entry.env.learner, CoOp) and entry.env.task.device == "cpu" for entry in entries)
    return _SEEDS_WHEN_SLOW if is_slow else _SEEDS
