"""Train the weights that `learned` ships with: `python scripts/train_learned.py OUT SMALL LARGE BANK...`.

It plays SMALL episodes on small pools, and then LARGE episodes on pools of up to 1,700 images.
Beside each bank it trains on an altered copy, since tasks from a few sets of photos are too much alike. In the copy, a
few directions hold most of the variance and the class names are vague, as they are far from CLIP's training data.
"""

import dataclasses
import shutil
import sys
from pathlib import Path

import numpy as np
from rich.console import Console

from apl_agents.learned.policy import FORMAT
from apl_bench.studies.train import TrainingRun, train
from apl_gym.bank.build import open_bank
from apl_gym.envs.tasks import task_settings
from apl_gym.utils.tensor_files import load_tensors, save_tensors

KEPT_AT = (512, 2048)  # episodes, for the learning curve
SMALL = {"merged": (1, 3)}
LARGE = {"merged": (1, 4), "pool_per_class": (20, 130)}  # two to three times as slow, so they come last
FINE_TUNING = {"tasks_per_update": 16, "learning_rate": 0.3, "network_rate": 1e-3}
DIRECTIONS, REST, VAGUENESS = 12, 0.45, 0.45


def unit(rows):
    """Scale rows to length 1."""
    rows = np.asarray(rows, np.float32)
    return rows / np.linalg.norm(rows, axis=1, keepdims=True)


def altered(bank, rng):
    """Shrink all but the main directions of the images, and blend each class's name with two of its neighbours'."""
    pool, text = unit(bank.pool), unit(bank.text)
    mean, main = pool.mean(axis=0), np.linalg.eigh(np.cov(pool.T))[1][:, -DIRECTIONS:].astype(np.float32)

    def narrowed(rows):
        centred = unit(rows) - mean
        return unit(mean + REST * centred + (1 - REST) * centred @ main @ main.T)

    nearest = np.argsort(-text @ text.T, axis=1)
    others = np.take_along_axis(nearest, rng.integers(1, min(16, len(text)), (len(text), 2)), axis=1)
    vague = unit((1 - VAGUENESS) * text + VAGUENESS * text[others].mean(axis=1))
    changes = {"pool": narrowed(bank.pool), "val": narrowed(bank.val), "test": None, "test_labels": None}
    return dataclasses.replace(bank, **changes, text=vague, name=f"{bank.name}-altered")


def main(out, small, large, *paths):
    """Train in the folder `out`, keep the agent at `KEPT_AT` and after each stage, and write `shipped.safetensors`."""
    banks, rng = [open_bank(task_settings(data=path, views=0)) for path in paths], np.random.default_rng(0)
    banks += [altered(bank, rng) for bank in banks]

    def advance(run, folder, episodes, total):
        if not (kept := Path(out, f"after-{total}.safetensors")).exists():
            shutil.copy(train(run, episodes, Path(out, folder), Console(), check_every=0), kept)
        return kept

    run = TrainingRun("learned", banks, 0, {"tasks": SMALL})
    for stop in (*(each for each in KEPT_AT if each < int(small)), int(small)):
        kept = advance(run, "small", stop, stop)
    run = TrainingRun("learned", banks, 1, {"tasks": LARGE, "learned": FINE_TUNING | {"checkpoint": str(kept)}})
    kept = advance(run, "large", int(large), int(small) + int(large))
    weights = {name: value for name, value in load_tensors(kept, FORMAT)[0].items() if name.startswith("weights.")}
    command = " ".join(["python scripts/train_learned.py OUT", small, large, *paths])
    save_tensors(Path(out, "shipped.safetensors"), FORMAT, weights, {"command": command})


if __name__ == "__main__":
    main(*sys.argv[1:])
