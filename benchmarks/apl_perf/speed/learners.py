"""The learners' speed and memory, from one training step to a whole episode."""

import dataclasses
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, cast

import numpy as np
import torch

import apl_agents
from apl_gym.backbones.loading import load_backbone
from apl_gym.bank.bank import Bank
from apl_gym.envs.active_prompt import ActivePromptEnv
from apl_gym.learners.coop import CoOp
from apl_gym.learners.gradient import paper_batches
from apl_gym.utils.devices import choose_device, choose_precision, dot_rows
from apl_perf.episodes import play_episode
from apl_perf.speed.baselines import BATCH, CONTEXT, PlainCoOp
from apl_perf.speed.measure import Row, best_time, format_duration, interleaved_times, peak_memory, speed_up_row
from apl_perf.synthetic import (
    load_or_random_bank,
    random_bank,
    sample_clusters,
    save_random_clip,
    shipped_descriptions,
    with_views,
)

SIGLIP = "google/siglip-base-patch16-224"
TARGETS = {  # by hardware and precision
    "cpu fp32": {"class": 6, "shared": 25, "episode": 700},
    "cpu bf16": {"class": 12, "shared": 40, "episode": 1400},
    "cuda fp32": {"class": 5, "shared": 5},
    "cuda bf16": {"class": 5, "shared": 5},
}
_PAPER_CONTEXT = {"start": "random", "length": CONTEXT}
_STEPS_AT_ONCE = 3
_EPISODES = 10
_IMAGENET_POOL, _IMAGENET_TEST, _BLOCK = 1_281_167, 50_000, 20_000
_SHAPES = {  # classes, pool rows, test rows
    "DTD": (47, 2820, 1692),
    "EuroSAT": (10, 13_500, 8100),
    "Flowers102": (102, 4093, 2463),
    "Cars": (196, 6509, 8041),
}
_SIGLIP_DIM = 768


def coop() -> Iterator[Row]:
    """Time CoOp with CLIP ViT-B/32 on DTD's classes: a training step, the text tower, and whole episodes."""
    bank, device = with_views(_dtd_bank(512), 5), choose_device()
    # A step of the baseline costs the same whoever owns the context, but each is timed beside its own.
    baselines = {"class": PlainCoOp(bank.class_names, device, shared=False)}
    baselines["shared"] = PlainCoOp(bank.class_names, device, shared=True)
    paper_steps = 200 * sum(paper_batches(number * len(bank.class_names), BATCH) for number in range(1, 9))
    with tempfile.TemporaryDirectory() as folder:
        model = save_random_clip(Path(folder))
        for precision in dict.fromkeys(["fp32", choose_precision("auto", device)]):
            targets, common = TARGETS[f"{device.type} {precision}"], {"backbone": model, "precision": precision}
            step_times = {}
            for context, baseline in baselines.items():
                env = _prompt_env(bank, {**_PAPER_CONTEXT, "context": context, "steps": _STEPS_AT_ONCE}, **common)
                ours, step_times[context] = interleaved_times(_training_steps(env), baseline.step)
                work = f"coop step, 16 {'per-class' if context == 'class' else context} vectors, {precision}"
                yield speed_up_row(work, ours / _STEPS_AT_ONCE, step_times[context], targets[context])
            yield _matrix_rate(_prompt_env(bank, _PAPER_CONTEXT, **common), precision)
            note = f"the baseline is its step × {paper_steps:,}, without scoring the pool or the test set"
            for name, prompt in (("default prompt", {}), ("16 per-class vectors", _PAPER_CONTEXT)):
                seconds = _episode_time(_prompt_env(bank, prompt, **common))
                work = f"DTD episode, fast, {name}, {precision}"
                yield speed_up_row(work, seconds, paper_steps * step_times["class"], targets.get("episode"), note)
        if device.type == "cuda":
            for schedule, prompt, target in (("fast", {}, 2), ("paper", _PAPER_CONTEXT, 60)):
                seconds = _episode_time(_prompt_env(bank, {**prompt, "schedule": schedule}, backbone=model))
                work = f"DTD episode on the GPU, {schedule}"
                yield Row(
                    work=work, ours=format_duration(seconds), figure=seconds, unit=" s", target=target, at_most=True
                )


def siglip() -> Iterator[Row]:
    """Time a CoOp step with SigLIP, whose text tower attends to its padding, so that none can be dropped."""
    backbone, names = load_backbone(SIGLIP), list(shipped_descriptions("eurosat"))
    env = _prompt_env(random_bank(names, 100, 10, backbone.dim), {"steps": _STEPS_AT_ONCE}, backbone=SIGLIP)
    texts = [f"a photo of a {name}." for name in names]
    # The gradient stops at the embeddings, where a context would stand.
    backbone.model.text_model.embeddings.register_forward_hook(lambda _, __, rows: rows.requires_grad_())
    ours, baseline = interleaved_times(_training_steps(env), lambda: backbone.text_features(texts).sum().backward())
    note = "the baseline is the library's fp32 text tower alone, forward and backward, with no images"
    yield speed_up_row(
        f"coop step, SigLIP, 10 classes, {backbone.precision}", ours / _STEPS_AT_ONCE, baseline, note=note
    )
    yield _matrix_rate(env, f"SigLIP, {backbone.precision}")


def cars() -> Iterator[Row]:
    """Measure the peak memory of a step with many descriptions. Every step needs the same, so one is run."""
    shipped = shipped_descriptions("cars")
    described = {name: [*texts, *(f"also {text}" for text in texts)] for name, texts in shipped.items()}
    with tempfile.TemporaryDirectory() as folder:
        prompt = {**_PAPER_CONTEXT, "context": "description", "steps": 1}
        bank = random_bank(list(described), 6509, 8041, 512)
        env = _prompt_env(bank, prompt, backbone=save_random_clip(Path(folder)), descriptions=described)
        seconds = best_time(_training_steps(env), repeats=1, warm_up=0)
    work = f"Cars, {sum(map(len, described.values())):,} descriptions with 16 vectors each: peak memory of a step"
    yield Row(work=work, ours=format_duration(seconds), figure=peak_memory(), unit=" GB", target=8, at_most=True)


def schedules(data: Path, seeds: int) -> Iterator[Row]:
    """Compare the final accuracy of the `fast` and `paper` schedules on the same random labels.

    The paper's schedule starts afresh in every round, so its last round alone gives its final accuracy.
    """
    fast = ActivePromptEnv(data=data, self_training=False)
    paper = ActivePromptEnv(data=data, self_training=False, preset="paper", descriptions=None)
    for seed in range(seeds):
        fast.reset(seed=seed)
        infos = [fast.step(np.ones(fast.task.pool_size))[-1] for _ in range(fast.task.rounds)]
        rows = np.concatenate([info["queried"] for info in infos])
        ours = 100 * infos[-1]["accuracy"]
        baseline = 100 * paper.reset(seed=seed, options={"initial_labels": rows})[1]["accuracy"]
        yield Row(
            work=f"final accuracy on {fast.bank.name}, fast minus paper schedule, seed {seed}",
            ours=f"{ours:.1f}%",
            baseline=f"{baseline:.1f}%",
            figure=ours - baseline,
            unit=" points",
            target=-1,
        )


def residual(data: Path | None) -> Iterator[Row]:
    """Time steps and resets with `residual`, on an embedding file or a random bank of dtd-72px's shape."""
    bank = with_views(load_or_random_bank(data), 5)
    for self_training, target in ((False, 50), (True, 25)):
        env = ActivePromptEnv(data=bank, learner="residual", self_training=self_training)
        # The best episode's mean, since later rounds cost more than early ones.
        step = min(_mean_step(env, seed) for seed in range(_EPISODES))
        yield Row(
            work=f"residual env, {bank.name}" + ", self-training" * self_training,
            ours=format_duration(step),
            figure=1 / step,
            unit=" steps/s",
            target=target,
            note=f"the best of {_EPISODES} episodes; self-training has five made-up views",
        )
        if not self_training:
            reset = best_time(env.reset, repeats=_EPISODES)
            yield Row(
                work="its reset, over a step",
                ours=format_duration(reset),
                baseline=format_duration(step),
                figure=reset / step,
                target=1,
                at_most=True,
            )


def imagenet(agent: str) -> Iterator[Row]:
    """Measure the peak memory of an episode of `agent` on a random bank of ImageNet's shape."""
    with tempfile.TemporaryDirectory() as folder:
        self_training = apl_agents.resolve(agent).self_training
        bank = _imagenet_bank(Path(folder, "pool.npy"))
        env = ActivePromptEnv(data=bank, learner="residual", max_candidates=50_000, self_training=self_training)
        seconds = best_time(lambda: play_episode(env, agent), repeats=1, warm_up=0)
    yield Row(
        work=f"ImageNet's shape, {agent}{', self-training' * self_training}: peak memory of an episode",
        ours=format_duration(seconds),
        figure=peak_memory(),
        unit=" GB",
        target=8,
        at_most=True,
        note="made-up fp16 vectors without views; the mapped file's 1.3 GB is counted; 50,000 candidates a round",
    )


def transductive() -> Iterator[Row]:
    """Time the slowest round of `transductive` on random banks of four data sets' shapes."""
    for name, (n_classes, pool_size, test_size) in _SHAPES.items():
        bank = random_bank([f"class {number}" for number in range(n_classes)], pool_size, test_size, _SIGLIP_DIM)
        env = ActivePromptEnv(data=bank, learner="transductive")
        slowest = min(_slowest_step(env) for _ in range(2))
        yield Row(
            work=f"the slowest round, {name}'s shape",
            ours=format_duration(slowest),
            figure=slowest,
            unit=" s",
            target=1,
            at_most=True,
            note="made-up vectors; a whole step, with the state and the test accuracy",
        )


def _dtd_bank(dim: int) -> Bank:
    return random_bank(list(shipped_descriptions("dtd")), 2820, 1692, dim, template="{} texture.")


def _prompt_env(bank: Bank, prompt: dict[str, Any], **keywords: Any) -> ActivePromptEnv:
    return ActivePromptEnv(data=bank, prompt=prompt, self_training=False, **keywords)


def _training_steps(env: ActivePromptEnv) -> Callable[[], None]:
    """Return a function that runs the learner's own training on a batch like the baseline's."""
    env.reset(seed=0)
    learner, device = cast(CoOp, env.learner), env.task.device
    context = learner.first_context(np.random.default_rng(0))
    targets = torch.eye(env.task.n_classes, device=device)[np.arange(BATCH) % env.task.n_classes]
    return lambda: learner.train(context, np.arange(BATCH), targets, torch.ones(BATCH, device=device))


def _episode_time(env: ActivePromptEnv) -> float:
    return best_time(lambda: play_episode(env, "random"), repeats=1, warm_up=env.task.device != "cpu")


def _matrix_rate(env: ActivePromptEnv, label: str) -> Row:
    """Divide the operations of the linear layers that the tower really runs by the time of its whole pass."""
    learner = cast(CoOp, env.learner)
    tower, context = learner.layout.backbone.text_tower, learner.first_context(np.random.default_rng(0))
    chunks = tower.prepare(learner.layout.symbols)
    rows, prompts = sum(len(chunk.symbols) for chunk in chunks), len(learner.layout.symbols)
    weights_by_rows = tower.width**2 * (12 * rows * (len(tower.transformer.blocks) - 1) + 3 * rows + 9 * prompts)
    left, right = (
        torch.randn(2048, 2048, dtype=learner.layout.backbone.dtype, device=context.device) for _ in range(2)
    )
    ours, *plain = interleaved_times(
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


def _mean_step(env: ActivePromptEnv, seed: int) -> float:
    env.reset(seed=seed)
    action, start = np.ones(env.task.pool_size), time.perf_counter()
    for _ in range(env.task.rounds):
        env.step(action)
    return (time.perf_counter() - start) / env.task.rounds


def _imagenet_bank(file: Path) -> Bank:
    small = random_bank([f"class {number}" for number in range(1000)], 1, _IMAGENET_TEST, 512)
    rng = np.random.default_rng(0)
    centres = rng.standard_normal((1000, 512), np.float32)  # the same draw as `random_bank`'s
    labels = np.arange(_IMAGENET_POOL) % 1000
    pool = np.lib.format.open_memmap(file, "w+", np.float16, (_IMAGENET_POOL, 512))
    for start in range(0, _IMAGENET_POOL, _BLOCK):
        pool[start : start + _BLOCK] = sample_clusters(centres, labels[start : start + _BLOCK], rng)
    del pool
    return dataclasses.replace(small, pool=np.load(file, mmap_mode="r"), pool_labels=labels)


def _slowest_step(env: ActivePromptEnv) -> float:
    env.reset(seed=0)
    seconds = []
    while env.is_running:
        start = time.perf_counter()
        env.step(np.ones(env.task.pool_size))
        seconds.append(time.perf_counter() - start)
    return max(seconds)
