"""From a name to an agent."""

import dataclasses
import difflib
import importlib
import inspect
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

import gymnasium as gym

from apl_agents.base import Agent, task_of
from apl_agents.heuristics.alfa_mix import AlfaMix
from apl_agents.heuristics.diversity import Badge, Coreset
from apl_agents.heuristics.gcnal import GCNAL
from apl_agents.heuristics.herding import Herding
from apl_agents.heuristics.pcb import PCB, PCBSettings
from apl_agents.heuristics.simple import Entropy, Margin, Random
from apl_agents.learned.policy import Learned
from apl_agents.psp.agent import PSP
from apl_gym.core.state import Task
from apl_gym.errors import InputError, unknown_name

AGENTS: dict[str, type[Agent]] = {
    "psp": PSP,
    "random": Random,
    "entropy": Entropy,
    "margin": Margin,
    "coreset": Coreset,
    "badge": Badge,
    "alfa_mix": AlfaMix,
    "gcnal": GCNAL,
    "herding": Herding,
    "learned": Learned,
}
PCB_SUFFIX = "_pcb"


@dataclasses.dataclass(frozen=True)
class Method:
    """What a name stands for."""

    agent_class: type[Agent]
    balanced: bool  # whether PCB goes around it

    @property
    def self_training(self) -> bool:
        """Whether the method is published with self-training."""
        return bool(self.agent_class.self_training)


def resolve(name: str) -> Method:
    """Check a name without an environment: one of `AGENTS`, or `module:Class`, either with or without `_pcb`."""
    if not isinstance(name, str):
        raise InputError(f"An agent's name must be a string, such as 'psp' or 'module:Class', not {name!r}.")
    base = name.removesuffix(PCB_SUFFIX)
    if ":" not in base and base not in AGENTS:
        raise unknown_name("agent", name, (known + suffix for known in AGENTS for suffix in ("", PCB_SUFFIX)))
    return Method(_own_class(base) if ":" in base else AGENTS[base], balanced=base != name)


def make(name: str, env: gym.Env | Task, seed: int | None = None, **settings: Any) -> Agent:
    """A new agent for `env`. For a `_pcb` name, `settings` may mix PCB's with those of the agent inside."""
    method = resolve(name)
    pcb_names = [field.name for field in dataclasses.fields(PCBSettings)] if method.balanced else []
    pcb_settings = {key: settings.pop(key) for key in pcb_names if key in settings}
    for key in settings:
        if difflib.get_close_matches(key, pcb_names, cutoff=0.9):
            raise unknown_name("PCB setting", key, pcb_names)
    agent = method.agent_class(task_of(env), seed=seed, **settings)
    if method.balanced:
        agent = PCB(agent, seed, **pcb_settings)
    agent.reset(seed)
    return agent


def _own_class(name: str) -> type[Agent]:
    module_name, _, class_name = name.partition(":")
    if not all(part.isidentifier() for part in (*module_name.split("."), class_name)) or module_name.endswith(".py"):
        raise InputError(f"Agent {name!r} is not of the form module:Class. For my_agent.py, write my_agent:MyAgent.")
    module = _import_from_current_folder(module_name)
    if not hasattr(module, class_name):
        agents = [key for key, value in vars(module).items() if _is_agent(value) and not inspect.isabstract(value)]
        if not agents:
            raise InputError(f"{module!r} has no {class_name!r}, nor any other subclass of apl_agents.Agent.")
        raise unknown_name(f"agent class in {module_name}:", class_name, agents)
    found = getattr(module, class_name)
    if not _is_agent(found):
        raise InputError(f"{name} must be a subclass of apl_agents.Agent.")
    if inspect.isabstract(found):
        raise InputError(f"{name} must define {', '.join(sorted(found.__abstractmethods__))}.")
    return found


def _is_agent(value: object) -> bool:
    return isinstance(value, type) and issubclass(value, Agent)


def _import_from_current_folder(name: str) -> ModuleType:
    folder = str(Path.cwd())
    sys.path.insert(0, folder)  # an installed command does not have it on the path
    importlib.invalidate_caches()
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise  # a fault inside the user's module, whose traceback they need
        raise InputError(f"There is no module {name!r} in {folder}, or among the installed packages.") from None
    finally:
        sys.path.remove(folder)
