"""What the agents' rows are measured on: states from a real episode, and an agent's work in one round."""

import dataclasses
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np

import apl_agents
from apl_gym.bank.bank import VIEWS, Bank
from apl_gym.bank.npz import load_bank
from apl_gym.core.state import State, Task
from apl_gym.envs.active_prompt import ActivePromptEnv
from apl_perf.speed.made_up import random_bank


def bank_of(data: Path | None, classes: int = 47, pool: int = 1880) -> Bank:
    """An embedding file's bank, or a made-up one, by default of dtd-72px's shape."""
    if data is not None:
        return load_bank(data)
    return random_bank([f"class {number}" for number in range(classes)], pool, 1128, 768, name="made-up data")


def enlarged(bank: Bank, times: int) -> Bank:
    """The pool, and copies of it with noise as large as the spread between its rows."""
    pool = np.asarray(bank.pool, np.float32)
    noise = np.random.default_rng(0).standard_normal((times - 1, *pool.shape), np.float32) * pool.std(axis=0)
    pool = np.concatenate([pool, *(pool + noise)])
    pool /= np.linalg.norm(pool, axis=1, keepdims=True)
    labels = None if bank.pool_labels is None else np.tile(bank.pool_labels, times)
    left_out: dict[str, Any] = dict.fromkeys((*VIEWS, "pool_names"))
    return dataclasses.replace(bank, pool=pool, pool_labels=labels, **left_out)


class Round(NamedTuple):
    """The middle of an episode of random queries."""

    task: Task
    state: State
    reward: float
    next_state: State

    @classmethod
    def of(cls, bank: Bank) -> Self:
        env = ActivePromptEnv(data=bank, learner="residual", self_training=False)
        env.reset(seed=0)
        for _ in range(env.task.rounds // 2):
            before, *_ = env.step(np.ones(env.task.pool_size))
        after, reward, *_ = env.step(np.ones(env.task.pool_size))
        return cls(env.task, State.from_observation(before), reward, State.from_observation(after))

    def work(self, name: str, **settings: Any) -> Callable[[], None]:
        """Acting and observing. PSP's updates begin with the second call, unless the settings say otherwise."""
        agent = apl_agents.make(name, self.task, seed=0, **settings)
        return lambda: agent.observe(self.state, agent.compute_action(self.state), self.reward, self.next_state, False)
