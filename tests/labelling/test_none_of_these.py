"""Images like those that were answered "none of these" get that answer from the classifier too."""

import csv

import numpy as np
import pytest
import safetensors.torch
from support import bank_with_junk, made_up_bank, made_up_env, play

from apl_agents.labeller import Labeller
from apl_gym import Classifier
from apl_gym.data.junk import NONE_OF_THESE
from apl_gym.errors import InputError

BANK = bank_with_junk(views=0, noise=0.15)
TRUTH = np.array([*BANK.class_names, NONE_OF_THESE])[BANK.pool_labels]
NEW = made_up_bank(views=0, noise=0.15).test  # other images of the same four clusters


def labelled(batches, **keywords):
    labeller = Labeller(BANK, **keywords)
    for _ in range(batches):
        for question in labeller.ask():
            labeller.tell(question, str(TRUTH[int(question.name)]))
    return labeller


def labels_of(classifier, features):
    return np.array([each.label for each in classifier.predictions([None] * len(features), features)])


@pytest.mark.parametrize("learner", ["transductive", "residual"])
def test_the_export_answers_none_of_these_for_the_pool_and_for_new_images(learner, tmp_path):
    with labelled(2, learner=learner) as labeller:
        labeller.export(tmp_path)
        own = labeller.classifier().junk_probabilities(NEW)
    with (tmp_path / "predictions.csv").open(encoding="utf-8-sig") as file:
        assert np.mean([row["prediction"] == TRUTH[int(row["path"])] for row in csv.DictReader(file)]) > 0.95
    loaded = Classifier.load(tmp_path)
    assert np.mean(labels_of(loaded, NEW) == TRUTH) > 0.95
    assert np.array_equal(loaded.junk_probabilities(NEW), own)
    assert loaded.probabilities(NEW).shape == (120, 3)


def test_images_in_a_folder_are_predicted_as_none_of_these(start, photos):
    labeller = start(["red", "green"], query_size=12)
    for question in labeller.ask():
        colour = question.path.parent.name if question.path.parent != photos else question.name
        labeller.tell(question, next((name for name in ("red", "green") if name in colour), NONE_OF_THESE))
    for each in labeller.classifier().predict(photos):
        assert (each.label == NONE_OF_THESE) == ("blue" in each.path)


def test_sure_junk_is_left_to_the_last_and_is_then_guessed_as_junk():
    with labelled(2, random_share=0) as labeller:
        asked = []
        while batch := labeller.ask():
            asked += batch
            for question in batch:
                labeller.tell(question, str(TRUTH[int(question.name)]))
    assert len(asked) == 100
    assert {(question.guess, TRUTH[int(question.name)]) for question in asked[-10:]} == {(NONE_OF_THESE,) * 2}


def test_one_stray_answer_rejects_few_images():
    bank = made_up_bank(views=0, per_class=100)
    with Labeller(bank) as labeller:
        for row in range(0, 400, 10):
            labeller.tell(str(row), bank.class_names[bank.pool_labels[row]])
        labeller.none_of_these("1")
        assert len(labeller.predictions_by_class()[NONE_OF_THESE]) <= 4


def test_nothing_is_rejected_without_answers_of_both_kinds():
    with Labeller(BANK) as labeller:
        for _ in range(2):
            assert not labeller.classifier().junk_probabilities(NEW).any()
            labeller.none_of_these("100")


def test_an_episodes_classifier_knows_the_junk_that_it_met():
    play(env := made_up_env(BANK, query_size=8))
    assert np.mean(labels_of(Classifier.of(env), NEW) == TRUTH) > 0.9


def test_a_file_that_lacks_part_of_the_detector_is_refused(tmp_path):
    with labelled(1) as labeller:
        labeller.classifier().save(file := tmp_path / "classifier.safetensors")
    with safetensors.safe_open(file, "pt") as opened:
        metadata, tensors = opened.metadata(), safetensors.torch.load(file.read_bytes())
    del tensors["junk.anchors"]
    file.write_bytes(safetensors.torch.save(tensors, metadata))
    with pytest.raises(InputError, match="damaged"):
        Classifier.load(file)
