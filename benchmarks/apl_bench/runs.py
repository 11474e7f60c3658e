"""One agent's episode, as a result for each round."""

import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

import apl_agents
from apl_bench import probes
from apl_bench.result import Result as Result
from apl_gym.env import ActivePromptEnv
from apl_gym.learners.coop import CoOp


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
        facts, losses = self.facts(agent), probes.SacLosses(agent)
        heuristics = probes.Overlap(env.task, seed) if overlap else None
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
        was_trained = getattr(probes.unwrapped(agent), "learned_from_validation", False)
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
            "class_balance": probes.class_balance(true_classes, env.task.n_classes),
        }
