"""What an agent sees: the task's sizes, the state of each round, and the space in which observations lie."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NoReturn, Self

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, Sequence

from apl_gym.config.env_settings import EnvSettings
from apl_gym.errors import InputError

CANDIDATE_KEYS = ("indices", "features", "probabilities", "zero_shot", "residuals")
REQUIRED_KEYS = (*CANDIDATE_KEYS, "labelled_indices", "labelled_features", "labels", "round", "query_size")
OPTIONAL_KEYS = ("junk_indices", "junk_features", "class_embeddings")
"""The environment always gives these, but a state that is built by hand may leave them out."""
OBSERVATION_KEYS = (*REQUIRED_KEYS, *OPTIONAL_KEYS)

Observation = dict[str, Any]


@dataclass(frozen=True, kw_only=True)
class Task:
    """The fixed facts of an environment that an agent may know. It holds no data.

    Attributes:
        pool_size: N, the number of images that can be labelled. It is also the length of an action by pool id.
        n_classes: K, the number of classes.
        dim: D, the length of an embedding.
        query_size: The number of images labelled in a round.
        rounds: The number of steps in an episode.
        preset: "default" or "paper".
        device: The torch device of the environment, such as "cpu".
        sampling: How an action becomes a query: "multinomial" or "top_k".
        reward_has_indicator: Whether the reward is a multiple of the MS indicator (eq. 3).
        shortlist_size: The most candidates that the environment's `rules` offer, or None without rules.
    """

    pool_size: int
    n_classes: int
    dim: int
    query_size: int
    rounds: int
    preset: str
    device: str
    sampling: str
    reward_has_indicator: bool
    shortlist_size: int | None = None

    @classmethod
    def from_settings(
        cls,
        settings: EnvSettings,
        *,
        pool_size: int,
        n_classes: int,
        dim: int,
        device: object,
        reward_has_indicator: bool,
    ) -> Self:
        """Make the task of an environment with these settings, on data of these sizes.

        Args:
            settings: The environment's settings.
            pool_size: N.
            n_classes: K.
            dim: D.
            device: The torch device in use, or its name.
            reward_has_indicator: The reward's `has_indicator`.

        Returns:
            The task. Its query size is K unless the settings give one, and at most N.
        """
        return cls(
            pool_size=pool_size,
            n_classes=n_classes,
            dim=dim,
            query_size=min(settings.query_size or n_classes, pool_size),
            shortlist_size=settings.shortlist_length(n_classes),
            rounds=settings.rounds,
            preset=settings.preset,
            device=str(device),
            sampling=settings.sampling,
            reward_has_indicator=reward_has_indicator,
        )


@dataclass(frozen=True, kw_only=True, eq=False)
class State:
    """An observation with attributes in place of keys.

    It has n unlabelled candidates, m labelled images, and j images that are known to be junk.

    Attributes:
        indices: The candidates' pool ids, ascending, shape `(n,)`.
        features: Their unit-length embeddings, shape `(n, D)`.
        probabilities: The current classifier's class probabilities, shape `(n, K)`.
        zero_shot: The zero-shot classifier's class probabilities, shape `(n, K)`.
        residuals: The one-hot prediction minus `probabilities`, shape `(n, K)`. With `features`, these are the
            factors of the paper's gradient embeddings.
        labelled_indices: The labelled images' pool ids, in the order asked, shape `(m,)`.
        labelled_features: Their embeddings, shape `(m, D)`.
        labels: The oracle's answers for them, from 0 to K − 1, shape `(m,)`.
        junk_indices: The pool ids that the oracle has put in no class, in the order asked, shape `(j,)`. By default
            there are none.
        junk_features: Their embeddings, shape `(j, D)`.
        class_embeddings: The unit-length embeddings of the class names, shape `(K, D)`. By default they are zeros.
        round: The number of rounds done.
        query_size: The number of candidates to pick now.
        extras: Every other key of the observation, which wrappers have added.
    """

    indices: np.ndarray
    features: np.ndarray
    probabilities: np.ndarray
    zero_shot: np.ndarray
    residuals: np.ndarray
    labelled_indices: np.ndarray
    labelled_features: np.ndarray
    labels: np.ndarray
    junk_indices: np.ndarray = field(default_factory=lambda: np.zeros(0, np.int64))
    junk_features: np.ndarray = None  # type: ignore[assignment]  # set below, since its default depends on D
    class_embeddings: np.ndarray = None  # type: ignore[assignment]
    round: np.int64
    query_size: np.int64
    extras: Mapping[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        for name, leading in (("junk_features", (0,)), ("class_embeddings", np.shape(self.probabilities)[1:])):
            if vars(self)[name] is None:
                vars(self)[name] = np.zeros((*leading, *np.shape(self.features)[1:]), np.float32)

    @property
    def asked_features(self) -> np.ndarray:
        """The embeddings of all that has been asked about: the labelled images, then junk, shape `(m + j, D)`."""
        if not len(self.junk_features):
            return self.labelled_features
        return np.concatenate([self.labelled_features, self.junk_features])

    @classmethod
    def from_observation(cls, observation: Mapping[str, Any]) -> Self:
        """Make a state that shares an observation's arrays.

        Args:
            observation: The environment's dict. Keys that are not the environment's own go to `extras`.

        Returns:
            The state.

        Raises:
            KeyError: If one of the environment's keys is missing, and has no default.
        """
        extras = {key: value for key, value in observation.items() if key not in OBSERVATION_KEYS}
        keys = [*REQUIRED_KEYS, *(key for key in OPTIONAL_KEYS if key in observation)]
        return cls(**{key: observation[key] for key in keys}, extras=extras)

    def to_observation(self) -> Observation:
        """Return the state as the environment's dict, with `extras` among its keys."""
        return {key: vars(self)[key] for key in OBSERVATION_KEYS} | dict(self.extras)

    def subset(self, rows: np.ndarray) -> Self:
        """Keep only some of the candidates.

        An extra array is taken to have a row for each candidate, and is cut too, if its length is n and its key does
        not start with "labelled_".

        Args:
            rows: Positions among the candidates, ascending.

        Returns:
            A state with those candidates, and all the answers.
        """
        shape = self.indices.shape
        extras = {
            key: value[rows]
            if isinstance(value, np.ndarray) and value.shape[:1] == shape and not key.startswith("labelled_")
            else value
            for key, value in self.extras.items()
        }
        return dataclasses.replace(self, **{key: vars(self)[key][rows] for key in CANDIDATE_KEYS}, extras=extras)


def with_junk_as_labelled(state: State, guesses: np.ndarray | None = None) -> State:
    """List known junk among the labelled images too, for a method that has no other way to take it as explored.

    Args:
        state: It must have a candidate. Junk that is among its labelled images already is not listed again.
        guesses: The class to give each junk image, shape `(j,)`. By default it is what the classifier predicts for the
            nearest candidate, which is the class under which more of the kind would be picked.

    Returns:
        A state with longer `labelled_indices`, `labelled_features` and `labels`.
    """
    if not (is_new := ~np.isin(state.junk_indices, state.labelled_indices)).any():
        return state
    if guesses is None:
        guesses = state.probabilities[(state.junk_features @ state.features.T).argmax(axis=1)].argmax(axis=1)
    return dataclasses.replace(
        state,
        labelled_indices=np.concatenate([state.labelled_indices, state.junk_indices[is_new]]),
        labelled_features=np.concatenate([state.labelled_features, state.junk_features[is_new]]),
        labels=np.concatenate([state.labels, guesses[is_new]]),
    )


def residuals(probabilities: np.ndarray) -> np.ndarray:
    """Compute the class factor of eq. 2: the one-hot prediction minus the probabilities, shape `(n, K)`."""
    result = -probabilities
    result[np.arange(len(result)), probabilities.argmax(axis=1)] += 1
    return result


def gradient_embeddings(state: State | Mapping[str, Any]) -> np.ndarray:
    """Compute the paper's state (eq. 2) in its dense form.

    Args:
        state: An observation or a `State`.

    Returns:
        An array of shape `(n, K·D)`, whose row i is `outer(residuals[i], features[i])`, flattened.
    """
    factors = state if isinstance(state, State) else State.from_observation(state)
    (rows, n_classes), dim = factors.residuals.shape, factors.features.shape[1]
    return (factors.residuals[:, :, None] * factors.features[:, None, :]).reshape(rows, n_classes * dim)


class Rows(Sequence):
    """The space of arrays with any number of rows, such as one for each candidate.

    Args:
        row: The space of one row. `Box(0, 1, ())` makes it one number.
    """

    def __init__(self, row: Box | Discrete) -> None:
        super().__init__(row, stack=True)

    def contains(self, x: Any) -> bool:
        """Check all the rows at once. Gymnasium's own `Sequence` loops over them in Python."""
        row: Any = self.feature_space
        if not isinstance(x, np.ndarray) or x.ndim == 0 or x.shape[1:] != row.shape:
            return False
        low, high = (row.low, row.high) if isinstance(row, Box) else (0, row.n - 1)
        return bool(np.can_cast(x.dtype, row.dtype) and (x >= low).all() and (x <= high).all())


@gym.spaces.flatten_space.register(Rows)
def _refuse_to_flatten(space: Rows) -> NoReturn:
    raise InputError(
        "This observation cannot be flattened, since its number of rows changes from round to round. For a flat one "
        "of fixed size, use `apl_gym.wrappers.Shortlist(env)`. TimeAwareObservation also works with flatten=False."
    )


def observation_space(task: Task) -> Dict:
    """Build the space of a task's observations."""

    def floats(low: int, width: int) -> Rows:
        return Rows(Box(low, 1, (width,), np.float32))

    return Dict(
        indices=Rows(Discrete(task.pool_size)),
        features=floats(-1, task.dim),
        probabilities=floats(0, task.n_classes),
        zero_shot=floats(0, task.n_classes),
        residuals=floats(-1, task.n_classes),
        labelled_indices=Rows(Discrete(task.pool_size)),
        labelled_features=floats(-1, task.dim),
        labels=Rows(Discrete(task.n_classes)),
        junk_indices=Rows(Discrete(task.pool_size)),
        junk_features=floats(-1, task.dim),
        class_embeddings=floats(-1, task.dim),
        round=Discrete(task.rounds + 1),
        query_size=Discrete(task.query_size + 1),
    )


def check_wrappable(env: object, wrapper: str) -> None:
    """Refuse to put the wrapper of this name around anything but one environment that has its own observation keys."""
    space = env.observation_space if isinstance(env, gym.Env) else None
    if not isinstance(space, Dict) or "residuals" not in space.spaces:
        raise InputError(
            f"{wrapper} needs one apl-gym environment with its own observations, not {type(env).__name__}. "
            "Apply it before other wrappers that change them, and to each env of a vector env."
        )
