"""Which code decides a run's results: the environment's, and that of its own agent, learner and plug-ins."""

from collections.abc import Mapping
from typing import Any

from apl_agents.registry import resolve
from apl_bench.runner.identity import Setup, digest, file_digest, library_version
from apl_gym.config.names import plugin_names
from apl_gym.data.descriptions import SHIPPED_FOLDER
from apl_gym.errors import AplError
from apl_gym.learners.registry import learner_code
from apl_gym.utils.code_digest import NOTEBOOK, digest_code

Code = dict[str, str]
"""A digest for each source file, and a version for each installed distribution, as `digest_code` gives them."""

_EPISODE = (
    "apl_gym.make_env",
    "apl_agents.registry.Method",
    "apl_bench.runner.rollout.rollout",
    "apl_bench.runner.executors.reproducibly",
)
_BATCH = "apl_gym.envs.vector"  # agents can play it, but no run does
_PCB = "apl_agents.heuristics.pcb.PCB"
# These count only for the runs that choose them.
_CHOICES = (
    *("apl_gym.learners.registry.LEARNERS", "apl_agents.registry.AGENTS", _PCB),
    "apl_bench.runner.rollout._HeuristicOverlap",
)


class UnfitProcessError(AplError):
    """A process lacks the code or the device that its run was planned with. That is not the run's failure."""


def code_digest(agent: str | None = None, learner: str | None = None, **keywords: Any) -> str:
    """Digest the code that decides an agent's results with a learner, for the key of a cache of results.

    It covers the environment, the agent with its shipped weights, the learner, and all that users' classes import.
    Comments, docstrings, and other agents and learners leave it as it is.

    Args:
        agent: An agent's name, as `apl_agents.make` takes it, or None for no agent.
        learner: A learner's name or `module:Class`, or None for no learner.
        **keywords: The environment's other keywords. Only its plug-ins and `descriptions` are read.

    Returns:
        Sixteen hexadecimal digits.
    """
    return digest(run_code(agent, {"learner": learner, **keywords}))


def run_code(agent: str | None, keywords: Mapping[str, Any]) -> Code:
    """Digest, file by file, the code of a run of an agent with these keywords of the environment."""
    roots, libraries = chosen_code(keywords), {}
    if agent is not None:
        method = resolve(agent)
        roots += [method.agent_class, *[_PCB] * method.balanced]
        if method.plugin:  # its module may only import the class
            roots.append(method.plugin.replace(":", "."))
        if method.library:
            libraries[method.library] = library_version(method.library)
    shared, chosen = digest_code(_EPISODE, skip=(_BATCH, *_CHOICES)), digest_code(roots, skip=[_BATCH])
    both = {name: digest(shared[name], chosen[name]) for name in shared.keys() & chosen.keys()}
    return shared | chosen | both | libraries | shipped_descriptions(keywords)


def chosen_code(keywords: Mapping[str, Any]) -> list[object]:
    """Return the learner and the plug-ins that the environment's keywords choose, as roots for `digest_code`."""
    learner = keywords.get("learner")
    return [*(learner_code(learner) if learner else ()), *(name.replace(":", ".") for name in plugin_names(keywords))]


def shipped_descriptions(keywords: Mapping[str, Any]) -> Code:
    """Digest the shipped class descriptions, if the environment's keywords choose them."""
    if keywords.get("descriptions") != "builtin":
        return {}
    return {"the built-in descriptions": digest(sorted(map(file_digest, SHIPPED_FOLDER.glob("*.json"))))}


def check_code(planned: Code, setup: Setup, checked: set[str]) -> None:
    """Raise an `UnfitProcessError` unless this process has a setup's `planned` code. `checked` remembers its id."""
    if setup.id in checked:
        return
    here = run_code(setup.agent, setup.env)
    # A notebook's digest covers its variables, which earlier runs may have changed.
    if other := [name for name in planned if name != NOTEBOOK and here.get(name) != planned[name]]:
        raise UnfitProcessError(f"has other code than the command began with, in {list_files(other)}")
    checked.add(setup.id)


def list_files(names: list[str]) -> str:
    """Name the first few of the files in which two versions of the code differ."""
    return ", ".join(names[:3]) + f" and {len(names) - 3} more" * (len(names) > 3)
