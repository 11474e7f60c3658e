"""How long `apl label` keeps a person waiting: for the page, for an answer to be saved, and for a batch."""

import contextlib
import dataclasses
import io
import json
import os
import re
import subprocess
import sys
import tempfile
import time
import uuid
from collections import defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPConnection
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from apl_app.page.address import sign
from apl_app.page.server import HOST
from apl_gym.bank.npz import save_bank
from apl_gym.errors import AplError
from apl_perf.synthetic import random_bank

SIGLIP_DIM = 768
ANSWER, DURING_FIT, BATCH = "an answer is saved", "the same, during a refit", "the next batch comes"
OPENS, RESUMES, PER_PHOTO = "the page opens", "it opens after a kill", "a photo is embedded"
TARGETS = {ANSWER: 0.1, DURING_FIT: 0.1, BATCH: 2, OPENS: 30, RESUMES: 30}
"""In seconds."""

_PICTURES = 20
_EMBEDDING_SECONDS = 30
_ANIMALS = ("cat", "dog", "fox", "owl", "bear", "deer", "frog", "goat", "lion", "seal")
_ANSWER_SECONDS = 0.5  # a quick person's, since a batch may depend on how many images are embedded meanwhile
Timings = dict[str, list[float]]


class _Server:
    """A client of `apl label`, which waits until the process has printed its address."""

    def __init__(self, process: subprocess.Popen[str]) -> None:
        lines = (re.search(r":(\d+)/#(\w+)", line) for line in process.stdout or ())
        if not (address := next(filter(None, lines), None)):
            raise AplError("`apl label` did not start.")
        self._port, self._proof = int(address[1]), ""
        self._proof = sign(address[2], self._send("state", None)[1]["challenge"])

    def request(self, path: str, body: dict[str, Any] | None = None) -> Any:
        status, reply = self._send(path, body)
        if status != 200:
            raise AplError(f"The server refused /api/{path}: {reply}")
        return reply

    def _send(self, path: str, body: dict[str, Any] | None) -> tuple[int, Any]:
        method, content = ("GET", None) if body is None else ("POST", json.dumps(body))
        headers = {"Content-Type": "application/json", "X-Proof": self._proof}
        with contextlib.closing(HTTPConnection(HOST, self._port)) as connection:
            connection.request(method, f"/api/{path}", content, headers)
            response = connection.getresponse()
            return response.status, json.load(response)


def time_vectors(size: int, n_classes: int, batches: int) -> Timings:
    """Time answers and batches on a pool of random vectors. Return seconds by kind of wait."""
    names = _class_names(n_classes)
    with _scratch_folder() as scratch:
        bank = random_bank(names, size, n_classes, SIGLIP_DIM, pool_names=np.array([f"{n}.png" for n in range(size)]))
        save_bank(dataclasses.replace(bank, pool=bank.pool.astype(np.float16)), file := scratch / "bank.npz")
        del bank
        Image.new("RGB", (8, 8)).save(scratch / "0.png")
        with _serving(scratch, [str(file)]) as server:
            return _time_batches(server, names, batches)


def time_photos(count: int, megapixels: float, n_classes: int, batches: int, backbone: str | None) -> Timings:
    """Time the start on a folder that the cache has never seen, and the answers and batches while it is embedded.

    Then kill the server, and time a second start, and some more of the embedding.
    """
    names = _class_names(n_classes)
    with _scratch_folder() as scratch:
        write_photos(folder := scratch / "photos", count, megapixels)
        words = [str(folder), "--classes", ",".join(names), *(("--backbone", backbone) if backbone else ())]
        start = time.perf_counter()
        with _serving(scratch, words) as server:
            server.request("batch", {})
            seconds = {OPENS: [time.perf_counter() - start], **_time_batches(server, names, batches)}
        restart = time.perf_counter()
        with _serving(scratch, words) as server:
            state = server.request("batch", {})
            seconds[RESUMES] = [(opened := time.perf_counter()) - restart]
            before = state["embedded"]
            while state["embedded"] < count and time.perf_counter() - opened < _EMBEDDING_SECONDS:
                time.sleep(1)
                state = server.request("state")
            if done := state["embedded"] - before:
                seconds[PER_PHOTO] = [(time.perf_counter() - opened) / done]
        return seconds


def write_photos(folder: Path, count: int, megapixels: float) -> None:
    """Write JPEGs as large as a camera's, and on Linux drop them from memory, so that they are read from the disk.

    A few pictures are repeated, with another number after the end of each file, which makes it a new image to the tool.
    """
    rng, height = np.random.default_rng(0), round((megapixels * 1e6 * 3 / 4) ** 0.5)
    size = (height * 4 // 3, height)
    grain = rng.integers(28, size=(*size[::-1], 1), dtype=np.uint8)  # it gives a photo's 0.3 bytes a pixel
    folder.mkdir()
    for first in range(min(count, _PICTURES)):
        shapes = Image.fromarray(rng.integers(220, size=(6, 8, 3), dtype=np.uint8)).resize(size)
        Image.fromarray(np.asarray(shapes) + grain).save(content := io.BytesIO(), "jpeg", quality=85)
        for number in range(first, count, _PICTURES):
            with (folder / f"{number}.jpg").open("wb", buffering=0) as file:
                file.write(content.getvalue() + str(number).encode())
                if sys.platform == "linux":
                    os.fsync(file.fileno())
                    os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def _class_names(count: int) -> list[str]:
    """Spell numbers in animals, since the learner would take numbered names for meaningless ones."""
    return [" ".join(_ANIMALS[int(digit)] for digit in str(number)) for number in range(count)]


def _time_batches(server: _Server, names: Sequence[str], batches: int) -> Timings:
    seconds: Timings = defaultdict(list)

    def timed(work: str, path: str, body: dict[str, Any]) -> Any:
        start = time.perf_counter()
        reply = server.request(path, body)
        seconds[work].append(time.perf_counter() - start)
        return reply

    def answer(work: str, item: dict[str, Any]) -> None:
        label = names[int(Path(item["name"]).stem) % len(names)]  # as `random_bank` deals them
        timed(work, "answer", {"id": uuid.uuid4().hex, "image": item["id"], "label": label})

    state = server.request("batch", {})
    with ThreadPoolExecutor(1) as background:
        for _ in range(batches):
            for item in (batch := state["batch"]):
                if state["embedded"] < state["progress"]["images"]:
                    time.sleep(_ANSWER_SECONDS)
                answer(ANSWER, item)
            coming = background.submit(timed, BATCH, "batch", {})
            while batch and not coming.done():  # as from another tab
                answer(DURING_FIT, batch[-1])
                time.sleep(0.05)
            state = coming.result()
    return seconds


@contextlib.contextmanager
def _scratch_folder() -> Iterator[Path]:
    """It is in the current folder, since a temporary one may be in memory, where reads and writes are too quick."""
    with tempfile.TemporaryDirectory(dir=".") as folder:
        yield Path(folder).absolute()


@contextlib.contextmanager
def _serving(scratch: Path, words: Sequence[str]) -> Iterator[_Server]:
    command = [sys.executable, "-m", "apl_app", "label", *words, "--port", "0", "--no-browser"]
    own_files = os.environ | {"APL_CACHE": str(scratch / "cache"), "XDG_STATE_HOME": str(scratch / "state")}
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=own_files) as process:
        try:
            yield _Server(process)
        finally:
            process.kill()
