"""`transductive` against `residual` on pools that a mixture could get wrong."""

import dataclasses
from collections.abc import Callable
from pathlib import Path
from typing import Annotated

import numpy as np
import typer

from apl_bench.runs import Entry
from apl_gym.bank.bank import Bank
from apl_gym.bank.files import load_bank
from apl_gym.env import ActivePromptEnv

Shares = Callable[[int], np.ndarray]

# The share of each class that is kept, in the pool and in the test set.
_SHAPES: dict[str, Shares] = {
    "sizes from 1 to 10": lambda classes: np.geomspace(1, 0.1, classes),
    "one class dominates": lambda classes: np.array([1, *[1 / 3 / (classes - 1)] * (classes - 1)]),
    "two classes in three are absent": lambda classes: np.arange(classes) < classes / 3,
}
_FEW_IMAGES = 10
_ROUNDS = (2, 8)


def uneven_pools(
    files: Annotated[list[Path], typer.Argument(help="Embedding files.")],
    seeds: Annotated[int, typer.Option(min=1, help="Each draws another pool.")] = 3,
) -> None:
    """Print mean test accuracy with `herding`, after two rounds and after the last."""
    for bank in map(load_bank, files):
        for shape in (*_SHAPES, f"{_FEW_IMAGES} images a class"):
            banks = [reshaped(bank, _SHAPES.get(shape), np.random.default_rng(seed)) for seed in range(seeds)]
            cells = (
                "{} {:.1%}, {:.1%}".format(learner, *np.mean([_accuracies(some, learner) for some in banks], axis=0))
                for learner in ("residual", "transductive")
            )
            typer.echo(f"{bank.name}, {shape}: {'; '.join(cells)}")


def reshaped(bank: Bank, shares: Shares | None, rng: np.random.Generator) -> Bank:
    """Without `shares`, the pool keeps a few images of each class and the test set stays whole."""
    n_classes = len(bank.class_names)
    kept = None if shares is None else rng.permutation(shares(n_classes))
    changes = dict.fromkeys(("pool_views", "pool_names", "val", "val_labels"))
    for part in ("pool",) if kept is None else ("pool", "test"):
        labels = np.asarray(getattr(bank, f"{part}_labels"))
        sizes = [_FEW_IMAGES] * n_classes if kept is None else np.ceil(kept * np.bincount(labels, minlength=n_classes))
        rows = np.concatenate([rng.permutation(np.flatnonzero(labels == k))[: int(n)] for k, n in enumerate(sizes)])
        changes |= {part: getattr(bank, part)[rows], f"{part}_labels": labels[rows]}
    return dataclasses.replace(bank, notes=(), **changes)  # type: ignore[arg-type]


def _accuracies(bank: Bank, learner: str) -> list[float]:
    env = ActivePromptEnv(data=bank, learner=learner, self_training=False)
    results = list(Entry(data=bank.name, env=env, agent="herding", agent_settings={}, changed_settings="").play(0))
    return [results[min(number, len(results) - 1)].accuracy for number in _ROUNDS]
