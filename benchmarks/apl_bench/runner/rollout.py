"""One agent's episode, and what is measured in each round. None of the measurements reaches the agent."""

import time
from collections.abc import Iterator
from typing import Any, cast

import gymnasium
import numpy as np
from scipy.special import entr

import apl_agents
from apl_agents.base import Agent
from apl_bench.results.records import HEURISTICS, LOSSES
from apl_gym.core.episode import FitCache
from apl_gym.core.state import Observation, Task
from apl_gym.data.junk import JUNK
from apl_gym.envs.active_prompt import ActivePromptEnv


def unwrap(env: gymnasium.Env) -> ActivePromptEnv:
    """Return the environment inside any wrappers."""
    return cast(ActivePromptEnv, env.unwrapped)


def rollout(
    env: gymnasium.Env, agent: Agent, seed: int, *, overlap: bool = False, fit_cache: FitCache | None = None
) -> Iterator[dict[str, Any]]:
    """Play one episode.

    Args:
        env: The environment, perhaps inside wrappers.
        agent: A new agent. It observes each step, so it may learn during the episode.
        seed: The episode's seed.
        overlap: Whether to compare each query with the heuristics'. Their time is not counted in `seconds`.
        fit_cache: Stands in for the learner's `fit`.

    Yields:
        The measurements of each round from 0, as `Record.rounds` stores them.
    """
    inner = unwrap(env)
    heuristics = _HeuristicOverlap(inner.task, seed) if overlap else None
    start = time.perf_counter()
    observation, info = env.reset(seed=seed, options={"fit_cache": fit_cache})
    measures = _measure_round(inner, info, 0.0, start, known=0)
    if inner.settings.rounds == 0:
        measures["auroc"] = wrong_label_auroc(inner)
    yield measures
    while inner.is_running:
        if heuristics:
            heuristics.select(observation)
        start, known = time.perf_counter(), info["labels_used"]
        action = agent.compute_action(observation)
        following, reward, terminated, _, info = env.step(action)
        agent.observe(observation, action, float(reward), following, terminated)
        measures = _measure_round(inner, info, float(reward), start, known) | _agent_metrics(agent)
        if heuristics:
            measures |= heuristics.shares(inner.episode.answers.ids[known:])
        yield measures
        observation = following


def run_facts(env: ActivePromptEnv, agent: Agent) -> dict[str, Any]:
    """Return the fields of `Result` that the environment and the agent decide, for every seed and round."""
    settings, learner = env.settings, env.learner
    learns_from_validation = agent.learns_from_reward and env.reward.uses_validation
    return {
        "learner": settings.learner,
        "self_training": settings.self_training and learner.takes_pseudo_labels,
        "backbone": env.bank.backbone or settings.backbone or "unknown",
        "preset": settings.preset,
        "evaluated_on": settings.evaluate_on,
        "learned_from_validation": bool(agent.learned_from_validation or learns_from_validation),
        "is_bound": settings.rounds == 0,
        "schedule": learner.schedule_name,
        "pool_family": describe_family(env),
        "pool_share": round(env.family.share, 4),
        "balanced": settings.is_balanced,
    }


def describe_family(env: ActivePromptEnv) -> str:
    """Say in words what makes the pool and its answers hard, or "clean"."""
    settings, answers = env.settings, ""
    if settings.noise_rate:
        answers = f"{100 * settings.noise_rate:.3g}% wrong answers"
    elif settings.oracle is not None:
        answers = "answers by your own oracle"
    elif settings.noise is not None and settings.noise_rate is None:
        answers = "answers by a confusion matrix"
    return ", ".join(filter(None, (env.family.description, answers))) or "clean"


def class_balance(labels: np.ndarray, n_classes: int) -> float | None:
    """Return the entropy of the labels' classes, from 0 (all of one class) to 1 (as many of each), without junk."""
    labels = labels[labels != JUNK]
    if len(labels) == 0 or n_classes < 2:
        return None
    return float(entr(np.bincount(labels) / len(labels)).sum() / np.log(n_classes))


def wrong_label_auroc(env: ActivePromptEnv) -> float | None:
    """Return the chance that the learner trusts a wrong label less than a right one, or None unless there are both.

    A learner without `clean_probabilities` trusts a label as far as it predicts it.
    """
    episode = env.episode
    is_right = env.right_answers[episode.answers.labels != JUNK] == episode.labelled.labels
    if is_right.all() or not is_right.any():
        return None
    from sklearn.metrics import roc_auc_score  # slow to import, and most runs have no wrong labels

    trust = episode.learner.clean_probabilities
    if trust is None:
        log_p = episode.logits(episode.pool.samples(episode.labelled.ids)).cpu().double().log_softmax(dim=1).numpy()
        trust = log_p[np.arange(len(log_p)), episode.labelled.labels]
    return float(roc_auc_score(is_right, trust))


class _HeuristicOverlap:
    """PSP's Table 7: the share of a query that each heuristic would have picked too, from the same state."""

    def __init__(self, task: Task, seed: int) -> None:
        self._heuristics = {name: apl_agents.make(name, task, seed) for name in HEURISTICS}
        self._actions: dict[str, np.ndarray] = {}

    def select(self, observation: Observation) -> None:
        """Let the heuristics pick. Call it before the agent sees the observation, which the agent may change."""
        has_labels = len(observation["labels"]) > 0  # without any, a heuristic leaves the query to chance
        self._actions = {
            name: agent.compute_action(observation) for name, agent in self._heuristics.items() if has_labels
        }

    def shares(self, ids: np.ndarray) -> dict[str, float]:
        """Return the share of the queried pool ids that each heuristic picked."""
        return {f"overlap_{name}": float((action[ids] > 0).mean()) for name, action in self._actions.items()}


def _measure_round(
    env: ActivePromptEnv, info: dict[str, Any], reward: float, start: float, known: int
) -> dict[str, Any]:
    """Measure the round that began at the time `start`, when there were `known` labels."""
    seconds, answers, rows = time.perf_counter() - start, env.episode.answers, env.labelled_rows
    measures = {
        "round": env.episode.round,
        "labels": info["labels_used"],
        "accuracy": info["accuracy"],
        "reward": reward,
        "seconds": round(seconds, 4),
        "pseudo_labels": info["pseudo_labels"],
        "pseudo_accuracy": info["pseudo_accuracy"],
        "wrong_labels": info["wrong_labels"],
        "junk_labels": info["junk_labels"],
        "class_balance": class_balance(env.right_answers, env.task.n_classes),
        "queried": rows[known:].tolist(),
        "pool_ids": answers.ids[known:].tolist(),
        "answers": answers.labels[known:].tolist(),
    }
    return {name: value for name, value in measures.items() if value is not None}


def _agent_metrics(agent: Agent) -> dict[str, Any]:
    """Return the metrics that have a column in results.csv under their names, and any others under `metrics`."""
    metrics = {str(name): float(value) for name, value in agent.pop_metrics().items()}
    losses: dict[str, Any] = {name: metrics.pop(name) for name in LOSSES if name in metrics}
    return losses | ({"metrics": metrics} if metrics else {})
