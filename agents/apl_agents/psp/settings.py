"""Moved to `apl_agents.settings`."""

from apl_agents.settings import PSP_PAPER

PAPER = PSP_PAPER
