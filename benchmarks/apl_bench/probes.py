"""What a report wants to know of an episode, beyond the environment's `info`. None of it reaches the agent."""

from typing import Any

import numpy as np
from scipy.special import entr

import apl_agents
from apl_agents.psp.agent import PSP
from apl_bench.result import HEURISTICS, LOSSES
from apl_gym.state import Observation, Task


def class_balance(labels: np.ndarray, n_classes: int) -> float | None:
    """The entropy of the labels' classes, from 0 (all of one class) to 1 (as many of each)."""
    if len(labels) == 0 or n_classes < 2:
        return None
    return float(entr(np.bincount(labels) / len(labels)).sum() / np.log(n_classes))


class Overlap:
    """Table 7: the share of a query that each heuristic would have picked too, from the same state."""

    def __init__(self, task: Task, seed: int) -> None:
        self._heuristics = {name: apl_agents.make(name, task, seed) for name in HEURISTICS}
        self._picks: dict[str, np.ndarray] = {}

    def look(self, observation: Observation) -> None:
        """Call it before the agent sees the observation, which it may change."""
        has_rule = len(observation["labels"]) > 0  # without a label, a heuristic leaves the query to chance
        self._picks = {name: agent.compute_action(observation) for name, agent in self._heuristics.items() if has_rule}

    def shares(self, ids: np.ndarray) -> dict[str, float]:
        return {f"overlap_{name}": float((action[ids] > 0).mean()) for name, action in self._picks.items()}


class SacLosses:
    """Listens to PSP's gradient steps. Another agent takes none."""

    def __init__(self, agent: apl_agents.Agent) -> None:
        self._heard: list[list[float]] = []
        if isinstance(inner := unwrapped(agent), PSP):
            self._step = inner.algorithm.step
            inner.algorithm.step = self._listen  # type: ignore[method-assign]

    def _listen(self, *transition: Any, **named: Any) -> list[float]:
        self._heard.append(losses := self._step(*transition, **named))
        return losses

    def take(self) -> dict[str, float]:
        """The means since the last call."""
        heard, self._heard = self._heard, []
        return dict(zip(LOSSES, np.mean(heard, axis=0).tolist(), strict=False)) if heard else {}


def unwrapped(agent: apl_agents.Agent) -> apl_agents.Agent:
    return agent.base if isinstance(agent, apl_agents.PCB) else agent
