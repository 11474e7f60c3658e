"""The labelling tool's estimate of its accuracy, and its "none of these", against the truth."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import numpy as np
import typer

from apl_agents.labeller import Labeller
from apl_app.commands.options import option
from apl_gym.bank.bank import Bank
from apl_gym.bank.npz import load_bank
from apl_gym.data.junk import JUNK, NONE_OF_THESE
from apl_gym.errors import InputError

POOLS = ("clean", "long tail", "foreign junk", "kindred junk")
_TAIL = 20


class Outcome(NamedTuple):
    """One run, in shares of the images that were not asked."""

    accuracy: float
    error: float  # of the estimate
    bias: float
    covered: float
    width: float
    class_covered: float
    class_width: float
    caught: float  # of the junk
    rejected: float  # of the others


def label_trust(
    files: Annotated[list[Path], typer.Argument(help="Embedding files from one backbone, with test sets.")],
    seeds: Annotated[int, option("Runs for each set and pool.", True, min=1)] = 5,
    answers: Annotated[int, option("Answers to give.", True, min=1)] = 80,
    size: Annotated[int, option("The most images in a pool.", True, min=2)] = 1500,
    pool: Annotated[list[str] | None, option(f"Only this pool: {', '.join(POOLS)}.")] = None,
    random_share: Annotated[float, option("Of the questions, which chance picks.", True)] = 0.1,
    agent: str = "herding",
    learner: str = "transductive",
) -> None:
    """Label each file's test images as a pool, and print the means in percent, by set and in all."""
    banks = [load_bank(file) for file in files]
    keywords = {"agent": agent, "learner": learner, "random_share": random_share}
    if len(banks) < 2 or any(bank.test is None or bank.test_labels is None for bank in banks):
        raise InputError("Give two or more files with test sets, since each is the others' junk.")
    if unknown := set(pool or ()) - set(POOLS):
        raise InputError(f"There is no pool {unknown.pop()!r}. The pools are {', '.join(POOLS)}.")
    typer.echo(f"{'':32}" + " ".join(f"{name:>8}" for name in Outcome._fields))
    for kind in pool or POOLS:
        outcomes = []
        for file, bank in zip(files, banks, strict=True):
            others = [each for each in banks if each is not bank]
            drawn = (draw_pool(bank, others, kind, size, np.random.default_rng(seed)) for seed in range(seeds))
            outcomes += [label(each, answers, seed=seed, **keywords) for seed, each in enumerate(drawn)]
            _print(f"{kind}, {file.stem}", outcomes[-seeds:])
        _print(f"{kind}, all", outcomes)


def draw_pool(bank: Bank, others: Sequence[Bank], kind: str, size: int, rng: np.random.Generator) -> Bank:
    """Make a pool from a bank's test set. Junk is a third of it: other banks' images, or a third of its classes."""
    features, labels = np.asarray(bank.test), np.asarray(bank.test_labels)
    classes, junk = rng.permutation(len(bank.class_names)), features[:0]
    if kind == "foreign junk":
        junk = np.concatenate([rng.permutation(np.asarray(each.test))[:size] for each in others])
    elif kind == "kindred junk":
        dropped, classes = np.split(classes, [round(len(classes) / 3)])
        junk = features[np.isin(labels, dropped)]
    numbers = np.full(len(bank.class_names), JUNK)
    numbers[classes] = np.arange(len(classes))
    labels = numbers[labels]
    chance = np.geomspace(1, 1 / _TAIL if kind == "long tail" else 1, len(classes))[labels]
    rows = rng.permutation(np.flatnonzero((labels != JUNK) & (rng.random(len(labels)) < chance)))
    rows = rows[: min(2 * size // 3, 2 * len(junk)) if len(junk) else size]
    junk = rng.permutation(junk)[: len(rows) // 2]
    return Bank(
        pool=np.concatenate([features[rows], junk]),
        pool_labels=np.concatenate([labels[rows], np.full(len(junk), JUNK)]),
        text=bank.text[classes],
        class_names=tuple(bank.class_names[number] for number in classes),
        logit_scale=bank.logit_scale,
    )


def label(bank: Bank, answers: int, **keywords: Any) -> Outcome:
    """Answer from the pool's labels, which the labeller is not given, and score what it says of the other images."""
    unlabelled = Bank(pool=bank.pool, text=bank.text, class_names=bank.class_names, logit_scale=bank.logit_scale)
    with Labeller(unlabelled, **keywords) as labeller:
        truth = np.array([*labeller.classes, NONE_OF_THESE])[bank.pool_labels]
        while (left := answers - len(labeller.labels())) > 0 and (batch := labeller.ask()):
            for question in batch[:left]:
                labeller.tell(question, str(truth[int(question.name)]))
        said, ranked = labeller.accuracy(), labeller.predictions_by_class()
    truths = {name: truth[[int(str(each.path)) for each in group]] for name, group in ranked.items() if group}
    if not truths:
        raise InputError(f"{answers} answers leave none of the {len(bank.pool)} images to measure on.")
    true, predicted = np.concatenate(list(truths.values())), np.repeat(list(truths), list(map(len, truths.values())))
    accuracy, is_junk, is_rejected = np.mean(true == predicted), true == NONE_OF_THESE, predicted == NONE_OF_THESE
    by_class = [(said.by_class[name], np.mean(group == name)) for name, group in truths.items()]
    return Outcome(
        accuracy=float(accuracy),
        error=float(abs(said.estimate - accuracy)),
        bias=float(said.estimate - accuracy),
        covered=float(said.low <= accuracy <= said.high),
        width=said.high - said.low,
        class_covered=float(np.mean([each.low <= right <= each.high for each, right in by_class])),
        class_width=float(np.mean([each.high - each.low for each, _ in by_class])),
        caught=float(is_rejected[is_junk].mean()) if is_junk.any() else np.nan,
        rejected=float(is_rejected[~is_junk].mean()),
    )


def _print(title: str, outcomes: Sequence[Outcome]) -> None:
    means = zip(Outcome._fields, 100 * np.mean(outcomes, axis=0), strict=True)
    typer.echo(f"{title:32}" + " ".join(f"{mean:{max(8, len(name))}.1f}" for name, mean in means))
