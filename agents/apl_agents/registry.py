"""Agents by name: a built-in one, a user's `module:Class`, or `skactiveml:Strategy`, each with or without `_pcb`.

Importing this module loads no torch, so that a command can refuse a misspelt name at once.
"""

import ast
import dataclasses
import difflib
import functools
import importlib.util
import pkgutil
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import gymnasium as gym

from apl_agents.settings import (
    AlfaMixSettings,
    GCNALSettings,
    HerdingSettings,
    HerdingVariantSettings,
    LearnedSettings,
    PCBSettings,
    PSPSettings,
)
from apl_gym.config.overrides import override
from apl_gym.errors import InputError, unknown_name
from apl_gym.utils.plugins import check_plugin_name, is_plugin, load_plugin

if TYPE_CHECKING:
    from apl_agents.base import Agent
    from apl_gym.core.state import Task

AGENTS: dict[str, "str | type[Agent]"] = {
    "psp": "apl_agents.psp.agent:PSP",
    "random": "apl_agents.heuristics.simple:Random",
    "entropy": "apl_agents.heuristics.simple:Entropy",
    "margin": "apl_agents.heuristics.simple:Margin",
    "coreset": "apl_agents.heuristics.diversity:Coreset",
    "badge": "apl_agents.heuristics.diversity:Badge",
    "alfa_mix": "apl_agents.heuristics.alfa_mix:AlfaMix",
    "gcnal": "apl_agents.heuristics.gcnal:GCNAL",
    "herding": "apl_agents.heuristics.herding:Herding",
    "herding_balanced": "apl_agents.heuristics.herding_variants:BalancedHerding",
    "herding_tail": "apl_agents.heuristics.herding_variants:TailHerding",
    "herding_junk": "apl_agents.heuristics.herding_variants:JunkHerding",
    "herding_copies": "apl_agents.heuristics.herding_variants:CopiesHerding",
    "herding_noise": "apl_agents.heuristics.herding_variants:NoiseHerding",
    "herding_names": "apl_agents.heuristics.herding_variants:NamesHerding",
    "learned": "apl_agents.learned.policy:Learned",
}
"""The built-in agents. A value is a class, or its `module:Class`, which is imported on first use."""

# Repeats each class's `default_settings`, which cannot be asked without importing torch.
_SETTINGS: dict[str, type | None] = {
    "psp": PSPSettings,
    "random": None,
    "entropy": None,
    "margin": None,
    "coreset": None,
    "badge": None,
    "alfa_mix": AlfaMixSettings,
    "gcnal": GCNALSettings,
    "herding": HerdingSettings,
    "herding_balanced": HerdingVariantSettings,
    "herding_tail": HerdingVariantSettings,
    "herding_junk": HerdingVariantSettings,
    "herding_copies": HerdingVariantSettings,
    "herding_noise": HerdingVariantSettings,
    "herding_names": HerdingVariantSettings,
    "learned": LearnedSettings,
}

PCB_SUFFIX = "_pcb"
SKACTIVEML_PREFIX = "skactiveml:"


@dataclasses.dataclass(frozen=True)
class Method:
    """The agent that a name stands for.

    Attributes:
        agent_class: The agent's class. With `_pcb` it is the class of the agent inside PCB.
        balanced: Whether PCB's balance sampler wraps the agent.
        plugin: The `module:Class` of a user's agent, without `_pcb`. Its source files identify the agent. It is None
            for a built-in agent and for a scikit-activeml strategy.
        strategy: The class name of a scikit-activeml strategy, or None.
    """

    agent_class: "type[Agent]"
    balanced: bool = False
    plugin: str | None = None
    strategy: str | None = None

    @property
    def self_training(self) -> bool:
        """Whether the method is published with self-training."""
        return bool(self.agent_class.self_training)

    @property
    def library(self) -> str | None:
        """The name of the installed distribution whose version identifies the agent, or None."""
        return None if self.strategy is None else "scikit-activeml"

    def build(
        self, env: "gym.Env | gym.vector.VectorEnv | Task", seed: int | None = None, /, **settings: Any
    ) -> "Agent":
        """Create the agent. The arguments are those of `make`."""
        from apl_agents.base import task_of
        from apl_agents.heuristics.pcb import PCB

        settings, pcb_settings = split_pcb_settings(settings) if self.balanced else (settings, {})
        if self.strategy is not None:
            if "strategy" in settings:
                raise InputError(f"`strategy` is not a setting: the name {SKACTIVEML_PREFIX}{self.strategy} gives it.")
            settings["strategy"] = self.strategy
        agent = self.agent_class(task_of(env), seed=seed, **settings)
        if self.balanced:
            agent = PCB(agent, seed, **pcb_settings)
        agent.reset(seed)
        return agent


def check_agent_name(name: str) -> None:
    """Refuse a name that cannot be an agent's, without importing any agent.

    Whether the class behind `module:Class` exists is left to `resolve`.

    Args:
        name: An agent's name, as `make` takes it.

    Raises:
        InputError: If it is misspelt, its module does not exist, or it needs scikit-activeml, which is not installed.
    """
    if not isinstance(name, str):
        raise InputError(f"An agent's name must be a string, such as 'psp' or 'module:Class', not {name!r}.")
    if name.startswith("skactiveml.") and is_plugin(name):
        raise InputError(f"Name a strategy of scikit-activeml as {SKACTIVEML_PREFIX}{name.partition(':')[2]}.")
    if name.startswith(SKACTIVEML_PREFIX):
        _check_strategy_name(name.removeprefix(SKACTIVEML_PREFIX).removesuffix(PCB_SUFFIX))
    elif is_plugin(name):
        check_plugin_name(name, "agent")
    elif name.removesuffix(PCB_SUFFIX) not in AGENTS:
        raise unknown_name("agent", name, (known + suffix for known in AGENTS for suffix in ("", PCB_SUFFIX)))


def check_agent_settings(name: str, settings: Mapping[str, Any]) -> None:
    """Refuse a wrong name, or a wrong setting of PCB or of a built-in agent, without importing any agent.

    The settings of a user's agent and of a scikit-activeml strategy are checked only by `make`.

    Args:
        name: An agent's name, as `make` takes it.
        settings: The keywords that `make` would get.

    Raises:
        InputError: If the name, or a setting's name or value, is wrong.
    """
    check_agent_name(name)
    inner = name.removesuffix(PCB_SUFFIX)
    if inner != name:
        settings, pcb_settings = split_pcb_settings(settings)
        override(PCBSettings(), pcb_settings)
    if settings and inner in _SETTINGS:
        if (settings_class := _SETTINGS[inner]) is None:
            raise InputError(f"{inner} has no settings, but was given: {', '.join(settings)}.")
        override(settings_class(), settings)


def resolve(name: str) -> Method:
    """Look up an agent's name and import its class. No environment is needed.

    Args:
        name: An agent's name, as `make` takes it.

    Returns:
        The agent's class, whether PCB wraps it, and where its code comes from.

    Raises:
        InputError: If the name is unknown, does not lead to a complete subclass of `Agent`, or is that of a
            scikit-activeml strategy that cannot run here.
    """
    check_agent_name(name)
    from apl_agents.base import Agent

    inner = name.removesuffix(PCB_SUFFIX)
    balanced = inner != name
    if inner in AGENTS:
        entry = AGENTS[inner]
        return Method(pkgutil.resolve_name(entry) if isinstance(entry, str) else entry, balanced)
    if inner.startswith(SKACTIVEML_PREFIX):
        from apl_agents.heuristics.scikit_activeml import SkactivemlAgent, find_strategy

        strategy = inner.removeprefix(SKACTIVEML_PREFIX)
        find_strategy(strategy)
        return Method(SkactivemlAgent, balanced, strategy=strategy)
    return Method(load_plugin(inner, "agent", Agent), balanced, plugin=inner)


def make(name: str, env: "gym.Env | gym.vector.VectorEnv | Task", seed: int | None = None, **settings: Any) -> "Agent":
    """Create an agent by name.

    Args:
        name: A built-in agent such as `"psp"` or `"badge"`, `"module:Class"` for a subclass of `Agent` in the current
            folder or an installed package, or `"skactiveml:Strategy"` for a pool strategy of scikit-activeml. Any of
            them may end in `_pcb`, which wraps the agent in PCB's balance sampler.
        env: The environment, or its `Task`. The agent keeps only the task, and works on the task's device.
        seed: The seed of all the agent's random choices. None takes one from the operating system.
        **settings: The agent's settings. With `_pcb` they may be mixed with PCB's.

    Returns:
        A new agent, already reset with `seed`.

    Raises:
        InputError: If the name, the environment, the seed or a setting is wrong.
    """
    return resolve(name).build(env, seed, **settings)


def split_pcb_settings(settings: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Split the settings of a `_pcb` agent into those of the agent inside, and PCB's."""
    pcb_names = [field.name for field in dataclasses.fields(PCBSettings)]
    inner = {key: value for key, value in settings.items() if key not in pcb_names}
    for key in inner:
        if difflib.get_close_matches(key, pcb_names, cutoff=0.9):
            raise unknown_name("PCB setting", key, pcb_names)
    return inner, {key: value for key, value in settings.items() if key in pcb_names}


def _check_strategy_name(name: str) -> None:
    """Refuse a name that `skactiveml.pool` does not import. Its source is read, since importing it takes seconds."""
    library = importlib.util.find_spec("skactiveml")
    if library is None or library.origin is None:
        raise InputError(f'The strategy {name} needs scikit-activeml. Install the extra: pip install ".[skactiveml]"')
    known = _pool_exports(Path(library.origin).parent)
    if not known & {name, "*"}:
        raise unknown_name("scikit-activeml strategy", name, (each for each in known if each[0].isupper()))


@functools.cache  # an experiment checks each of its rows
def _pool_exports(library: Path) -> frozenset[str]:
    trees = (ast.parse(file.read_bytes()) for file in library.glob("pool/**/__init__.py"))
    imports = (node for tree in trees for node in ast.walk(tree) if isinstance(node, ast.ImportFrom))
    return frozenset(alias.asname or alias.name for node in imports for alias in node.names)
