"""Score the learners on imbalanced and otherwise awkward pools, beside zero-shot and the majority class."""

import dataclasses
from collections.abc import Callable
from pathlib import Path
from typing import Annotated

import numpy as np
import typer

from apl_gym.bank.bank import Bank
from apl_gym.bank.npz import load_bank
from apl_gym.envs.active_prompt import ActivePromptEnv
from apl_gym.errors import InputError
from apl_perf.episodes import play_episode
from apl_perf.synthetic import keep_rows

Reshape = Callable[[Bank, np.random.Generator], Bank]
_ROUNDS = (0, 2, 8)


def with_shares(shares: Callable[[int], np.ndarray]) -> Reshape:
    """Return a function that keeps these shares of the classes, in the pool and the test set, in a random order."""

    def reshape(bank: Bank, rng: np.random.Generator) -> Bank:
        kept = rng.permutation(shares(len(bank.class_names)))
        for part in ("pool", "test"):
            sizes = np.bincount(bank.labels[part], minlength=len(kept))
            bank = _subsample(bank, part, np.ceil(kept * sizes), rng)
        return bank

    return reshape


def two_classes(bank: Bank, rng: np.random.Generator) -> Bank:
    """Keep two random classes, at a ratio of 95:5."""
    pair = rng.choice(len(bank.class_names), 2, replace=False)
    for part in ("pool", "test"):
        sizes = np.zeros(len(bank.class_names))
        sizes[pair] = np.ceil(np.sum(bank.labels[part] == pair[0]) * np.array([1, 5 / 95]))
        bank = _subsample(bank, part, sizes, rng)
    return dataclasses.replace(
        bank,
        text=bank.text[pair],
        class_names=tuple(bank.class_names[label] for label in pair),
        pool_labels=(bank.pool_labels == pair[1]).astype(np.int64),
        test_labels=(bank.test_labels == pair[1]).astype(np.int64),
    )


def _subsample(bank: Bank, part: str, sizes: np.ndarray, rng: np.random.Generator) -> Bank:
    """Keep at most `sizes[k]` random rows of each class k in one part. The validation set is dropped."""
    labels = bank.labels[part]
    rows = np.concatenate([rng.permutation(np.flatnonzero(labels == k))[: int(n)] for k, n in enumerate(sizes)])
    return keep_rows(bank, part, rows, val=None, val_labels=None, notes=())


POOLS: dict[str, Reshape] = {
    "sizes from 1 to 10": with_shares(lambda classes: np.geomspace(1, 0.1, classes)),
    "one class fills 85%": with_shares(lambda classes: np.array([1, *[15 / 85 / (classes - 1)] * (classes - 1)])),
    "two classes at 95:5": two_classes,
    "two classes in three are absent": with_shares(lambda classes: np.arange(classes) < classes / 3),
    "one image a class": lambda bank, rng: _subsample(bank, "pool", np.ones(len(bank.class_names)), rng),
    "shuffled names": lambda bank, rng: dataclasses.replace(bank, text=rng.permutation(bank.text)),
}


def uneven_pools(
    files: Annotated[list[Path], typer.Argument(help="Embedding files.")],
    seeds: Annotated[int, typer.Option(min=1, help="Each draws another pool.")] = 3,
    agent: Annotated[str, typer.Option(help="The agent that picks the queries.")] = "herding",
) -> None:
    """Print mean test accuracy before any label, after two rounds and after the last."""
    for file in files:
        bank = load_bank(file)
        if not bank.labels.keys() >= {"pool", "test"}:
            raise InputError(f"{file} needs labels for its pool and its test set.")
        for name, reshape in POOLS.items():
            banks = [reshape(bank, np.random.default_rng(seed)) for seed in range(seeds)]
            counts = [np.bincount(some.labels["test"]) for some in banks]
            largest = np.mean([each.max() / each.sum() for each in counts])
            cells = [f"the largest class {largest:.1%}"]
            for learner in ("residual", "transductive"):
                means = np.mean([_accuracies(some, learner, agent, seed) for seed, some in enumerate(banks)], axis=0)
                cells.append(f"{learner} {', '.join(f'{mean:.1%}' for mean in means)}")
            typer.echo(f"{bank.name}, {name}: {'; '.join(cells)}")


def _accuracies(bank: Bank, learner: str, agent: str, seed: int) -> list[float]:
    env = ActivePromptEnv(data=bank, learner=learner)
    accuracies = play_episode(env, agent, seed)
    return [accuracies[min(number, len(accuracies) - 1)] for number in _ROUNDS]
