"""Query strategies for apl-gym, each a Tianshou policy."""

import importlib
from typing import TYPE_CHECKING, Any

from apl_agents.registry import make as make
from apl_agents.registry import resolve as resolve

if TYPE_CHECKING:
    from apl_agents.base import Agent as Agent
    from apl_agents.base import for_tianshou as for_tianshou
    from apl_agents.check import check_agent as check_agent
    from apl_agents.heuristics.pcb import PCB as PCB
    from apl_agents.labeller import Labeller as Labeller
    from apl_agents.learned.policy import CandidatePolicy as CandidatePolicy

# Imported on first use, so that `import apl_agents` does not wait for torch.
_HOMES = {
    "Agent": "base",
    "CandidatePolicy": "learned.policy",
    "Labeller": "labeller",
    "PCB": "heuristics.pcb",
    "check_agent": "check",
    "for_tianshou": "base",
}
__all__ = ["PCB", "Agent", "CandidatePolicy", "Labeller", "check_agent", "for_tianshou", "make", "resolve"]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'apl_agents' has no attribute {name!r}")
    return getattr(importlib.import_module(f"apl_agents.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
