"""Running images and their views through a backbone."""

from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch

from apl_gym.bank.screening import digest_of, workers
from apl_gym.bank.settings import ViewSettings
from apl_gym.bank.views import numbered_view
from apl_gym.data.images import decode
from apl_gym.errors import InputError

if TYPE_CHECKING:
    from apl_gym.backbones import Backbone

CPU_BATCH = 32
GPU_BATCH = 256


class Job(NamedTuple):
    file: Path
    digest: bytes
    views: list[int]  # as `numbered_view` takes them


def encode(
    jobs: Iterable[Job], backbone: "Backbone", recipe: ViewSettings, *, on_gpu: bool
) -> Iterator[tuple[list[Job], np.ndarray]]:
    """Each batch of jobs, with a vector for every view of every job."""
    with ThreadPoolExecutor(workers()) as threads:
        waiting: deque[tuple[list[Job], list[Future[list[torch.Tensor]]]]] = deque()

        def finish() -> tuple[list[Job], np.ndarray]:
            batch, prepared = waiting.popleft()
            wait(prepared)
            pixels = torch.stack([view for views in prepared for view in views.result()])
            return batch, backbone.encode_images(pixels).numpy()

        for batch in _batches(jobs, GPU_BATCH if on_gpu else CPU_BATCH):
            waiting.append((batch, [threads.submit(_prepare, job, backbone, recipe) for job in batch]))
            # A GPU works while the next batch is prepared. On a CPU, the two would only hinder each other.
            if len(waiting) > on_gpu:
                yield finish()
        if waiting:
            yield finish()


def _batches(jobs: Iterable[Job], size: int) -> Iterator[list[Job]]:
    batch, n_views = [], 0
    for job in jobs:
        batch.append(job)
        n_views += len(job.views)
        if n_views >= size:
            yield batch
            batch, n_views = [], 0
    if batch:
        yield batch


def _prepare(job: Job, backbone: "Backbone", recipe: ViewSettings) -> list[torch.Tensor]:
    try:
        content = job.file.read_bytes()
    except OSError as error:
        raise InputError(f"Cannot read {job.file} any more: {error.strerror}. Run again to go on.") from None
    if digest_of(content) != job.digest:
        raise InputError(f"{job.file} changed while the images were being embedded. Run again to go on.")
    image = decode(content)
    # Seeded by the pixels, a view is the same whatever the file's name, format or place in the set.
    seed = int.from_bytes(digest_of(image.resize((8, 8), 0).tobytes()))
    return [backbone.preprocess(numbered_view(image, backbone.image_size, recipe, seed, view)) for view in job.views]
