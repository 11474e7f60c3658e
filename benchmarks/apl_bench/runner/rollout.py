"""What a report wants to know of an episode, beyond the environment's `info`. None of it reaches the agent.

One agent's episode, as a result for each round.
"""

import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.special import entr
from sklearn.metrics import roc_auc_score

import apl_agents
from apl_agents.psp.agent import PSP
from apl_bench.results.records import HEURISTICS, LOSSES
from apl_bench.results.records import Result as Result
from apl_gym.core.state import Observation, Task
from apl_gym.envs.active_prompt import ActivePromptEnv
from apl_gym.learners.coop import CoOp


def class_balance(labels: np.ndarray, n_classes: int) -> float | None:
    """The entropy of the labels' classes, from 0 (all of one class) to 1 (as many of each)."""
    if len(labels) == 0 or n_classes < 2:
        return None
    return float(entr(np.bincount(labels) / len(labels)).sum() / np.log(n_classes))


def wrong_label_auroc(env: ActivePromptEnv) -> float | None:
    episode = env.episode
    is_right = np.asarray(env.bank.pool_labels)[env.labelled_rows] == episode.labelled.labels
    if is_right.all() or not is_right.any():
        return None
    trust = getattr(episode.learner, "clean_probabilities", None)
    if trust is None:
        log_p = episode.logits(episode.pool.samples(episode.labelled.ids)).cpu().double().log_softmax(dim=1).numpy()
        trust = log_p[np.arange(len(log_p)), episode.labelled.labels]
    return float(roc_auc_score(is_right, trust[: len(is_right)]))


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


@dataclass(frozen=True, kw_only=True)
class Entry:
    """An agent in an environment: one line of the table."""

    data: str
    env: ActivePromptEnv
    agent: str
    agent_settings: Mapping[str, Any]
    changed_settings: str  # for the record

    def make_agent(self, seed: int) -> apl_agents.Agent:
        return apl_agents.make(self.agent, self.env, seed, **self.agent_settings)

    def play(self, seed: int, *, overlap: bool = False) -> Iterator[Result]:
        """A fresh agent's episode, from round 0. `overlap` also asks the heuristics, which `seconds` leaves out."""
        env, agent = self.env, self.make_agent(seed)
        facts, losses = self.facts(agent), SacLosses(agent)
        heuristics = Overlap(env.task, seed) if overlap else None
        start = time.perf_counter()
        observation, info = env.reset(seed=seed)
        yield Result(seed=seed, **facts, **self._measures(info, 0.0, start))
        while env.is_running:
            if heuristics:
                heuristics.look(observation)
            start, known = time.perf_counter(), info["labels_used"]
            action = agent.compute_action(observation)
            following, reward, terminated, _, info = env.step(action)
            agent.observe(observation, action, reward, following, terminated)
            measures = self._measures(info, reward, start)
            measures |= losses.take()
            if heuristics:
                measures |= heuristics.shares(env.episode.labelled.ids[known:])
            yield Result(seed=seed, **facts, **measures)
            observation = following

    def facts(self, agent: apl_agents.Agent) -> dict[str, Any]:
        """The fields of `Result` that are the same for every seed and round."""
        settings, bank, learner = self.env.settings, self.env.bank, self.env.learner
        was_trained = getattr(unwrapped(agent), "learned_from_validation", False)
        return {
            "data": self.data,
            "agent": self.agent,
            "learner": settings.learner if isinstance(settings.learner, str) else type(learner).__name__,
            "self_training": settings.self_training and getattr(learner, "takes_pseudo_labels", True),
            "backbone": bank.backbone or settings.backbone or "unknown",
            "preset": settings.preset,
            "split": bank.split,
            "evaluated_on": settings.evaluate_on,
            "learned_from_validation": bool(was_trained or (agent.learns_from_reward and settings.reward != "hybrid")),
            "settings": self.changed_settings,
            "is_bound": settings.rounds == 0,
            "schedule": learner.settings.schedule if isinstance(learner, CoOp) else "none",
        }

    def _measures(self, info: dict[str, Any], reward: float, start: float) -> dict[str, Any]:
        seconds, env = time.perf_counter() - start, self.env
        true_classes = np.asarray(env.bank.pool_labels)[env.labelled_rows]
        return {
            "round": env.episode.round,
            "labels": info["labels_used"],
            "accuracy": info["accuracy"],
            "reward": float(reward),
            "seconds": round(seconds, 4),
            "pseudo_labels": info["pseudo_labels"],
            "pseudo_accuracy": info["pseudo_accuracy"],
            "wrong_labels": info["wrong_labels"],
            "class_balance": class_balance(true_classes, env.task.n_classes),
        }
