"""Score the learners under class names that mean nothing, beside learners that have no text term at all."""

import dataclasses
import warnings
from collections import defaultdict
from pathlib import Path
from typing import Annotated

import numpy as np
import torch
import typer
from torch.nn.functional import cross_entropy, normalize

from apl_gym.bank.bank import Bank
from apl_gym.bank.npz import load_bank
from apl_gym.bank.vectors import open_embedding_cache
from apl_gym.config.env_settings import BankSettings
from apl_gym.core.classes import Classes
from apl_gym.core.episode import Episode
from apl_gym.core.pool import Pool, centre
from apl_gym.core.self_training import Labelled
from apl_gym.data.source import DEFAULT_TEMPLATE
from apl_gym.envs.families import with_classes
from apl_gym.envs.keywords import resolve_settings
from apl_gym.errors import InputError
from apl_gym.learners.registry import make_learner
from apl_perf.synthetic import keep_rows, shipped_descriptions

_LEARNERS = {
    "transductive": resolve_settings(learner="transductive"),
    "residual": resolve_settings(learner="residual", self_training=False),
    "residual with self-training": resolve_settings(learner="residual"),
}
_SYLLABLES = [consonant + vowel for consonant in "bdfgklmnprstvz" for vowel in "aeiou"]
_PENALTY = 0.05  # of the logistic probe


def meaningless_names(
    files: Annotated[list[Path], typer.Argument(help="Embedding files with a validation set and a backbone.")],
    classes: Annotated[int, typer.Option(min=2, max=100, help="Keep this many random classes.")] = 10,
    labels: Annotated[str, typer.Option(help="The numbers of random labels after which to score.")] = "10,20,80",
    pool_size: Annotated[int, typer.Option(min=1, help="Keep at most this many pool images.")] = 500,
    seeds: Annotated[int, typer.Option(min=1, help="Each draws other classes, names and labels.")] = 6,
) -> None:
    """Print validation accuracy with digits for names, and the difference that other meaningless names make."""
    budgets, scores = [int(each) for each in labels.split(",")], defaultdict(list)
    for file in files:
        whole = load_bank(file)
        if not whole.labels.keys() >= {"pool", "val"} or whole.backbone is None:
            raise InputError(f"{file} needs labels for its pool and its validation set, and the name of its backbone.")
        for seed in range(seeds):
            rng = np.random.default_rng(seed)
            bank = with_classes(whole, rng.permutation(len(whole.text))[:classes])
            bank = keep_rows(bank, "pool", rng.permutation(np.flatnonzero(bank.labels["pool"] >= 0))[:pool_size])
            for kind, names in _names(bank, rng).items():
                pool = _pool_named(bank, names)
                for learner in _LEARNERS:
                    scores[learner, kind].append(_accuracies(bank, pool, learner, budgets))
            scores["logistic probe", "digits"].append([_probe_accuracy(bank, pool, count) for count in budgets])
    for (learner, kind), found in sorted(scores.items()):
        values = 100 * (np.array(found) - (0 if kind == "digits" else np.array(scores[learner, "digits"])))
        cells = zip(values.mean(axis=0), 1.96 * values.std(axis=0) / len(values) ** 0.5, strict=True)
        shown = (f"{mean:.1f}" if kind == "digits" else f"{mean:+.1f} ± {error:.1f}" for mean, error in cells)
        typer.echo(f"{learner}, {kind}: {', '.join(shown)}")


def _names(bank: Bank, rng: np.random.Generator) -> dict[str, list[str]]:
    count = len(bank.class_names)
    unrelated = shipped_descriptions("pets" if "flower" in bank.name else "flowers102")
    return {
        "digits": list(map(str, range(count))),
        "made-up words": ["".join(rng.choice(_SYLLABLES, 3)) for _ in range(count)],
        "unrelated words": np.resize(rng.permutation(list(unrelated)), count).tolist(),
    }


def _pool_named(bank: Bank, names: list[str]) -> Pool:
    with open_embedding_cache(str(bank.backbone), BankSettings(precision="fp32")) as vectors:
        text = vectors.of_classes(DEFAULT_TEMPLATE, names)
    bank = dataclasses.replace(bank, text=text, class_names=tuple(names), template=DEFAULT_TEMPLATE)
    with warnings.catch_warnings(action="ignore"):  # that digits carry no meaning
        return Pool(bank, Classes.of(bank, _LEARNERS["residual"], torch.device("cpu")))


def _accuracies(bank: Bank, pool: Pool, learner: str, budgets: list[int]) -> list[float]:
    settings, accuracies = _LEARNERS[learner], []
    episode = Episode(pool, make_learner(pool.classes, settings), settings, np.random.default_rng(0))
    for count in budgets:
        ids = np.arange(len(episode.answers), min(count, pool.size))
        episode.update(Labelled(ids, bank.labels["pool"][ids]))
        episode.next_round()
        accuracies.append(_accuracy(bank, episode.learner.logits(_validation(bank))))
    return accuracies


def _probe_accuracy(bank: Bank, pool: Pool, count: int) -> float:
    """Fit logistic regression to the embeddings' directions from the pool's mean."""
    ids = np.arange(min(count, pool.size))
    inputs, answers = centre(pool.features(ids), pool.mean), torch.tensor(bank.labels["pool"][ids])
    weights = torch.zeros(pool.dim, len(pool.classes), requires_grad=True)
    optimiser = torch.optim.LBFGS([weights], max_iter=50)

    def loss() -> float:
        optimiser.zero_grad()
        value = cross_entropy(inputs @ weights, answers, reduction="sum") + _PENALTY * weights.square().sum()
        value.backward()
        return value.item()

    optimiser.step(loss)
    return _accuracy(bank, centre(_validation(bank), pool.mean) @ weights.detach())


def _validation(bank: Bank) -> torch.Tensor:
    return normalize(torch.tensor(bank.embeddings["val"]).float(), dim=1)


def _accuracy(bank: Bank, logits: torch.Tensor) -> float:
    return float(np.mean(logits.argmax(dim=1).numpy() == bank.labels["val"]))
