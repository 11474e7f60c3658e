"""The adapter that runs a pool strategy of scikit-activeml as an agent, under the name `skactiveml:Strategy`.

In each round a new strategy object gets the candidates' and the labelled samples' embeddings, and the labels. One that
consults a classifier gets the learner's probabilities for the candidates. An agent has no other access to the learner,
so a strategy that needs more is refused.
"""

import copy
import dataclasses
import inspect
import warnings
from typing import Any, NoReturn

import gymnasium as gym
import numpy as np
import skactiveml.pool
from skactiveml.base import SingleAnnotatorPoolQueryStrategy, SkactivemlClassifier
from skactiveml.classifier import SklearnClassifier
from sklearn.linear_model import LogisticRegression
from typing_extensions import override

from apl_agents.base import Agent
from apl_agents.heuristics.simple import fill_at_random, selection_weights
from apl_agents.settings import SkactivemlSettings
from apl_gym.core.state import State, Task, with_junk_as_labelled
from apl_gym.errors import InputError, unknown_name

STRATEGIES: dict[str, type[SingleAnnotatorPoolQueryStrategy]] = {
    name: member
    for name, member in inspect.getmembers(skactiveml.pool, inspect.isclass)
    if issubclass(member, SingleAnnotatorPoolQueryStrategy)
}

_REFITS = "it refits the classifier for each candidate and each possible label, and an agent cannot train the learner"
_ANNOTATORS = "it chooses among several annotators, and the environment has one oracle"
_WRAPS = "it only wraps another strategy. Name that one, and set most_rows to subsample the candidates"
REFUSED = {
    "EpistemicUncertaintySampling": "it needs two classes, and its own Parzen window or logistic model of them",
    "ExpectedErrorReduction": "it is only the base class of MonteCarloEER and ValueOfInformationEER",
    "FourDs": "it needs the library's mixture model as the classifier",
    "MonteCarloEER": _REFITS,
    "ValueOfInformationEER": _REFITS,
    "ParallelUtilityEstimationWrapper": _WRAPS,
    "SubSamplingWrapper": _WRAPS,
    "IntervalEstimationThreshold": _ANNOTATORS,
    "SingleAnnotatorWrapper": _ANNOTATORS,
}
"""Why a strategy cannot run, where the signature of its `query` does not show it."""
REFUSED_QUERY_ARGUMENTS = {
    "reg": "it is for regression, and the task is classification",
    "ensemble": "it needs an ensemble of classifiers, and the environment has one learner",
}
NEED_LOGISTIC = {
    "ContrastiveAL": "the labelled samples",
    "DropQuery": "embeddings with entries dropped",
}
"""The strategies that ask for predictions which the observation lacks, and the samples that they ask about."""

RESERVED_ARGUMENTS = ("random_state", "missing_label", "classes")  # the adapter sets these
CLASSIFIER_ARGUMENTS = ("clf", "estimator")  # the names under which `query` takes a classifier
INVERSE_PENALTY = 100.0  # scikit-learn's C. Its default of 1 underfits embeddings of length 1
TRIAL_ROWS = 16


class FrozenClassifier(SkactivemlClassifier):
    """The learner as a scikit-activeml classifier that knows only its probabilities for the candidates.

    Args:
        features: The candidates' embeddings, shape `(n, D)`.
        probabilities: The learner's probabilities for them, shape `(n, K)`.
    """

    def __init__(self, features: np.ndarray, probabilities: np.ndarray) -> None:
        super().__init__(classes=np.arange(probabilities.shape[1]))
        self.features, self.probabilities, self.classes_ = features, probabilities, self.classes

    @override
    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> NoReturn:
        raise InputError("It refits the classifier, and an agent cannot train the learner. Try classifier=logistic.")

    @override
    def predict_proba(self, X: Any, **kwargs: Any) -> np.ndarray:
        if not np.array_equal(X, self.features):
            raise InputError("It needs predictions for other samples than the candidates. Try classifier=logistic.")
        probabilities = self.probabilities.astype(np.float64)  # Falcun's tenth powers underflow in float32
        return probabilities / probabilities.sum(axis=1, keepdims=True)


class SkactivemlAgent(Agent):
    """A pool strategy of scikit-activeml as an agent.

    Args:
        task: The environment, or its `Task`.
        seed: The seed of the strategy, of its clustering, and of any subsample.
        strategy: The name of a class in `skactiveml.pool`.
        **settings: The fields of `SkactivemlSettings`, and arguments of the strategy's constructor.

    Raises:
        InputError: If the strategy cannot run on this task, or a setting is wrong.
    """

    reads_junk = True
    settings: SkactivemlSettings

    def __init__(self, task: Task | gym.Env, seed: int | None = None, *, strategy: str, **settings: Any) -> None:
        own = [field.name for field in dataclasses.fields(SkactivemlSettings)]
        super().__init__(task, seed, **{name: value for name, value in settings.items() if name in own})
        self.strategy = strategy
        self.slower_for_larger_queries = strategy not in ("RandomSampling", "UncertaintySampling")
        self._class = find_strategy(strategy)
        self._parameters: dict[str, Any] = {
            name: each.default for name, each in inspect.signature(self._class).parameters.items()
        }
        self._query_arguments = list(inspect.signature(self._class.query).parameters)
        self._classifier_argument = next((name for name in CLASSIFIER_ARGUMENTS if name in self._query_arguments), None)

        given = {name: value for name, value in settings.items() if name not in own}
        allowed = [name for name in self._parameters if name not in RESERVED_ARGUMENTS]
        for name in given:
            if name in RESERVED_ARGUMENTS:
                raise InputError(f"{name} is not a setting of {strategy} here: it follows from the seed and the task.")
            if name not in allowed:
                raise unknown_name(f"setting of {strategy}:", name, [*allowed, *own])
        self._arguments = task_arguments(strategy, self.task) | given
        self._row_limit = self.settings.most_rows or default_row_limit(strategy, self._arguments, self.task)
        self._check_feasible()
        if given:
            self._try_arguments()

    @classmethod
    @override
    def default_settings(cls, task: Task) -> SkactivemlSettings:
        return SkactivemlSettings()

    @override
    def weights(self, state: State) -> np.ndarray:
        size, count = len(state.indices), int(state.query_size)
        if count >= size:
            return np.ones(size)
        state = with_junk_as_labelled(state)  # the library knows only labelled samples and candidates
        if not self._has_enough_labels(state.labels):
            return np.ones(size)
        rows = self._subsample(size, count)
        shown = state.subset(rows)
        picked = self._query(
            shown.features, shown.probabilities, state.labelled_features, state.labels, count, self.rng
        )
        if len(picked) < count:  # TypiClust repeats a pick if there are fewer distinct embeddings than clusters
            warnings.warn(f"{self.strategy} picked a candidate twice, so its query is filled at random.", stacklevel=2)
        return selection_weights(fill_at_random(rows[picked], count, size, self.rng), size)

    def _check_feasible(self) -> None:
        """Refuse a classifier that does not serve the strategy, and a task that is too large for it."""
        name, task, is_logistic = self.strategy, self.task, self.settings.classifier == "logistic"
        if name in NEED_LOGISTIC and not is_logistic:
            raise InputError(
                f"{name} needs predictions for {NEED_LOGISTIC[name]}, and an agent sees the learner's only for the "
                "candidates. Give it the setting classifier=logistic, and it consults a logistic regression instead."
            )
        if is_logistic and self._classifier_argument is None:
            raise InputError(f"{name} consults no classifier of the classes, so classifier=logistic has no effect.")
        if self.settings.most_rows is None and self._row_limit < min(2 * task.query_size, task.pool_size):
            raise InputError(
                f"{name} has the time and memory for only {self._row_limit} candidates with {task.n_classes} classes, "
                f"too few for a query of {task.query_size}. Set most_rows to try it with more."
            )

    def _try_arguments(self) -> None:
        """Run a tiny query, since the library checks its constructor's arguments only in `query`."""
        rng, task = np.random.default_rng(0), self.task
        features = rng.normal(size=(TRIAL_ROWS + 2, task.dim)).astype(np.float32)
        probabilities = rng.dirichlet(np.ones(task.n_classes), TRIAL_ROWS)
        with warnings.catch_warnings(action="ignore"):
            self._query(features[2:], probabilities, features[:2], np.arange(2), 2, rng)

    def _has_enough_labels(self, labels: np.ndarray) -> bool:
        """Return whether the models that the strategy fits can be fitted. If not, the environment draws the query."""
        if self.settings.classifier == "logistic":
            return len(np.unique(labels)) > 1
        return len(labels) > 0 or self.strategy not in ("CostEmbeddingAL", "DiscriminativeAL", "ProbabilisticAL")

    def _subsample(self, size: int, count: int) -> np.ndarray:
        """Return the positions of the candidates that the strategy is shown."""
        most = max(self._row_limit, 2 * count)
        if size <= most:
            return np.arange(size)
        if self.settings.most_rows is None:
            warnings.warn(
                f"{self.strategy} is shown a random subsample of the candidates, since it is too slow or too large "
                f"for more than {self._row_limit}. Set most_rows to choose the number.",
                stacklevel=3,
            )
        return np.sort(self.rng.choice(size, most, replace=False))

    def _query(
        self,
        features: np.ndarray,
        probabilities: np.ndarray,
        labelled_features: np.ndarray,
        labels: np.ndarray,
        count: int,
        rng: np.random.Generator,
    ) -> np.ndarray:
        """Ask the strategy for `count` candidates, and return their distinct positions."""
        seed = int(rng.integers(1 << 31))
        samples = np.concatenate([features, labelled_features])
        targets = np.concatenate([np.full(len(features), np.nan), labels])
        models: dict[str, Any] = {}
        if "discriminator" in self._query_arguments:
            models["discriminator"] = logistic_classifier(2, seed)
        if (name := self._classifier_argument) is not None:
            if self.settings.classifier == "logistic":
                models = {name: logistic_classifier(self.task.n_classes, seed), f"fit_{name}": True}
            else:
                models = {name: FrozenClassifier(features, probabilities), f"fit_{name}": False}
        try:
            strategy = self._class(**self._seeded_arguments(seed))
            with warnings.catch_warnings():
                # With a label or two a class, as is usual here, scikit-learn suspects a regression problem.
                warnings.filterwarnings("ignore", "The number of unique classes is greater")
                return np.unique(strategy.query(samples, targets, batch_size=count, **models))
        except (TypeError, ValueError) as error:
            raise InputError(f"scikit-activeml's {self.strategy} cannot choose a query. {error}") from error

    def _seeded_arguments(self, seed: int) -> dict[str, Any]:
        """Return the constructor's arguments. Clue and DropQuery do not pass their seed on to k-means, so this does."""
        arguments = copy.deepcopy(self._arguments)  # a strategy may change a dict in place
        arguments["random_state"] = seed
        clustering = (self._parameters | arguments).get("cluster_algo")
        if clustering is not None and "random_state" in inspect.signature(clustering).parameters:
            arguments["cluster_algo_dict"] = {"random_state": seed} | (arguments.get("cluster_algo_dict") or {})
        return arguments


def find_strategy(name: str) -> type[SingleAnnotatorPoolQueryStrategy]:
    """Return the pool strategy of this name, or raise an `InputError` that says why it cannot run as an agent."""
    if name not in STRATEGIES and name not in REFUSED:
        raise unknown_name("scikit-activeml strategy", name, (known for known in STRATEGIES if not _refusal(known)))
    if reason := _refusal(name):
        raise InputError(f"scikit-activeml's {name} cannot run as an agent: {reason}.")
    return STRATEGIES[name]


def task_arguments(strategy: str, task: Task) -> dict[str, Any]:
    """Return the constructor's arguments that follow from the task, or that the strategy needs in order to run here."""
    if strategy == "ProbabilisticAL":  # without a kernel of its own, it needs a classifier that counts labels
        return {"metric": "rbf"}
    known = {"classes": list(range(task.n_classes)), "n_classes": task.n_classes}
    return {name: value for name, value in known.items() if name in inspect.signature(STRATEGIES[strategy]).parameters}


def default_row_limit(strategy: str, arguments: dict[str, Any], task: Task) -> int:
    """Return the most candidates that a strategy handles in seconds, and in a gigabyte or so."""
    classes = task.n_classes
    if strategy in ("GreedySamplingX", "MaxHerding", "ProbCover"):  # an (n, n) matrix, read for each pick
        return 4096
    if strategy == "Badge":  # the dense gradient embeddings, (n, K·D)
        return (1 << 27) // (classes * task.dim)
    if strategy == "ProbabilisticAL":  # 3·K³ numbers for each candidate, K² of them gathered in Python
        return min((1 << 25) // classes**3, (1 << 19) // classes**2)
    if strategy == "Quire":  # K products of (n, n) matrices for each candidate
        return int((3e8 / classes) ** (1 / 3))
    if arguments.get("method") == "expected_average_precision":  # K·n³ steps in Python
        return int((3e6 / classes) ** (1 / 3))
    return task.pool_size


def logistic_classifier(n_classes: int, seed: int) -> SklearnClassifier:
    """Create an unfitted logistic regression on the embeddings, as a scikit-activeml classifier."""
    model = LogisticRegression(C=INVERSE_PENALTY, max_iter=1000, random_state=seed)
    return SklearnClassifier(model, classes=list(range(n_classes)), random_state=seed)


def _refusal(name: str) -> str | None:
    if name in REFUSED:
        return REFUSED[name]
    arguments = inspect.signature(STRATEGIES[name].query).parameters
    return next((reason for argument, reason in REFUSED_QUERY_ARGUMENTS.items() if argument in arguments), None)
