"""Prompt learning with CLIP ViT-B/32, on DTD's classes."""

import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, cast

import numpy as np
import torch

from apl_gym.backbones.loading import load_backbone
from apl_gym.bank.bank import Bank
from apl_gym.envs.active_prompt import ActivePromptEnv
from apl_gym.learners.coop import CoOp
from apl_gym.learners.gradient import paper_batches
from apl_gym.utils.devices import choose_device, choose_precision, dot_rows
from apl_perf.speed.episodes import play
from apl_perf.speed.made_up import random_bank, random_clip, shipped_descriptions, with_views
from apl_perf.speed.measure import Row, best_time, duration, peak_memory, speed_up, turn_times
from apl_perf.speed.plain_coop import BATCH, CONTEXT, PlainCoOp

SIGLIP = "google/siglip-base-patch16-224"
TARGETS = {  # by hardware and precision
    "cpu fp32": {"class": 6, "shared": 25, "episode": 700},
    "cpu bf16": {"class": 12, "shared": 40, "episode": 1400},
    "cuda fp32": {"class": 5, "shared": 5},
    "cuda bf16": {"class": 5, "shared": 5},
}
_PAPER_CONTEXT = {"start": "random", "length": CONTEXT}
_STEPS_AT_ONCE = 3


def steps() -> Iterator[Row]:
    """One training step, the tower's rate, and whole episodes."""
    bank, device = with_views(_dtd(512), 5), choose_device()
    # A step of the baseline costs the same whoever owns the context, but each is timed beside its own.
    baselines = {"class": PlainCoOp(bank.class_names, device, shared=False)}
    baselines["shared"] = PlainCoOp(bank.class_names, device, shared=True)
    paper_steps = 200 * sum(paper_batches(number * len(bank.class_names), BATCH) for number in range(1, 9))
    with tempfile.TemporaryDirectory() as folder:
        model = random_clip(Path(folder))
        for precision in dict.fromkeys(["fp32", choose_precision("auto", device)]):
            targets, common = TARGETS[f"{device.type} {precision}"], {"backbone": model, "precision": precision}
            step_times = {}
            for context, baseline in baselines.items():
                env = _env(bank, {**_PAPER_CONTEXT, "context": context, "steps": _STEPS_AT_ONCE}, **common)
                ours, step_times[context] = turn_times(_training(env), baseline.step)
                work = f"coop step, 16 {'per-class' if context == 'class' else context} vectors, {precision}"
                yield speed_up(work, ours / _STEPS_AT_ONCE, step_times[context], targets[context])
            yield _matrix_rate(_env(bank, _PAPER_CONTEXT, **common), precision)
            note = f"the baseline is its step × {paper_steps:,}, without scoring the pool or the test set"
            for name, prompt in (("default prompt", {}), ("16 per-class vectors", _PAPER_CONTEXT)):
                seconds = _episode_time(_env(bank, prompt, **common))
                work = f"DTD episode, fast, {name}, {precision}"
                yield speed_up(work, seconds, paper_steps * step_times["class"], targets.get("episode"), note)
        if device.type == "cuda":
            for schedule, prompt, target in (("fast", {}, 2), ("paper", _PAPER_CONTEXT, 60)):
                seconds = _episode_time(_env(bank, {**prompt, "schedule": schedule}, backbone=model))
                work = f"DTD episode on the GPU, {schedule}"
                yield Row(work=work, ours=duration(seconds), figure=seconds, unit=" s", target=target, at_most=True)


def siglip() -> Iterator[Row]:
    """SigLIP's tower attends to its padding, so none can be dropped."""
    backbone, names = load_backbone(SIGLIP), list(shipped_descriptions("eurosat"))
    env = _env(random_bank(names, 100, 10, backbone.dim), {"steps": _STEPS_AT_ONCE}, backbone=SIGLIP)
    texts = [f"a photo of a {name}." for name in names]
    # The gradient stops at the embeddings, where a context would stand.
    backbone.model.text_model.embeddings.register_forward_hook(lambda _, __, rows: rows.requires_grad_())
    ours, baseline = turn_times(_training(env), lambda: backbone.text_features(texts).sum().backward())
    note = "the baseline is the library's fp32 text tower alone, forward and backward, with no images"
    yield speed_up(f"coop step, SigLIP, 10 classes, {backbone.precision}", ours / _STEPS_AT_ONCE, baseline, note=note)
    yield _matrix_rate(env, f"SigLIP, {backbone.precision}")


def cars() -> Iterator[Row]:
    """Memory with many descriptions. Every step needs the same, so one is run."""
    shipped = shipped_descriptions("cars")
    described = {name: [*texts, *(f"also {text}" for text in texts)] for name, texts in shipped.items()}
    with tempfile.TemporaryDirectory() as folder:
        prompt = {**_PAPER_CONTEXT, "context": "description", "steps": 1}
        bank = random_bank(list(described), 6509, 8041, 512)
        env = _env(bank, prompt, backbone=random_clip(Path(folder)), descriptions=described)
        seconds = best_time(_training(env), repeats=1, warm_up=0)
    work = f"Cars, {sum(map(len, described.values())):,} descriptions with 16 vectors each: peak memory of a step"
    yield Row(work=work, ours=duration(seconds), figure=peak_memory(), unit=" GB", target=8, at_most=True)


def _dtd(dim: int) -> Bank:
    return random_bank(list(shipped_descriptions("dtd")), 2820, 1692, dim, template="{} texture.")


def _env(bank: Bank, prompt: dict[str, Any], **keywords: Any) -> ActivePromptEnv:
    return ActivePromptEnv(data=bank, prompt=prompt, self_training=False, **keywords)


def _training(env: ActivePromptEnv) -> Callable[[], None]:
    """The learner's own steps, on a batch like the baseline's."""
    env.reset(seed=0)
    learner, device = cast(CoOp, env.learner), env.task.device
    context = learner.first_context(np.random.default_rng(0))
    targets = torch.eye(env.task.n_classes, device=device)[np.arange(BATCH) % env.task.n_classes]
    return lambda: learner.train(context, np.arange(BATCH), targets, torch.ones(BATCH, device=device))


def _episode_time(env: ActivePromptEnv) -> float:
    return best_time(lambda: play(env, "random"), repeats=1, warm_up=env.task.device != "cpu")


def _matrix_rate(env: ActivePromptEnv, label: str) -> Row:
    """The operations of the linear layers that the tower really runs, over the time of its whole pass."""
    learner = cast(CoOp, env.learner)
    tower, context = learner.layout.backbone.text_tower, learner.first_context(np.random.default_rng(0))
    chunks = tower.prepare(learner.layout.symbols)
    rows, prompts = sum(len(chunk.symbols) for chunk in chunks), len(learner.layout.symbols)
    weights_by_rows = tower.width**2 * (12 * rows * (len(tower.blocks) - 1) + 3 * rows + 9 * prompts)
    left, right = (torch.randn(2048, 2048, dtype=tower.dtype, device=context.device) for _ in range(2))
    ours, *plain = turn_times(
        lambda: tower(chunks, context.requires_grad_()).sum().backward(),
        lambda: left @ right.T,
        lambda: dot_rows(left, right),
    )
    rate, plain_rate = 2 * 2 * weights_by_rows / ours / 1e9, 2 * 2048**3 / min(plain) / 1e9
    return Row(
        work=f"the text tower's matrix rate, {label}",
        ours=f"{rate:.0f} GFLOP/s",
        baseline=f"{plain_rate:.0f} GFLOP/s",
        figure=100 * rate / plain_rate,
        unit="%",
        target=70,
        note="the whole pass is timed; the baseline is the faster of torch's and oneDNN's 2048³ product",
    )
