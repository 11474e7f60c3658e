"""Measurements of the labelling tool: the accuracy that its labels give, and how long its page waits."""

import contextlib
import dataclasses
import json
import os
import re
import subprocess
import sys
import tempfile
import time
import uuid
from collections import defaultdict
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPConnection
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from apl_agents.labeller import Labeller
from apl_gym.bank.npz import save_bank
from apl_gym.data.formats import find_data
from apl_gym.data.source import Source
from apl_gym.errors import AplError, InputError
from apl_perf.synthetic import random_bank

SIGLIP_DIM = 768
ANSWER, DURING_FIT, BATCH = "an answer is saved", "the same, during a refit", "the next batch comes"


class Outcome(NamedTuple):
    """What one simulated labelling of a folder achieved."""

    zero_shot: float  # accuracy before any answer
    accuracy: float  # on the images that were not asked
    confidence: float  # the mean, on the same images
    guessed_right: float  # the share of guesses that the answers confirmed, as the page shows it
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
            labels, progress, doubts = labeller.labels(), labeller.progress(), labeller.review()
            rest = [each for each in labeller.predictions() if each.path not in labels]
    return Outcome(
        zero_shot=float(np.mean([each.label == truth[str(each.path)] for each in before])),
        accuracy=float(np.mean([each.label == truth[str(each.path)] for each in rest])),
        confidence=float(np.mean([each.confidence for each in rest])),
        guessed_right=progress.guessed_right / progress.guessed,
        mistakes=sum(label != truth[name] for name, label in labels.items()),
        listed=len(doubts),
        caught=sum(question.label != truth[question.name] for question in doubts),
    )


def measure_latency(size: int, n_classes: int, batches: int) -> dict[str, list[float]]:
    """Time requests to `apl label`, run as its own process on random vectors. Return seconds by kind of request."""
    names = [f"kind {number}" for number in range(n_classes)]
    seconds: dict[str, list[float]] = defaultdict(list)
    with _server(names, size) as port, ThreadPoolExecutor(1) as background:

        def timed(work: str, path: str, body: dict[str, Any]) -> Any:
            start = time.perf_counter()
            reply = _post(port, path, body)
            seconds[work].append(time.perf_counter() - start)
            return reply

        def answer(work: str, item: dict[str, Any]) -> None:
            label = names[int(Path(item["name"]).stem) % n_classes]  # as `random_bank` deals them
            timed(work, "answer", {"id": uuid.uuid4().hex, "image": item["id"], "label": label})

        batch = _post(port, "batch", {})["batch"]
        for _ in range(batches):
            for item in batch:
                answer(ANSWER, item)
            coming = background.submit(timed, BATCH, "batch", {})
            while not coming.done():  # as from another tab
                answer(DURING_FIT, batch[-1])
                time.sleep(0.05)
            batch = coming.result()["batch"]
    return seconds


@contextlib.contextmanager
def _server(names: list[str], size: int) -> Iterator[int]:
    """Start `apl label`, and yield its port.

    Its files are in the current folder, since a temporary one may be in memory, where a write is too quick.
    """
    with tempfile.TemporaryDirectory(dir=".") as folder:
        bank = random_bank(names, size, len(names), SIGLIP_DIM, pool_names=np.array([f"{n}.png" for n in range(size)]))
        save_bank(dataclasses.replace(bank, pool=bank.pool.astype(np.float16)), file := Path(folder, "bank.npz"))
        del bank
        Image.new("RGB", (8, 8)).save(Path(folder, "0.png"))
        words = [sys.executable, "-m", "apl_app", "label", str(file), "--port", "0", "--no-browser"]
        own_cache = os.environ | {"APL_CACHE": str(Path(folder, "cache"))}
        with subprocess.Popen(words, stdout=subprocess.PIPE, text=True, env=own_cache) as process:
            try:
                ports = (int(found[1]) for line in process.stdout or () if (found := re.search(r"0\.1:(\d+)", line)))
                if not (port := next(ports, None)):
                    raise AplError("`apl label` did not start.")
                yield port
            finally:
                process.kill()


def _post(port: int, path: str, body: dict[str, Any]) -> Any:
    with contextlib.closing(HTTPConnection("127.0.0.1", port)) as connection:
        connection.request("POST", f"/api/{path}", json.dumps(body), {"Content-Type": "application/json"})
        response = connection.getresponse()
        if response.status != 200:
            raise AplError(f"The server refused /api/{path}: {response.read().decode()}")
        return json.load(response)
