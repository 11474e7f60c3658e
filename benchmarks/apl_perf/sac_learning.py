"""Check that PSP's soft actor-critic learns.

Half of a synthetic pool is blank images with random labels, which a trained actor should avoid.
"""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Annotated, Any

import numpy as np
import rich
import typer
from rich.table import Table

from apl_agents.psp.agent import PSP
from apl_agents.settings import PSP_PAPER
from apl_gym.bank.bank import Bank
from apl_gym.envs.active_prompt import ActivePromptEnv

N_CLASSES, DIM, USEFUL, BLANK = 4, 16, 30, 30
TRIAL_EPISODES = 20
TRIAL_SEED = 1000  # added to the seed, for a pool and episodes that the agent has not been trained on
VARIANTS: dict[str, Mapping[str, Any]] = {
    "frozen": {"updates_per_round": 0},
    "shipped": {},
    "paper": dataclasses.asdict(PSP_PAPER),
}
ABLATIONS = {
    f"{name}={getattr(PSP_PAPER, name)}": {name: getattr(PSP_PAPER, name)}
    for name in ("q_critic", "score_prior", "temperature", "standardise_rewards")
}


def half_blank_bank(world: int, draw: int) -> Bank:
    """Make the bank, with the useful rows first. `world` seeds the classes and the blank image, `draw` the samples."""
    world_rng, rng = np.random.default_rng([0, world]), np.random.default_rng([1, draw])
    *centres, blank = np.linalg.qr(world_rng.normal(size=(DIM, N_CLASSES + 1)))[0].T

    def around(points: np.ndarray, spread: float, rng: np.random.Generator) -> np.ndarray:
        vectors = points + spread * rng.normal(size=points.shape)
        return (vectors / np.linalg.norm(vectors, axis=1, keepdims=True)).astype(np.float32)

    labels = np.arange(USEFUL) % N_CLASSES
    useful, test = (around(np.array(centres)[labels], 0.15, rng) for _ in range(2))
    return Bank(
        pool=np.concatenate([useful, around(np.tile(blank, (BLANK, 1)), 0.02, rng)]),
        pool_labels=np.concatenate([labels, rng.integers(N_CLASSES, size=BLANK)]),
        test=test,
        test_labels=labels,
        text=around(np.array(centres), 0.3, world_rng),
        class_names=tuple(f"class {index}" for index in range(N_CLASSES)),
        logit_scale=10.0,
    )


def useful_share(seed: int, episodes: int, **settings: Any) -> float:
    """Train PSP on the paper's reward, and return the share of its labels that go to useful rows of a new pool.

    It does not learn while it is scored.
    """
    env = _env(half_blank_bank(seed, seed))
    agent = PSP(env, seed, **settings)
    for _ in _queries(agent, env, seed, episodes if agent.learns_from_reward else 0, learn=True):
        pass
    trial_seed = seed + TRIAL_SEED
    agent.reset(trial_seed)
    queries = _queries(agent, _env(half_blank_bank(seed, trial_seed)), trial_seed, TRIAL_EPISODES, learn=False)
    return float(np.mean([rows < USEFUL for rows in queries]))


def _env(bank: Bank) -> ActivePromptEnv:
    # At its usual scale the learner is certain of nearly every row here, and then each row of the state is zero.
    return ActivePromptEnv(
        data=bank, learner="residual", residual={"scale": 5.0}, self_training=False, rounds=3, query_size=8
    )


def _queries(agent: PSP, env: ActivePromptEnv, seed: int, episodes: int, *, learn: bool) -> Iterator[np.ndarray]:
    for episode in range(episodes):
        obs, _ = env.reset(seed=None if episode else seed)
        terminated = False
        while not terminated:
            action = agent.compute_action(obs)
            next_obs, reward, terminated, _, info = env.step(action)
            if learn:
                agent.observe(obs, action, reward, next_obs, terminated)
            obs = next_obs
            yield info["queried"]


def sac_learning(
    seeds: Annotated[int, typer.Option(min=1, help="Pools and agents for each line.")] = 5,
    episodes: Annotated[int, typer.Option(min=1, help="Training episodes, of three rounds each.")] = 100,
    ablations: Annotated[bool, typer.Option(help="Also undo each departure from the paper alone.")] = False,
) -> None:
    """Train psp on a pool that is half blank, and show the share of its labels that go to the useful half."""
    table = Table("actor", *(f"seed {seed}" for seed in range(seeds)), "mean", title="Labels on useful samples, %")
    for name, settings in (VARIANTS | ABLATIONS if ablations else VARIANTS).items():
        typer.echo(f"Running {name}…", err=True)
        shares = [useful_share(seed, episodes, **settings) for seed in range(seeds)]
        table.add_row(name, *(f"{100 * share:.0f}" for share in [*shares, float(np.mean(shares))]))
    rich.print(table)
