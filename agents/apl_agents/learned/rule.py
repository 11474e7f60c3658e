"""The policy: from its weights and a scene to a batch.

The weights are a table with a row for each of `STAGES` and a column for each of `NAMES`.
"""

import numpy as np

from apl_agents.herding import HerdingSettings
from apl_agents.learned.features import Scene
from apl_agents.learned.gains import Coverage, LinearModel

# Beside each name is the size of a change that matters, which is the unit in which training explores.
WORTH = {"log_doubt": 0.3, "zero_shot_agreement": 0.6, "class_size": 0.5}
TRAITS = {
    "doubt": 0.3,
    "spread": 0.4,
    "zero_shot_agreement": 0.25,
    "neighbour_agreement": 0.35,
    "density": 0.2,
    "class_size": 0.2,
}
BATCH = {"coverage": 0.35, "variance": 0.45, "correction": 0.4, "class_count": 0.2, "batch_count": 0.2}
UNITS = {"log_width": 0.4} | {f"worth.{name}": unit for name, unit in WORTH.items()} | TRAITS | BATCH
NAMES = tuple(UNITS)
STAGES = ("first", "later", "trend")


def like_herding(settings: HerdingSettings) -> np.ndarray:
    """The weights that pick as `herding` does, at no labels and from one label a class on."""
    table = np.zeros((len(STAGES), len(NAMES)), np.float32)
    table[:2, NAMES.index("log_width")] = np.log(settings.width)
    table[:2, NAMES.index("coverage")] = 1
    table[1, NAMES.index("worth.log_doubt")] = settings.uncertainty
    return table


def at_stage(table: np.ndarray, labels_per_class: float) -> dict[str, float]:
    """`first` fades into `later` at one label a class. `trend` then runs from −1 to +1, which it reaches at eight."""
    begun = min(labels_per_class, 1.0)
    trend = np.log2(np.clip(labels_per_class, 1, 8)) / 1.5 - 1
    return dict(zip(NAMES, (np.array([1 - begun, begun, begun * trend]) @ table).tolist(), strict=True))


def pick(table: np.ndarray, scene: Scene, count: int) -> list[int]:
    """`count` distinct rows. Each has the best score, given the labels and the rows before it."""
    weight = at_stage(table, scene.class_counts.mean())
    log_worth = np.sum([weight[f"worth.{name}"] * scene.traits[name] for name in WORTH], axis=0)
    worth = np.exp(np.maximum(log_worth - log_worth.max(), -20))  # the floor keeps out slow, denormal numbers
    steepness = float(2 * np.exp(-np.clip(weight["log_width"], -2.5, 5)))
    similar = (scene.cosines - 1).mul_(steepness).exp_().cpu().numpy()
    coverage = Coverage(similar, np.exp(steepness * (scene.nearest_label - 1)), worth)
    model = LinearModel(scene.covariance, scene.errors, worth, count)
    fixed = np.sum([weight[name] * scene.traits[name] for name in TRAITS], axis=0)
    in_batch = np.zeros(len(scene.class_counts), np.float32)  # the expected classes of the picks

    picked: list[int] = []
    while True:
        by_class = weight["class_count"] * surplus(scene.class_counts + in_batch)
        by_class += weight["batch_count"] * surplus(in_batch)
        scores = (
            fixed
            + weight["coverage"] * log_share(coverage.gains)
            + weight["variance"] * log_share(model.variance_gains())
            + weight["correction"] * signed_share(model.error_gains())
            + scene.probabilities @ by_class.astype(np.float32)
        )
        # A copy of a row that is labelled or picked teaches nothing, whatever the weights say.
        scores[coverage.covered > 1 - 1e-5 * steepness] -= 1e6
        scores[picked] = -np.inf
        picked.append(row := int(scores.argmax()))
        if len(picked) == count:
            return picked
        coverage.add(row)
        model.add(row)
        in_batch += scene.probabilities[row]


def log_share(values: np.ndarray) -> np.ndarray:
    """The logarithm of each value's share of the largest, with a floor above the noise of rounding."""
    return np.log(np.maximum(values / max(values.max(), 1e-30), 1e-4))


def signed_share(values: np.ndarray) -> np.ndarray:
    """From −1 to 1, which the largest value gets unless it hardly stands out from 0."""
    return np.maximum(values / max(values.max(), values.std(), 1e-30), -1)


def surplus(counts: np.ndarray) -> np.ndarray:
    """The logarithm of how far each class is ahead of the mean."""
    return np.log((counts + 0.5) / (counts.sum() / len(counts) + 0.5))
