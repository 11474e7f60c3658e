"""One agent's episode, as a result for each round."""

import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import apl_agents
from apl_gym.env import ActivePromptEnv


@dataclass(frozen=True, kw_only=True)
class Result:
    """A row of results.csv. docs/compare.md says what each column holds."""

    data: str
    agent: str
    learner: str
    seed: int
    round: int
    labels: int
    accuracy: float
    reward: float
    seconds: float
    self_training: bool
    backbone: str
    preset: str
    split: str
    evaluated_on: str
    pseudo_labels: int
    pseudo_accuracy: float
    learned_from_validation: bool
    settings: str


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

    def play(self, seed: int) -> Iterator[Result]:
        """A fresh agent's episode, from round 0."""
        agent = self.make_agent(seed)
        start = time.perf_counter()
        observation, info = self.env.reset(seed=seed)
        number, reward, terminated = 0, 0.0, False
        while True:
            yield self._result(agent, seed, number, info, reward, time.perf_counter() - start)
            if terminated:
                return
            start = time.perf_counter()
            action = agent.compute_action(observation)
            following, reward, terminated, _, info = self.env.step(action)
            agent.observe(observation, action, reward, following, terminated)
            observation, number = following, number + 1

    def _result(
        self, agent: apl_agents.Agent, seed: int, number: int, info: dict[str, Any], reward: float, seconds: float
    ) -> Result:
        settings, bank = self.env.settings, self.env.bank
        return Result(
            data=self.data,
            agent=self.agent,
            learner=settings.learner if isinstance(settings.learner, str) else type(self.env.learner).__name__,
            seed=seed,
            round=number,
            labels=info["labels_used"],
            accuracy=info["accuracy"],
            reward=reward,
            seconds=round(seconds, 4),
            self_training=settings.self_training,
            backbone=bank.backbone or settings.backbone or "unknown",
            preset=settings.preset,
            split=bank.split,
            evaluated_on=settings.evaluate_on,
            pseudo_labels=info["pseudo_labels"],
            pseudo_accuracy=info["pseudo_accuracy"],
            learned_from_validation=agent.learns_from_reward and settings.reward != "hybrid",
            settings=self.changed_settings,
        )
