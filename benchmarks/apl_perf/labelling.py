"""The accuracy that the labelling tool's labels give."""

import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from apl_agents.labeller import Labeller
from apl_gym.data.formats import find_data
from apl_gym.data.source import Source
from apl_gym.errors import InputError


class Outcome(NamedTuple):
    """What one simulated labelling of a folder achieved."""

    zero_shot: float  # accuracy before any answer
    accuracy: float  # on the images that were not asked
    confidence: float  # the mean, on the same images
    estimate: float  # of `accuracy`, as the page shows it
    mistakes: int  # wrong answers that were given
    listed: int  # labels in the review
    caught: int  # mistakes among those


def true_classes(data: str, data_root: Path | None) -> dict[Path, str]:
    """Return the class of each image in a folder of classes or a label table."""
    if not isinstance(source := find_data(data, data_root, download=False), Source):
        raise InputError("Give images with their classes: a folder for each class, or a table.")
    return {
        source.root / name: source.class_names[label]
        for images in source.listed.values()
        for name, label in zip(images.names, images.labels, strict=True)
    }


def simulate_labelling(
    files: Mapping[Path, str], seed: int, *, answers: int, share: float, mistakes: float, keywords: Mapping[str, Any]
) -> Outcome:
    """Label images with their true classes as the answers, and score the predictions for the others.

    The tool sees links to the files, under names that give no class away.

    Args:
        files: The true class of each image.
        seed: Fixes the subset, the queries and the mistakes.
        answers: The number of labels to give.
        share: The share of `files` to use.
        mistakes: The probability that an answer is another class.
        keywords: Passed to `Labeller`.
    """
    rng, classes = np.random.default_rng(seed), sorted(set(files.values()))
    paths = list(files)
    chosen = [paths[row] for row in rng.permutation(len(paths))[: round(share * len(paths))]]
    if len(chosen) <= answers:
        raise InputError(f"{answers} answers would leave none of the {len(chosen)} images to measure accuracy on.")
    links = {f"{number}{path.suffix}": path for number, path in enumerate(chosen)}
    truth = {name: files[path] for name, path in links.items()}
    with tempfile.TemporaryDirectory() as folder:
        for name, path in links.items():
            Path(folder, name).symlink_to(path)
        with Labeller(folder, classes, seed=seed, **keywords) as labeller:
            before = labeller.predictions()
            while (left := answers - labeller.progress().labelled) and (batch := labeller.ask()):
                for question in batch[:left]:
                    others = [name for name in classes if name != truth[question.name]]
                    labeller.tell(
                        question, str(rng.choice(others)) if rng.random() < mistakes else truth[question.name]
                    )
            labels, said, doubts = labeller.labels(), labeller.accuracy(), labeller.review()
            rest = [each for each in labeller.predictions() if each.path not in labels]
    return Outcome(
        zero_shot=float(np.mean([each.label == truth[str(each.path)] for each in before])),
        accuracy=float(np.mean([each.label == truth[str(each.path)] for each in rest])),
        confidence=float(np.mean([each.confidence for each in rest])),
        estimate=said.estimate,
        mistakes=sum(label != truth[name] for name, label in labels.items()),
        listed=len(doubts),
        caught=sum(question.label != truth[question.name] for question in doubts),
    )
