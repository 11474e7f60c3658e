"""The estimate of accuracy, and the questions that chance picks."""

import dataclasses
import math

import numpy as np
import pytest
from scipy.special import softmax
from support import made_up_bank

from apl_agents.labeller import Labeller
from apl_gym.data.junk import JUNK, NONE_OF_THESE
from apl_gym.errors import InputError
from apl_gym.labelling.accuracy import Answered, Unanswered, estimate_accuracy
from apl_gym.learners.residual import Residual

NAMES = ("ant", "bee", "cow", "dog")


def world(rng, size, overconfidence=1.0):
    """Logits, and labels that are drawn from them as they are before they are made too sure."""
    logits = 3 * rng.normal(size=(size, len(NAMES)))
    labels = (softmax(logits, axis=1).cumsum(axis=1) < rng.random((size, 1))).sum(axis=1)
    return overconfidence * logits, labels


def estimate(logits, labels, asked, predicted=None, junk=0.0):
    rest = np.delete(logits, asked, axis=0)
    predicted = rest.argmax(axis=1) if predicted is None else predicted
    unanswered = Unanswered(predicted, rest, np.broadcast_to(junk, len(rest)), len(rest))
    said = estimate_accuracy(NAMES, unanswered, Answered(labels[asked], logits[asked], 0))
    return said, np.mean(predicted == np.delete(labels, asked))


def answer(labeller, bank, batches):
    for _ in range(batches):
        for question in labeller.ask():
            labeller.tell(question, bank.class_names[bank.pool_labels[int(question.name)]])


def true_accuracy(labeller, bank):
    rest = [each for group in labeller.predictions_by_class().values() for each in group]
    return np.mean([each.label == bank.class_names[bank.pool_labels[int(each.path)]] for each in rest])


def test_the_interval_holds_the_truth_though_only_hard_images_were_asked():
    runs = []
    for seed in range(30):
        logits, labels = world(np.random.default_rng(seed), 1000)
        hardest = np.argsort(softmax(logits, axis=1).max(axis=1))[:80]
        said, truth = estimate(logits, labels, hardest)
        guessed_right = np.mean(logits[hardest].argmax(axis=1) == labels[hardest])
        runs.append((said.low <= truth <= said.high, abs(said.estimate - truth), truth - guessed_right))
    covered, error, naive_error = np.mean(runs, axis=0)
    assert (covered >= 0.85, error < 0.05, naive_error > 0.3) == (True, True, True)


def test_answers_correct_a_classifier_that_is_too_sure_and_narrow_the_interval():
    logits, labels = world(np.random.default_rng(0), 3000, overconfidence=3)
    (few, _), (many, truth) = (estimate(logits, labels, np.arange(count)) for count in (10, 1000))
    assert softmax(logits, axis=1).max(axis=1).mean() > truth + 0.1
    assert many.estimate == pytest.approx(truth, abs=0.03)
    assert many.high - many.low < few.high - few.low


def test_a_class_whose_answers_contradict_it_gets_a_low_estimate_of_its_own():
    logits, labels = world(np.random.default_rng(0), 2000)
    labels[logits.argmax(axis=1) == 2] = 0
    said, _ = estimate(logits, labels, np.arange(200))
    assert said.by_class["cow"].estimate < 0.2 < 0.6 < said.by_class["bee"].estimate
    assert sum(each.images for each in said.by_class.values()) == said.images == 1800
    assert math.isnan(said.by_class[NONE_OF_THESE].estimate)


def test_junk_that_is_passed_counts_as_wrong_and_junk_that_is_caught_as_right():
    logits, labels = world(np.random.default_rng(0), 300)
    clean, passed, caught = (
        estimate(logits, labels, np.arange(100), predicted, junk)[0].estimate
        for predicted, junk in ((None, 0.0), (None, 0.5), (np.full(200, JUNK), 1.0))
    )
    assert (passed, caught) == pytest.approx((clean / 2, 1))


def test_a_project_estimates_its_accuracy_from_the_answers_alone():
    bank = made_up_bank(per_class=100, views=0, noise=0.4)
    said = []
    for labels in (bank.pool_labels, bank.pool_labels[::-1]):
        with Labeller(dataclasses.replace(bank, pool_labels=labels)) as labeller:
            before = labeller.accuracy()
            answer(labeller, bank, 4)
            said.append(labeller.accuracy())
            truth = true_accuracy(labeller, bank)
    assert (before.answers, before.low < 0.1, before.high > 0.9) == (0, True, True)
    assert repr(said[0]) == repr(said[1])
    assert said[0].low < truth < said[0].high < said[0].low + 0.4
    assert (said[0].answers, said[0].images) == (40, 360)


def test_the_estimate_is_of_the_learner_in_use():
    class Contrary(Residual):
        def logits_given(self, features, zero_shot):
            return -super().logits_given(features, zero_shot)

    bank = made_up_bank(views=0)
    with Labeller(bank, learner=Contrary) as labeller:
        answer(labeller, bank, 3)
        assert labeller.accuracy().high < 0.1


def test_the_history_outlasts_a_restart_and_forgets_what_is_undone(tmp_path):
    bank = made_up_bank(views=0)
    with Labeller(bank, store=tmp_path) as labeller:
        answer(labeller, bank, 3)
        history = labeller.accuracy_history()
    assert [each.answers for each in history] == [10, 20, 30]
    with Labeller(bank, store=tmp_path) as labeller:
        assert repr(labeller.accuracy_history()) == repr(history)
        for _ in range(15):
            labeller.undo()
        assert [each.answers for each in labeller.accuracy_history()] == [10, 15]


def test_answers_in_bulk_are_no_evidence_and_no_image_left_is_no_estimate():
    bank = made_up_bank(views=0)
    with Labeller(bank) as labeller:
        answer(labeller, bank, 1)
        for label, group in labeller.predictions_by_class().items():
            if group:
                labeller.tell_many([each.path for each in group], label)
        said = labeller.accuracy()
    assert (said.answers, said.images, math.isnan(said.estimate)) == (10, 0, True)


@pytest.mark.parametrize(
    ("size", "share", "by_agent"), [(10, 0.1, 27), (10, 0, 30), (4, 0.1, 11), (1, 0.5, 2), (5, 1, 0)]
)
def test_chance_picks_its_share_of_the_questions(size, share, by_agent, monkeypatch):
    bank, picked = made_up_bank(views=0), []
    with Labeller(bank, query_size=size, random_share=share) as labeller:
        weights = labeller.agent.weights
        monkeypatch.setattr(labeller.agent, "weights", lambda state: picked.append(state.query_size) or weights(state))
        answer(labeller, bank, 3)
        assert (sum(picked), len(labeller.labels())) == (by_agent, 3 * size)


@pytest.mark.parametrize("share", [-0.1, 2, "half", math.nan])
def test_a_wrong_random_share_is_refused(share):
    with pytest.raises(InputError, match="from 0 to 1"):
        Labeller(made_up_bank(), random_share=share)
