"""PSP's state for `state="statistics"`: numbers about each candidate whose meaning depends on neither K, D nor n."""

import math
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from apl_agents.base import as_tensor
from apl_agents.heuristics.herding import gaussian_kernel, herd, margin_uncertainty
from apl_gym.core.state import State
from apl_gym.utils.devices import dot_rows

STATISTICS = (
    "doubt",
    "log_doubt",
    "entropy",
    "zero_shot_doubt",
    "zero_shot_agreement",
    "neighbour_agreement",
    "density",
    "coverage",
    "doubtful_coverage",
    "redundancy",
    "herding_order",
    "near_label",
    "near_junk",
    "text_cosine",
    "class_size",
    "class_labels",
    # The rest are the same for every candidate.
    "is_first_query",
    "labels_per_class",
    "junk_rate",
    "mean_doubt",
    "imbalance",
)
"""The columns, in order. A checkpoint's first layers depend on them."""

WIDTH = 0.6  # of herding's kernel
MOST_COLUMNS = 2048  # each candidate is compared with this many others at most, so the time is linear in n
BLOCK_ROWS = 2048
HERDED_QUERIES = 4  # `herding_order` falls to 0 over this many queries' worth of greedy picks

# Replay reads a state many times, and the kernel costs more than a gradient step.
_computed: WeakKeyDictionary[State, np.ndarray] = WeakKeyDictionary()


def candidate_statistics(state: State, device: str) -> np.ndarray:
    """Compute `STATISTICS` for each candidate, shape `(n, len(STATISTICS))`. Each has a spread of about 1."""
    if state not in _computed:
        columns = _compute(state, device)
        table = np.empty((len(state.indices), len(STATISTICS)), np.float32)
        for place, name in enumerate(STATISTICS):
            values = columns[name]
            table[:, place] = values.cpu().numpy() if isinstance(values, Tensor) else values
        _computed[state] = table
    return _computed[state]


def _compute(state: State, device: str) -> dict[str, Tensor | float]:
    features, labelled, junk, names = (
        as_tensor(array, device)
        for array in (state.features, state.labelled_features, state.junk_features, state.class_embeddings)
    )
    # The floor keeps out denormal floats, whose products are many times slower.
    probabilities, zero_shot = (
        as_tensor(array, device).clamp(min=1e-9) for array in (state.probabilities, state.zero_shot)
    )
    n_classes, asked = probabilities.shape[1], len(labelled) + len(junk)
    mean = sum(part.sum(dim=0) for part in (features, labelled, junk)) / (len(features) + asked)
    points = normalize(features - mean, dim=1)
    near_label, near_junk = (_nearest(points, normalize(part - mean, dim=1)) for part in (labelled, junk))
    covered, doubt = near_label.maximum(near_junk), margin_uncertainty(probabilities)
    class_sizes = probabilities.mean(dim=0) * n_classes
    label_counts = as_tensor(np.bincount(state.labels, minlength=n_classes) + 0.5, device)
    return {
        **_compare_candidates(points, probabilities, doubt, covered, int(state.query_size)),
        "doubt": 3 * doubt - 1.5,
        "log_doubt": _standardise(doubt.clamp(min=1e-3).log()),
        "entropy": _standardise(-(probabilities * probabilities.log()).sum(dim=1)),
        "zero_shot_doubt": 3 * margin_uncertainty(zero_shot) - 1.5,
        "zero_shot_agreement": 3 * (probabilities * zero_shot).sum(dim=1) - 1.5,
        "near_label": 5 * near_label - 1,
        "near_junk": 5 * near_junk,
        "text_cosine": _standardise(dot_rows(features, names).amax(dim=1)),
        "class_size": 2 * probabilities @ (class_sizes + 0.1).log(),
        "class_labels": 2 * probabilities @ (label_counts / label_counts.mean()).log(),
        "is_first_query": float(asked == 0),
        "labels_per_class": math.log1p(len(labelled) / n_classes) - 1,
        "junk_rate": 3 * len(junk) / (asked + 1),
        "mean_doubt": 4 * doubt.mean() - 2,
        "imbalance": 2 * (class_sizes - 1).abs().mean() - 1,
    }


def _compare_candidates(
    points: Tensor, probabilities: Tensor, doubt: Tensor, covered: Tensor, query_size: int
) -> dict[str, Tensor]:
    """Compute the statistics that need the kernel between candidates."""
    some = slice(MOST_COLUMNS)  # pool ids are shuffled, so the first rows are a random sample
    parts = []
    for block in points.split(BLOCK_ROWS):
        kernel = gaussian_kernel(block, points[some], WIDTH)
        gains, total = (kernel - covered[some]).clamp_min_(0), kernel.sum(dim=1)
        parts.append((total, gains.sum(dim=1), gains @ doubt[some], kernel @ probabilities[some] / total[:, None]))
    density, coverage, doubtful_coverage, of_neighbours = map(torch.cat, zip(*parts, strict=True))

    # The actor scores all rows at once. For a diverse query, it must be told which rows repeat better ones.
    best = doubtful_coverage.argsort(descending=True)[some]
    redundancy, is_whole = [], kernel.shape == (len(points), len(points))
    for block, own in zip(points.split(BLOCK_ROWS), doubtful_coverage.split(BLOCK_ROWS), strict=True):
        with_best = kernel[:, best] if is_whole else gaussian_kernel(block, points[best], WIDTH)
        redundancy.append((with_best * (doubtful_coverage[best] > own[:, None])).amax(dim=1))
    among = kernel if is_whole else gaussian_kernel(points[some], points[some], WIDTH)
    order = herd(among, covered[some], doubt[some], min(HERDED_QUERIES * query_size, len(among)))
    earliness = np.zeros(len(points), np.float32)
    earliness[order] = np.linspace(4, 0, len(order), endpoint=False)
    return {
        "herding_order": torch.from_numpy(earliness),
        "neighbour_agreement": _standardise((probabilities * of_neighbours).sum(dim=1)),
        "density": _standardise(density.log()),
        "coverage": _standardise(coverage.sqrt()),
        "doubtful_coverage": _standardise(doubtful_coverage.sqrt()),
        "redundancy": _standardise(torch.cat(redundancy)),
    }


def _nearest(points: Tensor, anchors: Tensor) -> Tensor:
    """Compute each point's kernel with its nearest anchor, or 0 if there is none."""
    if not len(anchors):
        return points.new_zeros(len(points))
    return torch.cat([gaussian_kernel(block, anchors, WIDTH).amax(dim=1) for block in points.split(BLOCK_ROWS)])


def _standardise(values: Tensor) -> Tensor:
    return ((values - values.mean()) / (values.std(correction=0) + 1e-4)).clamp(-5, 5)
