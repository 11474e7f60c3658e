"""Drawing an episode: the pool in two dimensions, with its labels, known junk, pseudo-labels and the last query.

The picture is made from the `Episode`, so it shows no label that was not paid for.
"""

from collections.abc import Sequence
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.colors import hsv_to_rgb, to_rgba_array
from matplotlib.figure import Figure
from sklearn.manifold import TSNE
from sklearn.utils.extmath import randomized_svd

from apl_gym.core.classes import Classes
from apl_gym.core.episode import Episode
from apl_gym.core.pool import Pool
from apl_gym.core.self_training import Labelled
from apl_gym.data.junk import JUNK

ANCHORS = 1200  # images that t-SNE lays out
BACKDROP = 5000  # the most points of each kind that are drawn
_DIMENSIONS = 48
_NEIGHBOURS = 4
_NEARBY = 0.02  # of the map's width

WIDTH, HEIGHT = 960, 720  # multiples of 16, as video codecs want
MOST_LISTED = 20  # more classes than this cannot be told apart by colour, so they are named on the map
_MOST_NAMED = 150
_PALETTE = (
    "tab:blue tab:orange tab:green tab:red tab:purple tab:brown tab:pink tab:olive tab:cyan navy "
    "gold lime magenta teal maroon lightskyblue lightsalmon darkolivegreen aquamarine indigo"
)
_INK, _GREY = "#222222", "#cccccc"
_UNLABELLED: dict[str, Any] = {"s": 10, "marker": "o", "linewidths": 0}
_PSEUDO: dict[str, Any] = {"s": 18, "marker": "x", "linewidths": 0.9}
_LABELLED: dict[str, Any] = {"s": 44, "marker": "o", "edgecolors": "white", "linewidths": 0.6}
_JUNK: dict[str, Any] = {"s": 36, "marker": "s", "edgecolors": "white", "linewidths": 0.6}
_QUERIED: dict[str, Any] = {"s": 110, "marker": "o", "edgecolors": _INK, "linewidths": 1.5}

# Keyed by `Classes`, which an env's episodes share, while each has its own reordered pool; or by a drawn pool.
_PROJECTIONS: WeakKeyDictionary[Classes | Pool, "Projection"] = WeakKeyDictionary()


class Projection:
    """Maps embeddings to the unit square: t-SNE on a sample, and any other image beside its neighbours in that sample.

    It is made from the embeddings alone, and is the same in every episode on one pool.
    """

    def __init__(self, pool: Pool) -> None:
        rng = np.random.default_rng(0)
        rows = rng.choice(pool.size, min(pool.size, BACKDROP), replace=False)
        features = (pool if pool.is_drawn else pool.reordered(np.arange(pool.size))).features(rows).cpu().numpy()
        self._mean = features.mean(axis=0)
        self._axes = randomized_svd(features[:ANCHORS] - self._mean, _DIMENSIONS, n_iter=2, random_state=0)[2].T
        self._anchors = self._reduced(features[:ANCHORS])
        self._places = _lay_out(self._anchors, rng)
        self.backdrop = self.place(features)

    def place(self, features: np.ndarray) -> np.ndarray:
        """Map unit embeddings `(n, D)` to positions `(n, 2)`."""
        points, anchors = self._reduced(features), self._anchors
        squares = (points**2).sum(axis=1)[:, None] - 2 * points @ anchors.T + (anchors**2).sum(axis=1)
        nearest = np.argpartition(squares, range(min(_NEIGHBOURS, len(anchors))), axis=1)[:, :_NEIGHBOURS]
        places = self._places[nearest]
        # A neighbour in another cluster must not drag the point into the empty space between the two.
        apart = ((places - places[:, :1]) ** 2).sum(axis=2) / _NEARBY**2
        weights = 1 / (np.take_along_axis(squares, nearest, axis=1).clip(min=1e-12) * (1 + apart))
        return (weights[:, :, None] * places).sum(axis=1) / weights.sum(axis=1, keepdims=True)

    def _reduced(self, features: np.ndarray) -> np.ndarray:
        return (features - self._mean).astype(np.float64) @ self._axes


def _lay_out(points: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    places = 1e-6 * rng.normal(size=(len(points), 2))  # separates equal rows
    places[:, : points.shape[1]] += points[:, :2]
    if len(points) > 10 and points.shape[1] > 2:
        start = 1e-4 * places / places[:, 0].std()
        perplexity = min(20, len(points) / 4)
        places = TSNE(perplexity=perplexity, init=start, max_iter=400, angle=0.8, random_state=0).fit_transform(points)
    middle = (places.min(axis=0) + places.max(axis=0)) / 2
    return 0.5 + (places - middle) / np.ptp(places, axis=0).clip(min=1e-3)


def projection_of(pool: Pool) -> Projection:
    """Return the pool's projection, which is computed on first use."""
    key = pool if pool.is_drawn else pool.classes
    if key not in _PROJECTIONS:
        _PROJECTIONS[key] = Projection(pool)
    return _PROJECTIONS[key]


def draw(episode: Episode, last_query: Labelled) -> np.ndarray:
    """Draw the pool in grey, under its pseudo-labels, junk, labels and last query, as bytes `(HEIGHT, WIDTH, 3)`."""
    pool, names = episode.pool, episode.pool.classes.names
    projection, colours = projection_of(pool), class_colours(len(names))
    with_ink = np.vstack([colours, to_rgba_array(_INK)[:, :3]])  # the last row is what junk's label picks
    is_listed = len(names) <= MOST_LISTED
    figure = Figure((WIDTH / 100, HEIGHT / 100), dpi=100, facecolor="white", frameon=True)
    figure.set_layout_engine("none")
    canvas = FigureCanvasAgg(figure)
    axes = figure.add_axes((0, 0, 1, 1), xlim=(0, WIDTH), ylim=(0, HEIGHT))  # so all positions are in pixels
    axes.set_axis_off()
    corner, extent = np.array([24, 24]), np.array([WIDTH - (300 if is_listed else 48), HEIGHT - 90])

    def mark(some: Labelled, style: dict[str, Any]) -> tuple[np.ndarray, np.ndarray]:
        ids, labels = some.ids[-BACKDROP:], some.labels[-BACKDROP:]
        places = corner + extent * projection.place(pool.features(ids).cpu().numpy())
        shrunk = {name: style[name] * (1 if is_listed else 0.55) for name in ("s", "linewidths")}
        axes.scatter(places[:, 0], places[:, 1], c=with_ink[labels], **style | shrunk)
        return places, labels

    x, y = (corner + extent * projection.backdrop).T
    axes.scatter(x, y, c=_GREY, **_UNLABELLED)
    mark(episode.pseudo_labelled, _PSEUDO)
    if len(junk := episode.junk):
        mark(Labelled(junk, np.full(len(junk), JUNK)), _JUNK)
    places, labels = mark(episode.labelled, _LABELLED)
    mark(last_query, _QUERIED)
    _write_heading(axes, episode, last_query)
    if is_listed:
        _list_classes(axes, names, colours, episode.labelled.labels, last_query.without_junk().labels)
    else:
        _name_classes(axes, names, colours, places, labels)
    canvas.draw()
    return np.asarray(canvas.buffer_rgba())[:, :, :3].copy()


def class_colours(count: int) -> np.ndarray:
    """Choose RGB colours for the classes, shape `(count, 3)`. Grey is kept for unlabelled images."""
    if count <= MOST_LISTED:
        return to_rgba_array(_PALETTE.split())[:count, :3]
    steps = np.arange(count)
    hues = steps * (3 - 5**0.5) / 2 % 1  # the golden angle keeps any run of hues apart
    shades = np.array([(0.85, 0.85), (0.9, 0.55), (0.55, 0.9)])[steps % 3]
    return hsv_to_rgb(np.column_stack([hues, shades]))


def _write(axes: Axes, x: float, y: float, text: str, size: float = 10, **style: Any) -> Any:
    style = {"color": _INK, "va": "center"} | style
    return axes.text(x, y, text, fontsize=size, parse_math=False, usetex=False, **style)


def _shortened(name: str, length: int) -> str:
    return name if len(name) <= length else name[: length - 1] + "…"


def _write_heading(axes: Axes, episode: Episode, last_query: Labelled) -> None:
    y, labelled = HEIGHT - 26, len(episode.labelled)
    _write(axes, 24, y, f"Round {episode.round}", 14, weight="bold")
    keys = [
        (f"{episode.pool.size - len(episode.answers):,} unlabelled", _UNLABELLED | {"s": 24}, _GREY),
        (f"{len(episode.pseudo_labelled):,} pseudo-labels", _PSEUDO, "grey"),
        (f"{labelled:,} labels", _LABELLED, "grey"),
        (f"{len(last_query):,} in the last query", _QUERIED, "grey"),
    ]
    places: tuple[int, ...] = (200, 390, 590, 740)
    if junk := len(episode.junk):
        keys.insert(3, (f"{junk:,} junk", _JUNK, _INK))
        places = (160, 330, 510, 635, 755)
    for x, (text, style, colour) in zip(places, keys, strict=True):
        axes.scatter([x], [y], c=colour, **style)
        _write(axes, x + 13, y, text)


def _list_classes(axes: Axes, names: Sequence[str], colours: np.ndarray, labels: np.ndarray, new: np.ndarray) -> None:
    x, heights = WIDTH - 240, [HEIGHT - 80 - 30 * line for line in range(len(names))]
    axes.scatter(np.full(len(names), x), heights, c=colours, s=90, linewidths=0)
    counts, gains = (np.bincount(some, minlength=len(names)) for some in (labels, new))
    for name, y, count, gain in zip(names, heights, counts, gains, strict=True):
        _write(axes, x + 13, y, _shortened(name, 19), 9)
        _write(axes, WIDTH - 66, y, f"{count:,}", 9, ha="right")
        _write(axes, WIDTH - 61, y, f"({gain} new)" if gain else "", 8)


def _name_classes(
    axes: Axes, names: Sequence[str], colours: np.ndarray, places: np.ndarray, labels: np.ndarray
) -> None:
    """Write a class's name above its most central label: most labelled first, and never over another name."""
    counts = np.bincount(labels)
    taken: list[Any] = []
    for label in np.argsort(-counts, kind="stable")[: min(_MOST_NAMED, np.count_nonzero(counts))]:
        own = places[labels == label]
        x, y = own[np.abs(own - np.median(own, axis=0)).sum(axis=1).argmin()]
        plate = {"facecolor": "white", "edgecolor": "none", "alpha": 0.75, "pad": 0.6}
        style = {"color": 0.65 * colours[label], "ha": "center", "bbox": plate}
        text = _write(axes, np.clip(x, 70, WIDTH - 70), y + 14, _shortened(names[label], 22), 8, **style)
        box = text.get_window_extent().padded(2)
        if box.count_overlaps(taken):
            text.remove()
        else:
            taken.append(box)
