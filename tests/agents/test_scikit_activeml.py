"""The adapter for scikit-activeml's pool strategies, against the real library."""

import copy
import inspect
import sys

import numpy as np
import pytest
import skactiveml.pool
from skactiveml.classifier import SklearnClassifier
from sklearn.linear_model import LogisticRegression
from support import unit

import apl_agents
from apl_agents.heuristics.scikit_activeml import FrozenClassifier
from apl_gym.errors import InputError

LOGISTIC = {"classifier": "logistic"}
RUNS = {
    "Badge": {},
    "Clue": {},
    "ContrastiveAL": LOGISTIC,
    "CoreSet": {},
    "CostEmbeddingAL": {"mds_params": {"n_init": 1, "max_iter": 10}},
    "DiscriminativeAL": {},
    "DropQuery": LOGISTIC,
    "Falcun": {},
    "GreedySamplingX": {},
    "MaxHerding": {},
    "ProbCover": {},
    "ProbabilisticAL": {},
    "Quire": {},
    "RandomSampling": {},
    "TypiClust": {},
    "UncertaintySampling": {},
}
REFUSED = {
    "an ensemble": ["BatchBALD", "GreedyBALD", "QueryByCommittee"],
    "for regression": [
        "ExpectedModelChangeMaximization",
        "ExpectedModelOutputChange",
        "ExpectedModelVarianceReduction",
        "GreedySamplingTarget",
        "KLDivergenceMaximization",
        "RegressionTreeBasedAL",
    ],
    "refits the classifier": ["MonteCarloEER", "ValueOfInformationEER"],
    "only the base class": ["ExpectedErrorReduction"],
    "two classes": ["EpistemicUncertaintySampling"],
    "mixture model": ["FourDs"],
    "wraps another": ["ParallelUtilityEstimationWrapper", "SubSamplingWrapper"],
}
REASONS = {name: reason for reason, names in REFUSED.items() for name in names}


def make(name, task, seed=0, **settings):
    return apl_agents.make(f"skactiveml:{name}", task, seed, **settings)


def picks(agent, state):
    return np.flatnonzero(agent.weights(state)).tolist()


# scikit-learn's SVR draws a seed that regression never uses.
@pytest.mark.filterwarnings("ignore:skactiveml.CostEmbeddingAL uses `np.random`")
@pytest.mark.parametrize("name", [name for name, _ in inspect.getmembers(skactiveml.pool, inspect.isclass)])
def test_every_strategy_passes_check_agent_or_is_refused_with_the_reason(name):
    if name in RUNS:
        apl_agents.check_agent(f"skactiveml:{name}", **RUNS[name])
    else:
        with pytest.raises(InputError, match=f"{name} cannot run as an agent: .*{REASONS[name]}"):
            apl_agents.resolve(f"skactiveml:{name}_pcb")


@pytest.mark.parametrize("name", RUNS)
@pytest.mark.parametrize("labels", [(), (2,), (0, 1, 1)], ids=["no labels", "one label", "two classes"])
def test_a_strategy_picks_a_whole_query_unless_it_lacks_the_labels_to_fit_its_model(scene, name, labels):
    task, state = scene(labels=labels)
    needed = 2 if RUNS[name] is LOGISTIC else name in ("CostEmbeddingAL", "DiscriminativeAL", "ProbabilisticAL")
    assert len(picks(make(name, task, **RUNS[name]), state)) == (5 if len(set(labels)) >= needed else 40)


@pytest.mark.parametrize(
    ("name", "arguments", "wants"),
    [
        ("TypiClust", {"k": 3}, None),
        ("CoreSet", {"metric": "cityblock"}, None),
        ("MaxHerding", {"metric_dict": {"gamma": 2.0}}, None),
        ("UncertaintySampling", {}, "clf"),
        ("UncertaintySampling", {"method": "entropy"}, "clf"),
        ("Badge", {}, "clf"),
        ("Falcun", {"gamma": 3}, "clf"),
        ("ProbabilisticAL", {"metric": "rbf"}, "clf"),
        ("Clue", {"cluster_algo_dict": {"random_state": 7}}, "estimator"),
        ("ContrastiveAL", {}, "logistic"),
    ],
)
def test_the_picks_are_those_of_the_library_with_a_real_classifier(scene, name, arguments, wants):
    labels = (0, 1, 2, 3, 1, 0, 2)
    _, first = scene(rows=80, labels=labels)
    samples, targets = np.concatenate([first.features, first.labelled_features]), np.r_[np.full(80, np.nan), labels]
    model = SklearnClassifier(LogisticRegression(C=100, max_iter=1000), classes=[0, 1, 2, 3]).fit(samples, targets)
    given = {"features": first.features, "labelled_features": first.labelled_features}
    task, state = scene(labels=labels, probabilities=model.predict_proba(first.features), **given)

    agent = make(name, task, **arguments, **(LOGISTIC if wants == "logistic" else {}))
    strategy = getattr(skactiveml.pool, name)(random_state=int(copy.deepcopy(agent.rng).integers(1 << 31)), **arguments)
    models = {"clf" if wants == "logistic" else wants: model} if wants else {}
    assert picks(agent, state) == sorted(strategy.query(samples, targets, batch_size=5, **models))


@pytest.mark.parametrize(
    ("theirs", "settings", "ours"),
    [
        ("UncertaintySampling", {"method": "entropy"}, "entropy"),
        ("UncertaintySampling_pcb", {"method": "margin_sampling"}, "margin_pcb"),
        ("CoreSet", {}, "coreset"),
    ],
)
def test_an_episode_equals_that_of_our_own_agent(make_env, play, theirs, settings, ours):
    env = make_env(initial_labels=4, residual={"ridge": 50.0})
    assert play(make(theirs, env, **settings), env) == play(apl_agents.make(ours, env, seed=0), env)


@pytest.mark.parametrize("name", ["RandomSampling", "Badge", "Clue", "TypiClust"])
def test_another_seed_gives_another_query(scene, name):
    task, state = scene(rows=200)
    assert picks(make(name, task, 0), state) != picks(make(name, task, 1), state)


@pytest.mark.filterwarnings("error")
def test_most_rows_subsamples_the_candidates_by_the_seed(scene):
    task, state = scene(rows=500)
    agent = make("UncertaintySampling", task, most_rows=50)
    rows = copy.deepcopy(agent.rng).choice(500, 50, replace=False)
    assert picks(agent, state) == sorted(rows[np.argsort(state.probabilities[rows].max(axis=1))[:5]])


@pytest.mark.filterwarnings("error")
def test_one_label_a_class_is_not_taken_for_regression(scene):
    task, state = scene(n_classes=25, labels=range(25))
    assert len(picks(make("UncertaintySampling", task, **LOGISTIC), state)) == 5


def test_a_costly_strategy_warns_that_it_sees_a_subsample(scene):
    task, state = scene(rows=4200, query_size=1)
    with pytest.warns(UserWarning, match="random subsample.*4096"):
        assert len(picks(make("MaxHerding", task), state)) == 1


@pytest.mark.filterwarnings("ignore:Number of distinct clusters")
def test_repeated_picks_are_replaced_with_a_warning(scene):
    images = unit(np.random.default_rng(0).normal(size=(2, 8)))
    task, state = scene(features=images[np.arange(40) % 2], labels=(), query_size=30)
    with pytest.warns(UserWarning, match="picked a candidate twice"):
        assert len(picks(make("TypiClust", task), state)) == 30


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("Typiclust", {}, "Did you mean 'TypiClust'"),
        ("cost_reduction", {}, "Unknown scikit-activeml strategy"),
        ("IntervalEstimationThreshold", {}, "several annotators"),
        ("SingleAnnotatorWrapper", {}, "several annotators"),
        ("UncertaintySampling", {"methd": "entropy"}, "Did you mean 'method'"),
        ("UncertaintySampling", {"method": "entropie"}, "entropie is not valid"),
        ("TypiClust", {"k": 0}, "k.*must be >= 1"),
        ("TypiClust", {"cluster_algo": "kmeans"}, "TypiClust cannot choose a query"),
        ("TypiClust", {"most_rows": 0}, "most_rows=0"),
        ("TypiClust", {"random_state": 1}, "follows from the seed"),
        ("TypiClust", {"strategy": "Clue"}, "not a setting"),
        ("TypiClust", LOGISTIC, "has no effect"),
        ("ContrastiveAL", {}, "labelled samples.*classifier=logistic"),
        ("DropQuery", {}, "entries dropped.*classifier=logistic"),
    ],
)
def test_a_bad_name_or_setting_is_refused_when_the_agent_is_made(scene, name, settings, message):
    with pytest.raises(InputError, match=message):
        make(name, scene()[0], **settings)


def test_a_task_that_is_too_large_for_a_strategy_is_refused_unless_the_user_sets_the_rows(scene):
    task, _ = scene(rows=2000, n_classes=100, query_size=100)
    with pytest.raises(InputError, match=r"only 33 candidates with 100 classes.*most_rows"):
        make("ProbabilisticAL", task)
    make("ProbabilisticAL", task, most_rows=200)


def test_the_frozen_classifier_refuses_what_it_does_not_know(scene):
    _, state = scene()
    classifier = FrozenClassifier(state.features, state.probabilities)
    with pytest.raises(InputError, match="cannot train the learner"):
        classifier.fit(state.labelled_features, state.labels)
    with pytest.raises(InputError, match="other samples than the candidates"):
        classifier.predict_proba(state.labelled_features)


def test_the_librarys_own_module_path_is_corrected():
    with pytest.raises(InputError, match="as skactiveml:TypiClust_pcb"):
        apl_agents.resolve("skactiveml.pool:TypiClust_pcb")


def test_without_the_library_the_error_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "skactiveml", None)
    with pytest.raises(InputError, match=r'pip install "\.\[skactiveml\]"'):
        apl_agents.resolve("skactiveml:TypiClust")
