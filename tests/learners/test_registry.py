"""Choosing a learner, what it declares, and the example plug-in."""

import runpy
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
import torch
from support import made_up_env, play

from apl_gym import Classifier, GradientLearner, check_learner
from apl_gym.errors import InputError
from apl_gym.learners import LEARNERS, gradient
from apl_gym.learners.registry import is_slow_learner, learner_class
from apl_gym.training.losses import GCE

EXAMPLES = Path(__file__).parents[2] / "examples"


class Probe(GradientLearner):
    def __init__(self, scale=20):
        self.scale = scale

    def fit(self, ids, targets, weights):
        self.rows = self.pool.classes.text.clone()
        self.descend([self.rows], lambda: self.logits, ids, targets, weights)

    def logits(self, features):
        return self.scale * features @ self.rows.T


def test_the_example_runs_and_learns_as_a_class_and_by_name(monkeypatch, capsys, tmp_path):
    example = runpy.run_path(str(EXAMPLES / "own_learner.py"), run_name="__main__")
    assert "passes" in capsys.readouterr().out
    monkeypatch.chdir(EXAMPLES)
    check_learner("own_learner:ClassMeans")
    by_class, by_name = (
        made_up_env("demo", learner=each) for each in (example["ClassMeans"], "own_learner:ClassMeans")
    )
    steps = play(by_name)
    assert steps[-1][2]["accuracy"] == play(by_class)[-1][2]["accuracy"] > steps[0][2]["accuracy"]
    Classifier.of(by_name).save(tmp_path / "classifier.safetensors")
    observation, loaded = steps[-1][0], Classifier.load(tmp_path)
    np.testing.assert_allclose(loaded.probabilities(observation["features"]), observation["probabilities"], atol=1e-4)

    observation, _ = by_name.reset(seed=0)  # the learner still holds the last episode's means
    exported = Classifier.of(by_name).probabilities(observation["features"])
    np.testing.assert_allclose(exported, observation["zero_shot"], atol=1e-4)


def test_a_factory_that_is_added_gets_the_classes_and_the_way_of_training(monkeypatch):
    monkeypatch.setitem(LEARNERS, "probe", lambda classes, settings: Probe(len(classes) * settings.rounds))
    learner = made_up_env(learner="probe", training="gce").learner
    assert (learner.scale, learner.objective) == (12, GCE)


@pytest.mark.parametrize(
    ("made", "message"), [(object, "is not an apl_gym.Learner"), (learner_class("transductive"), "'mine' does not")]
)
def test_what_a_factory_returns_is_checked(made, message, monkeypatch):
    monkeypatch.setitem(LEARNERS, "mine", lambda classes, settings: made())
    with pytest.raises(InputError, match=message):
        made_up_env(learner="mine", training="gce")


def test_what_the_learners_declare_is_known_without_making_them():
    assert [name for name in LEARNERS if not is_slow_learner(name)] == ["residual", "transductive"]
    robust = [name for name in LEARNERS if learner_class(name).takes_robust_training]
    assert robust == ["coop", "residual", "cocoop", "plot"]
    assert [name for name in LEARNERS if "descriptions" in learner_class(name).default_settings("paper")] == ["coop"]
    assert not is_slow_learner(Probe)


def test_a_users_learner_brings_its_own_default_settings():
    class Frugal(Probe):
        @classmethod
        def default_settings(cls, preset):
            return {"max_candidates": 7}

    assert made_up_env(learner=Frugal).settings.max_candidates == 7
    assert made_up_env(learner=Frugal, max_candidates=9).settings.max_candidates == 9


def test_only_prompt_learners_name_a_schedule_and_estimate_their_time(tiny_clip):
    def learner(name):
        return made_up_env(learner=name, backbone=tiny_clip, prompt={"schedule": "paper", "epochs": 3}).learner

    def seconds(name):
        return learner(name).estimate_seconds([32, 64], scored=10, train_views=1)

    assert [learner(name).schedule_name for name in ("coop", "distilled", "residual")] == ["paper", "fast", "none"]
    assert seconds("residual") is None
    assert np.divide(*seconds("coop")) == pytest.approx(3.5 / 6.5)  # steps, and half a pass to score
    assert np.divide(*seconds("upl")) == pytest.approx((16 * 6 + 0.5) / 0.5)


@pytest.mark.parametrize(
    ("keywords", "steps"),
    [
        ({"learner": "coop", "prompt": {"steps": 3}}, 3),
        ({"learner": "coop", "prompt": {"schedule": "paper", "epochs": 2, "batch_size": 3}}, 4),
        ({"learner": "distilled", "distilled": {"steps": 2}}, 2),
    ],
)
def test_training_reports_each_of_its_steps(keywords, steps, tiny_clip, monkeypatch):
    events = []

    @contextmanager
    def track_steps(description, total):
        events.append(total)
        yield lambda: events.append("step")

    monkeypatch.setattr(gradient, "track_steps", track_steps)
    made_up_env(backbone=tiny_clip, shots=2, **keywords).reset(seed=0)
    assert events == [steps, *["step"] * steps]


@pytest.mark.parametrize(("source", "message"), [("coop", "not from 'coop'"), (Probe(), "Reset its environment")])
def test_a_classifier_needs_a_learner_in_an_episode(source, message):
    with pytest.raises(InputError, match=message):
        Classifier.of(source)


def test_descend_trains_a_modules_parameters_as_it_does_a_list():
    class Network(GradientLearner):
        def fit(self, ids, targets, weights):
            self.net = torch.nn.Linear(self.pool.dim, len(self.pool.classes), bias=False, device=self.pool.device)
            self.net.weight.data = self.pool.classes.text.clone()
            self.descend(self.net.parameters(), lambda: self.logits, ids, targets, weights)

        def logits(self, features):
            return 20 * features @ self.net.weight.T

    network, probe = (play(made_up_env(learner=each))[-1][0] for each in (Network, Probe))
    np.testing.assert_array_equal(network["probabilities"], probe["probabilities"])


@pytest.mark.parametrize(
    ("slip", "message"),
    [("settings", "ScheduleSettings"), ("model", "lambda: self.logits"), ("tensor", "do not depend")],
)
def test_a_slip_in_calling_descend_is_explained(slip, message):
    class Slips(Probe):
        settings = {"steps": 40} if slip == "settings" else Probe.settings

        def fit(self, ids, targets, weights):
            self.rows = self.pool.classes.text.clone()
            tensor = self.rows.clone() if slip == "tensor" else self.rows
            self.descend(tensor, self.logits if slip == "model" else lambda: self.logits, ids, targets, weights)

    with pytest.raises(InputError, match=message):
        play(made_up_env(learner=Slips))


def test_an_unknown_learner_is_told_of_plugins():
    with pytest.raises(InputError, match=r"Choose from: .*your own as module:Class"):
        made_up_env(learner="knn.KNN")
