"""`check_learner`: test a learner on a small made-up pool, and say in plain words what is wrong with it."""

import contextlib
import copy
import json
import random
import tempfile
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from apl_gym.backbones.loading import load_backbone
from apl_gym.config.env_settings import EnvSettings, build_settings
from apl_gym.core.classes import Classes
from apl_gym.core.learner import Head, Learner
from apl_gym.core.pool import Pool, Vectors
from apl_gym.errors import InputError
from apl_gym.learners.made_up import NAMES, POOL_SIZE, TEST_SIZE, made_up_bank
from apl_gym.learners.prompts import Prompts
from apl_gym.learners.registry import declared_needs, learner_class, make_learner
from apl_gym.utils.devices import choose_device

_DIM = 16  # unlike the other sizes, so that a transposed shape shows
_TOLERANCE = 1e-4  # of the largest log-probability
_DEFAULTS = {"device": "cpu", "precision": "fp32", "descriptions": None}
_GLOBAL_GENERATORS = ("torch", "numpy.random", "random")


class _Examples(NamedTuple):
    """The arguments of one `fit`, and what is special about them."""

    ids: np.ndarray
    targets: Tensor
    weights: Tensor
    situation: str


class _Fault(Exception):
    """Something is wrong with the learner. The message follows the learner's name."""


def check_learner(learner: str | type[Learner] | Learner, **keywords: Any) -> None:
    """Test that a learner works with the environment, as Gymnasium's `check_env` tests an environment.

    The learner is trained about thirty times on a made-up pool of 40 images in 4 classes, with whatever it
    declares that it needs. The checks are that:

    - `logits` gives numbers of the right shape and type, and scores each image on its own;
    - `fit` copes with absent classes, a single example, a fully labelled pool, soft targets and weights;
    - neither changes its arguments or the pool;
    - a seed repeats an episode, whatever the global generators hold, and `reset` forgets the last episode;
    - a deep copy goes on independently, as `env.unwrapped.clone()` needs;
    - `logits_given`, `head` and `snapshot` with `restore` agree with `logits`, if the learner has them.

    What works but is probably a slip, such as ignoring the weights, draws a `UserWarning`.

    Args:
        learner: What the environment's `learner` keyword takes: a subclass of `Learner`, an instance, a
            `"module:Class"`, or a name in `LEARNERS`. An instance is copied, and left as it is.
        **keywords: Other keywords of the environment that the learner depends on, such as `training="gce"`.
            A learner that uses the text encoder or reads images needs `backbone`. The device is the CPU unless one is
            given.

    Raises:
        InputError: At the first fault, saying what it is. If the learner's code raised, that is the error's cause.
    """
    kind = learner_class(learner)
    name = learner if isinstance(learner, str) else kind.__name__
    settings = build_settings(_DEFAULTS | keywords | {"learner": learner}, kind.default_settings)
    try:
        with _keeping_global_generators(), tempfile.TemporaryDirectory() as folder:
            doubts = _Checker(settings, Path(folder)).run()
    except _Fault as fault:
        raise InputError(f"The learner {name} {fault}") from fault.__cause__
    for doubt in doubts:
        warnings.warn(f"The learner {name} {doubt}", stacklevel=2)


class _Checker:
    """The made-up task, and the checks. Each check makes learners of its own."""

    def __init__(self, settings: EnvSettings, folder: Path) -> None:
        self._settings = settings
        device, name = choose_device(settings.device), settings.backbone
        dim = _DIM if name is None else load_backbone(name, settings.device, settings.precision).dim
        bank = made_up_bank(dim, declared_needs(settings.learner), folder)
        self._pool = Pool(bank, Classes.of(bank, settings, device))
        self._held_out = Vectors(bank, "test", self._pool.classes)
        self._one_hot = torch.eye(len(NAMES), device=device)[np.arange(POOL_SIZE) % len(NAMES)]
        self._first = self._examples(np.arange(8), "two examples of each class")
        self._second = self._examples(np.arange(13), "more examples in a second round")
        self._mislabelled = self._second._replace(targets=self._second.targets.roll(1, dims=1))

    def run(self) -> list[str]:
        """Raise `_Fault` at the first fault, and otherwise return the doubts. Later checks rely on earlier ones."""
        self._check_one_round()
        self._check_seeding()
        self._check_reset()
        self._check_awkward_examples()
        self._check_deep_copy()
        self._check_snapshot()
        self._check_head()
        return list(self._doubts())

    def _check_one_round(self) -> None:
        learner = self._trained(self._first)
        logits = self._logits(learner)
        if not _agree(self._logits(learner), logits):
            raise _Fault(
                "gave other logits when it was asked again about the same images. `logits` must not draw random "
                "numbers or change the learner. If it uses dropout, call `eval()` at the end of `fit`."
            )
        for rows in ([0], [7, 2, 5]):
            if not _agree(self._logits(learner, rows), logits[rows]):
                raise _Fault(
                    "gave logits for an image that depend on the other images in the batch. The environment scores "
                    "images in batches of any size, so take statistics such as a mean from `self.pool` instead."
                )
        if learner.reads == "embeddings":
            samples = self._held_out.samples(np.arange(TEST_SIZE))
            with self._calling("`logits_given`", samples._asdict()), torch.no_grad():
                shortcut = learner.logits_given(*samples)
            if not _agree(_checked_logits(shortcut, "`logits_given`", TEST_SIZE), logits):
                raise _Fault("gave other logits from `logits_given` than from `logits`.")
        if not isinstance(learner.prompts, Prompts | None):
            raise _Fault("keeps something in `prompts` that is not an `apl_gym.Prompts`. Give that another name.")
        if learner.takes_robust_training and type(learner).set_training is Learner.set_training:
            raise _Fault("declares `takes_robust_training`, but does not define `set_training` to receive the choice.")

    def _check_seeding(self) -> None:
        def episode(*reseeded: str) -> Tensor:
            for generator in _GLOBAL_GENERATORS:
                _seed_global_generator(generator, int(generator in reseeded))
            return self._logits(self._trained(self._first, self._second))

        expected = episode()
        if _agree(episode(*_GLOBAL_GENERATORS), expected):
            return
        if not _agree(episode(), expected):
            raise _Fault(
                "is not deterministic: two new learners gave different logits for the same seed and examples. Draw "
                "every random number from `self.rng`, and keep no state in the class or the module."
            )
        used = [name for name in _GLOBAL_GENERATORS if not _agree(episode(name), expected)] or _GLOBAL_GENERATORS
        raise _Fault(
            f"uses the global random generator of {' and '.join(f'`{name}`' for name in used)}, so a seed does not "
            "repeat an episode. Draw from `self.rng`, or seed a generator from it in `reset` or `fit`, such as "
            "`torch.Generator().manual_seed(int(self.rng.integers(2**63)))`."
        )

    def _check_reset(self) -> None:
        used = self._new()
        self._reset(used, self._pool.reordered(np.arange(POOL_SIZE)[::-1].copy()), seed=1)
        self._fit(used, self._second)
        self._logits(used)
        self._reset(used, self._pool)
        self._fit(used, self._first)
        if not _agree(self._logits(used), self._logits(self._trained(self._first))):
            raise _Fault(
                "remembers the last episode: after `reset` it gave other logits than a new learner does. Override "
                "`reset(pool, rng)` to forget all that was trained or cached. Pool ids change with every episode."
            )

    def _check_awkward_examples(self) -> None:
        cases = [
            self._examples(np.array([4, 1, 0, 5]), "classes that have no example"),
            self._examples(np.array([2]), "a single example"),
            self._examples(np.arange(POOL_SIZE), "every image of the pool labelled"),
            self._weighted(),
            self._second._replace(targets=0.8 * self._second.targets + 0.2 / len(NAMES), situation="soft targets"),
        ]
        if not self._new().needs_labels:
            cases.append(self._examples(np.arange(0), "no examples, which `needs_labels = False` allows"))
        for examples in cases:
            self._logits(self._trained(examples), after=examples)

    def _check_deep_copy(self) -> None:
        learner = self._trained(self._first)
        before, twin = self._logits(learner), _deep_copy(learner)
        is_same = _agree(self._logits(twin), before)
        self._fit(twin, self._second)
        is_independent = _agree(self._logits(learner), before)
        after = self._logits(twin)
        self._fit(learner, self._second)
        if not (is_same and is_independent and _agree(self._logits(learner), after)):
            raise _Fault(
                "and a deep copy of it do not go on alike and independently, as `env.unwrapped.clone()` needs. A "
                "lambda or a nested function that is kept as an attribute still refers to the original's values."
            )

    def _check_snapshot(self) -> None:
        learner = self._trained(self._first)
        with self._calling("`snapshot`"):
            snapshot = learner.snapshot()
        if snapshot is None:
            return
        if not _is_named_tensors(snapshot):
            raise _Fault("must return a dict of tensors by name, or None, from `snapshot`: it is saved as safetensors.")
        twin = self._trained()
        with self._calling("`restore`"):
            twin.restore({name: tensor.detach().clone() for name, tensor in snapshot.items()})
        twin.rng.bit_generator.state = learner.rng.bit_generator.state
        advice = "`snapshot` must hold all that `fit` changes, and `restore` must load all of it."
        if not _agree(self._logits(twin, called="`logits` after `restore`"), self._logits(learner)):
            raise _Fault(f"gave other logits after `restore` than when the snapshot was taken. {advice}")
        for each in (learner, twin):
            self._fit(each, self._second)
        if not _agree(self._logits(twin), self._logits(learner)):
            raise _Fault(f"trains differently in the round after `restore` than without the interruption. {advice}")

    def _check_head(self) -> None:
        learner = self._trained(self._first)
        if type(learner).head is Learner.head:
            return
        expected = self._logits(learner)
        with self._calling("`head`"):
            head = learner.head()
        if not isinstance(head, Head):
            raise _Fault(f"must return an `apl_gym.Head` from `head`, such as a `TextHead`, not {_type_of(head)}.")
        if not _agree(self._logits(head, called="the head's `logits`"), expected):
            raise _Fault("gave other logits than the head that `head` returns, so its export would be wrong.")
        self._fit(learner, self._mislabelled)
        if not _agree(self._logits(head), expected):
            raise _Fault("changed a head that `head` had returned, by training again. Give the head copies.")
        with self._calling("the head's `to_tensors` and `from_tensors`"):
            tensors, metadata = head.to_tensors()
            loaded = head.from_tensors(tensors, json.loads(json.dumps(metadata)), lambda: self._pool.classes.backbone)
        if not _agree(self._logits(loaded), expected):
            raise _Fault("has a head that gives other logits after `to_tensors` and `from_tensors`.")

    def _doubts(self) -> Iterator[str]:
        learner = self._trained(self._second)
        logits = self._logits(learner)
        if (logits >= 0).all() and torch.allclose(logits.sum(dim=1), torch.ones(len(logits)), atol=1e-3):
            yield "seems to return probabilities. The environment applies a softmax, so return their logarithms."
        if torch.equal(self._logits(self._trained(self._mislabelled)), logits):
            if learner.needs_labels:
                yield "gives the same logits whatever the labels. If that is meant, set `needs_labels = False`."
        elif learner.takes_pseudo_labels and torch.equal(self._logits(self._trained(self._weighted())), logits):
            yield (
                "ignores `weights`, so pseudo-labels count as much as the oracle's labels. Use the weights, or set "
                "`takes_pseudo_labels = False`."
            )

    def _examples(self, ids: np.ndarray, situation: str) -> _Examples:
        return _Examples(ids, self._one_hot[ids], self._one_hot.new_ones(len(ids)), situation)

    def _weighted(self) -> _Examples:
        weights = self._second.weights.clone()
        weights[len(self._first.ids) :] = 0.5
        return self._second._replace(weights=weights, situation="pseudo-labels of weight 0.5")

    def _new(self) -> Learner:
        settings = self._settings
        if isinstance(settings.learner, Learner):
            settings = replace(settings, learner=_deep_copy(settings.learner))
        try:
            return make_learner(self._pool.classes, settings)
        except AttributeError as error:
            raise _Fault(
                f"raised {error!r} in `__init__`. `self.pool` and `self.rng` are set later, by `reset`."
            ) from error

    def _trained(self, *rounds: _Examples) -> Learner:
        learner = self._new()
        self._reset(learner, self._pool)
        for examples in rounds:
            self._fit(learner, examples)
        return learner

    def _reset(self, learner: Learner, pool: Pool, seed: int = 0) -> None:
        with self._calling("`reset`"):
            learner.reset(pool, np.random.default_rng(seed))
        if learner.pool is not pool:
            raise _Fault("did not keep the pool. An override of `reset` must call `super().reset(pool, rng)`.")

    def _fit(self, learner: Learner, examples: _Examples) -> None:
        ids, targets, weights = examples.ids.copy(), examples.targets.clone(), examples.weights.clone()
        given = {"ids": torch.from_numpy(ids), "targets": targets, "weights": weights}
        with self._calling(f"`fit` with {examples.situation}", given):
            learner.fit(ids, targets, weights)
        clean = learner.clean_probabilities
        if clean is not None and not _are_probabilities(clean, len(ids)):
            raise _Fault(
                "must set `clean_probabilities` to None, or to a NumPy array with a value from 0 to 1 for each "
                f"example of the last `fit`. After a fit with {examples.situation}, it is {clean!r}."
            )

    def _logits(
        self,
        classifier: Learner | Head,
        rows: Sequence[int] = range(TEST_SIZE),
        *,
        after: _Examples | None = None,
        called: str = "`logits`",
    ) -> Tensor:
        features = self._held_out.inputs(np.array(rows), classifier.reads)
        called += f" after a fit with {after.situation}" if after else ""
        with self._calling(called, {"features": features}), torch.no_grad():
            logits = classifier.logits(features)
        return _checked_logits(logits, called, len(features))

    @contextlib.contextmanager
    def _calling(self, called: str, arguments: Mapping[str, Tensor] | None = None) -> Iterator[None]:
        """Report an exception from the learner's code, or a change to what it may only read."""
        classes = self._pool.classes
        watched = {
            **(arguments or {}),
            "pool.mean": self._pool.mean,
            "pool.classes.text": classes.text,
            "pool.classes.zero_shot.weights": classes.zero_shot.weights,
        }
        originals = {name: tensor.clone() for name, tensor in watched.items()}
        try:
            yield
        except Exception as error:  # the user's code may raise anything
            raise _Fault(f"raised {type(error).__name__} in {called}: {error}") from error
        for name, tensor in watched.items():
            if tensor.requires_grad or not torch.equal(tensor, originals[name]):
                raise _Fault(f"changed `{name}` in {called}. The environment still needs it, so work on a copy.")


def _checked_logits(logits: object, called: str, count: int) -> Tensor:
    """Return a copy in fp32 on the CPU, if the environment can use these logits."""
    if not isinstance(logits, Tensor | np.ndarray):
        raise _Fault(f"returned {_type_of(logits)} from {called}, and not a tensor.")
    expected = (count, len(NAMES))
    if logits.shape != expected:
        raise _Fault(
            f"returned shape {tuple(logits.shape)} from {called}, and not {expected}: a row for each image and a "
            "column for each class."
        )
    if not (logits.is_floating_point() if isinstance(logits, Tensor) else logits.dtype.kind == "f"):
        raise _Fault(f"returned {logits.dtype} from {called}, and not floating-point numbers.")
    result = torch.as_tensor(logits).detach().to("cpu", torch.float32, copy=True)
    if not result.amax(dim=1).isfinite().all():
        raise _Fault(
            f"returned NaN or infinity from {called}. Look for a division by zero, or too high a learning rate. Minus "
            "infinity is allowed, but not for every class."
        )
    return result


def _agree(first: Tensor, second: Tensor) -> bool:
    """Say whether two sets of logits give the same probabilities, up to rounding."""
    first, second = first.log_softmax(dim=1), second.log_softmax(dim=1)
    largest = float(second[second.isfinite()].abs().max())
    return torch.allclose(first, second, rtol=0, atol=_TOLERANCE * max(1.0, largest))


def _deep_copy(learner: Learner) -> Learner:
    try:
        return copy.deepcopy(learner)
    except Exception as error:  # the user's attributes may raise anything
        raise _Fault(
            "cannot be deep-copied, as `env.unwrapped.clone()` needs. Keep no open file or lock, and `detach()` "
            f"tensors that were computed with gradients. Copying raised {type(error).__name__}: {error}"
        ) from error


def _is_named_tensors(value: object) -> bool:
    return isinstance(value, Mapping) and all(
        isinstance(name, str) and isinstance(tensor, Tensor) for name, tensor in value.items()
    )


def _are_probabilities(values: object, count: int) -> bool:
    return isinstance(values, np.ndarray) and values.shape == (count,) and bool(((values >= 0) & (values <= 1)).all())


def _type_of(value: object) -> str:
    return "None" if value is None else f"a {type(value).__name__}"


def _seed_global_generator(name: str, seed: int) -> None:
    seeders = {"torch": torch.default_generator.manual_seed, "numpy.random": np.random.seed, "random": random.seed}
    seeders[name](seed)  # type: ignore[operator]


@contextlib.contextmanager
def _keeping_global_generators() -> Iterator[None]:
    numpy_state, python_state = np.random.get_state(), random.getstate()  # noqa: NPY002
    try:
        with torch.random.fork_rng(devices=[]):
            yield
    finally:
        np.random.set_state(numpy_state)  # noqa: NPY002
        random.setstate(python_state)
