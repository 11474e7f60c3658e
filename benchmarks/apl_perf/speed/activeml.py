"""scikit-activeml's strategies, on a state's probabilities and features."""

from collections.abc import Callable
from typing import Any, Self

import numpy as np

from apl_gym.core.state import State
from apl_gym.errors import InputError


def their_queries(state: State) -> dict[str, Callable[[], np.ndarray]]:
    """Each gives positions among the state's rows. No classifier is fitted or run: it is handed the probabilities."""
    try:
        from skactiveml.base import SkactivemlClassifier
        from skactiveml.pool import Badge, CoreSet, UncertaintySampling
    except ImportError as error:
        raise InputError(f'The baseline is scikit-activeml: in the clone, pip install ".[bench]". ({error})') from None

    class Given(SkactivemlClassifier):
        def fit(self, *_: Any, **__: Any) -> Self:
            return self

        def predict_proba(self, features: np.ndarray) -> np.ndarray:
            return state.probabilities

    features = np.concatenate([state.features, state.labelled_features])
    labels = np.concatenate([np.full(len(state.indices), np.nan), state.labels])
    size = int(state.query_size)
    given = {"clf": Given(), "fit_clf": False, "batch_size": size}
    return {
        "badge": lambda: Badge(random_state=0).query(features, labels, **given),
        "entropy": lambda: UncertaintySampling("entropy", random_state=0).query(features, labels, **given),
        "coreset": lambda: CoreSet(random_state=0).query(features, labels, batch_size=size),
    }
