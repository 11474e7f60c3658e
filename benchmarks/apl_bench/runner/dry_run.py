"""`--dry-run`: the number of runs and their time. It downloads no data, embeds no image and writes no result."""

import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from rich.console import Console

from apl_bench import estimate
from apl_bench.experiment import Experiment
from apl_bench.plan import SEEDS, SEEDS_WHEN_SLOW
from apl_bench.runner.folder import Folder
from apl_bench.runner.planning import Planner
from apl_bench.runner.rows import Row, expand
from apl_bench.runner.running import missing_jobs, round_seconds
from apl_gym.backbones import DEFAULT_BACKBONE, load_backbone
from apl_gym.bank.bank import Bank
from apl_gym.bank.opening import inspect_data
from apl_gym.bank.screening import Screened
from apl_gym.bank.settings import DEFAULT_VIEWS
from apl_gym.errors import AplError
from apl_gym.hardware import choose_device
from apl_gym.settings import EnvSettings, env_settings

PAPER_SECONDS = 1.91 * 3600  # PSP's Table 9: an episode on DTD, on an RTX 3090
_WITHOUT_PROMPTS = ("residual", "transductive")
_MOST_STAND_INS, _TRIAL_IMAGES = 20_000, 4


def dry_run(
    experiment: Experiment,
    out: Path,
    console: Console,
    *,
    only: Sequence[str] | None = None,
    home: Path | None = None,
    jobs: int = 1,
    threads: int | None = None,
) -> None:
    rows, folder = expand(experiment, only), Folder(out)
    Planner(experiment, home).check_agents(rows)
    settings = [env_settings(**row.keywords) for row in rows]
    with_prompts = [each for each in settings if each.learner not in _WITHOUT_PROMPTS]
    on_cpu = any(choose_device(each.device).type == "cpu" for each in with_prompts if each.device in ("auto", "cpu"))
    seeds = experiment.seeds or (SEEDS_WHEN_SLOW if on_cpu else SEEDS)
    sizes = {"row": len(rows), "data set": len(experiment.data), "seed": seeds}
    factors = " × ".join(f"{count:,} {name}{'s' * (count > 1)}" for name, count in sizes.items())
    runs = len(rows) * len(experiment.data) * seeds
    console.print(f"{runs:,} run{'s' * (runs > 1)}: {factors}.")
    seconds = {
        data: _try(experiment.model_copy(update={"data": [data], "seeds": seeds}), rows, folder, home, threads, console)
        for data in experiment.data
    }
    known = [each for each in seconds.values() if each is not None]
    if known:
        scope = " for the sets that are ready" * (len(known) < len(seconds)) + f" with {jobs} jobs" * (jobs > 1)
        console.print(f"Estimated time{scope}: about {estimate.in_words(sum(known) / jobs)}, plus the agents' own.")
    as_published = sum(each.prompt.schedule == "paper" and each.rounds > 0 for each in with_prompts)
    if guess := as_published * seeds * (len(seconds) - len(known)) * PAPER_SECONDS:
        console.print(
            "Estimated time for the sets that are not ready, at the paper's own 1.9 GPU-hours an episode on DTD: "
            f"about {estimate.in_words(guess / jobs)}."
        )


def _try(
    experiment: Experiment, rows: list[Row], folder: Folder, home: Path | None, threads: int | None, console: Console
) -> float | None:
    """The seconds that one data set still needs, or None if it cannot run."""
    [data], planner = experiment.data, _WithStandIns(experiment, home, threads)
    setups = (folder.setup(path.name) for path in folder.root.glob("runs/*"))
    planner.embedded = [setup.source for setup in setups if setup]
    try:
        plan = planner.plan(rows)
        waiting, finished = missing_jobs(plan, folder, experiment)
        by_setup = round_seconds(waiting, plan)
    except AplError as error:
        console.print(f"  {data}: not ready. {error}")
        return None
    seconds = sum(sum(by_setup[job.setup.id]) for job in waiting)
    line = f"{len(waiting):,} to play" + f", about {estimate.in_words(seconds)}" * bool(waiting)
    line += f"; {finished:,} finished" * bool(finished)
    if planner.embedding_seconds:
        line += f"; embedding, unless it is cached, about {estimate.in_words(planner.embedding_seconds)}"
    console.print(f"  {data}: {line}.")
    return seconds + planner.embedding_seconds


class _WithStandIns(Planner):
    """Random vectors stand in for images that the folder has not seen embedded."""

    embedded: Sequence[dict[str, Any]] = ()
    embedding_seconds = 0.0

    def open(self, settings: EnvSettings, source: dict[str, Any]) -> Bank:
        found = inspect_data(settings, download=False)
        if not isinstance(found, Screened) or source in self.embedded:
            return super().open(settings, source)
        backbone = load_backbone(settings.backbone or DEFAULT_BACKBONE, settings.device, settings.precision)
        views = DEFAULT_VIEWS if settings.views is None else settings.views
        view_counts = {"pool_views": views, "pool_train_views": settings.train_views or 0}
        images = torch.zeros(_TRIAL_IMAGES, 3, backbone.image_size, backbone.image_size)
        backbone.encode_images(images[:1])  # the first call lays out the weights
        start = time.perf_counter()
        backbone.encode_images(images)
        count = sum(map(len, found.parts.values())) + sum(view_counts.values()) * len(found.parts.get("pool", ()))
        self.embedding_seconds += count * (time.perf_counter() - start) / _TRIAL_IMAGES

        rng, names = np.random.default_rng(0), found.source.class_names
        template = settings.template or found.source.template
        arrays: dict[str, Any] = {}
        for part, listed in found.parts.items():
            arrays[f"{part}_labels"] = labels = rng.permutation(listed.labels)[:_MOST_STAND_INS]
            arrays[part] = rng.standard_normal((len(labels), backbone.dim), np.float32)
        arrays |= {name: np.repeat(arrays["pool"][:, None], each, axis=1) for name, each in view_counts.items() if each}
        text = backbone.encode_text([template.replace("{}", name) for name in names]).numpy()
        return Bank(**arrays, text=text, class_names=names, backbone=backbone.name, template=template)
