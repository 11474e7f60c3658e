"""How long the page waits: `apl label` as its own process, on made-up vectors, timed over HTTP."""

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
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPConnection
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from apl_gym.bank.npz import save_bank
from apl_gym.errors import AplError
from apl_perf.speed.made_up import random_bank

SIGLIP_DIM = 768
ANSWER, DURING_FIT, BATCH = "an answer is saved", "the same, during a refit", "the next batch comes"


def waits(size: int, n_classes: int, batches: int) -> dict[str, list[float]]:
    """Seconds, by what was waited for."""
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
    """Its files are in the current folder, since a temporary one may be in memory, where a write is too quick."""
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
