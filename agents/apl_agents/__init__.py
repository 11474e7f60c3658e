"""Sampling agents for apl-gym, each a Tianshou policy."""

from apl_agents.base import Agent, for_tianshou
from apl_agents.heuristics.pcb import PCB
from apl_agents.labeller import Labeller
from apl_agents.registry import make, resolve

__all__ = ["PCB", "Agent", "Labeller", "for_tianshou", "make", "resolve"]
