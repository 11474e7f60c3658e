"""Episodes with the `residual` learner: their rate, and their memory on ImageNet's shape."""

import dataclasses
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np

import apl_agents
from apl_gym.bank.bank import Bank
from apl_gym.envs.active_prompt import ActivePromptEnv
from apl_perf.speed.agent_work import bank_of
from apl_perf.speed.made_up import clusters, random_bank, with_views
from apl_perf.speed.measure import Row, best_time, duration, peak_memory

_EPISODES = 10
_IMAGENET_POOL, _IMAGENET_TEST, _BLOCK = 1_281_167, 50_000, 20_000


def play(env: ActivePromptEnv, name: str) -> None:
    agent = apl_agents.make(name, env, seed=0)
    observation, _ = env.reset(seed=0)
    terminated = False
    while not terminated:
        action = agent.compute_action(observation)
        following, reward, terminated, _, _ = env.step(action)
        agent.observe(observation, action, reward, following, terminated)
        observation = following


def residual(data: Path | None) -> Iterator[Row]:
    """`data` is an embedding file; without one, a bank of dtd-72px's shape is made up."""
    bank = with_views(bank_of(data), 5)
    for self_training, target in ((False, 50), (True, 25)):
        env = ActivePromptEnv(data=bank, learner="residual", self_training=self_training)
        # The best episode's mean, since later rounds cost more than early ones.
        step = min(_mean_step(env, seed) for seed in range(_EPISODES))
        yield Row(
            work=f"residual env, {bank.name}" + ", self-training" * self_training,
            ours=duration(step),
            figure=1 / step,
            unit=" steps/s",
            target=target,
            note=f"the best of {_EPISODES} episodes; self-training has five made-up views",
        )
        if not self_training:
            reset = best_time(env.reset, repeats=_EPISODES)
            yield Row(
                work="its reset, over a step",
                ours=duration(reset),
                baseline=duration(step),
                figure=reset / step,
                target=1,
                at_most=True,
            )


def imagenet(agent: str) -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as folder:
        self_training = apl_agents.resolve(agent).self_training
        bank = _imagenet_bank(Path(folder, "pool.npy"))
        env = ActivePromptEnv(data=bank, learner="residual", max_candidates=50_000, self_training=self_training)
        seconds = best_time(lambda: play(env, agent), repeats=1, warm_up=0)
    yield Row(
        work=f"ImageNet's shape, {agent}{', self-training' * self_training}: peak memory of an episode",
        ours=duration(seconds),
        figure=peak_memory(),
        unit=" GB",
        target=8,
        at_most=True,
        note="made-up fp16 vectors without views; the mapped file's 1.3 GB is counted; 50,000 candidates a round",
    )


def _mean_step(env: ActivePromptEnv, seed: int) -> float:
    env.reset(seed=seed)
    action, start = np.ones(env.task.pool_size), time.perf_counter()
    for _ in range(env.task.rounds):
        env.step(action)
    return (time.perf_counter() - start) / env.task.rounds


def _imagenet_bank(file: Path) -> Bank:
    small = random_bank([f"class {number}" for number in range(1000)], 1, _IMAGENET_TEST, 512)
    rng = np.random.default_rng(0)
    centres = rng.standard_normal((1000, 512), np.float32)  # the same draw as `random_bank`'s
    labels = np.arange(_IMAGENET_POOL) % 1000
    pool = np.lib.format.open_memmap(file, "w+", np.float16, (_IMAGENET_POOL, 512))
    for start in range(0, _IMAGENET_POOL, _BLOCK):
        pool[start : start + _BLOCK] = clusters(centres, labels[start : start + _BLOCK], rng)
    del pool
    return dataclasses.replace(small, pool=np.load(file, mmap_mode="r"), pool_labels=labels)
