"""Small made-up data for the tests."""

import dataclasses
import itertools

import numpy as np
from PIL import Image

from apl_gym.bank.bank import Bank


def unit(vectors):
    return (vectors / np.linalg.norm(vectors, axis=-1, keepdims=True)).astype(np.float32)


def made_up_bank(n_classes=4, per_class=30, dim=16, views=2, noise=0.3, seed=0, **changes):
    """Gaussian clusters, sorted by class as real splits are, with class embeddings that are a little off."""
    rng = np.random.default_rng(seed)
    centres = unit(rng.normal(size=(n_classes, dim)))
    parts = {}
    for part in ("pool", "val", "test"):
        labels = np.repeat(np.arange(n_classes), per_class)
        parts[part] = unit(centres[labels] + noise * rng.normal(size=(len(labels), dim)))
        parts[f"{part}_labels"] = labels
    if views:
        parts["pool_views"] = unit(parts["pool"][:, None] + 0.05 * rng.normal(size=(len(labels), views, dim)))
    parts["text"] = unit(centres + 0.3 * rng.normal(size=centres.shape))
    parts["class_names"] = tuple(f"thing {index}" for index in range(n_classes))
    return Bank(**{"logit_scale": 20.0, "template": "a photo of a {}.", **parts, **changes})


def bank_with_junk(**keywords):
    """Three classes, and in the pool's last 30 rows a fourth cluster that is junk."""
    bank = made_up_bank(**keywords)
    held_out = {name: array[:90] for name, array in bank.arrays.items() if name.startswith(("val", "test"))}
    labels = np.where(bank.pool_labels == 3, -1, bank.pool_labels)
    return dataclasses.replace(
        bank, **held_out, pool_labels=labels, text=bank.text[:3], class_names=bank.class_names[:3]
    )


def made_up_env(bank=None, **keywords):
    from apl_gym import ActivePromptEnv

    return ActivePromptEnv(**{"data": bank or made_up_bank(), "learner": "residual", "rounds": 3, **keywords})


def play(env, seed=0, act=lambda obs: np.ones(len(obs["indices"]))):
    """An episode as (observation, reward, info) for the reset and for each step."""
    obs, info = env.reset(seed=seed)
    steps, terminated = [(obs, 0.0, info)], False
    while not terminated:
        obs, reward, terminated, truncated, info = env.step(act(obs))
        assert not truncated
        steps.append((obs, reward, info))
    return steps


def distinct_agents():
    """The built-in agents, with one of herding's variants standing for all, since they differ only in defaults."""
    from apl_agents.registry import AGENTS

    return [name for name in AGENTS if name == "herding_junk" or not name.startswith("herding_")]


COLOURS = {"red": (200, 40, 40), "green": (40, 200, 40), "blue": (40, 40, 200)}


def paint_data_set(root, colours=COLOURS, sizes=(("train", 12), ("val", 3), ("test", 5))):
    """Write noisy patches of each colour, in a folder for each part and class."""
    rng = np.random.default_rng(0)
    for (part, size), (name, colour) in itertools.product(sizes, colours.items()):
        (root / part / name).mkdir(parents=True)
        for number in range(size):
            blocks = (colour + rng.integers(-40, 40, (5, 6, 3))).astype(np.uint8)
            Image.fromarray(blocks).resize((48, 40), 0).save(root / part / name / f"{number}.png")
    return root
