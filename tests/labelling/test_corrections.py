"""Answers for many images at once, and a person's decisions about labels and classes, which must last."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from labelling.colours import CLASSES, answer_batch, truth

from apl_app.page.listings import Listings
from apl_gym.data.junk import NONE_OF_THESE
from apl_gym.errors import InputError

REDS = [f"red-{number}.png" for number in range(12)]


def test_predictions_by_class_are_the_unanswered_images_surest_first(start, photos):
    (photos / "red-copy.png").write_bytes((photos / "red-5.png").read_bytes())
    labeller = start()
    labeller.tell("red-0.png", "red")
    labeller.skip("red-1.png")
    ranked = labeller.predictions_by_class()
    assert list(ranked) == [*CLASSES, NONE_OF_THESE]
    assert {each.path for each in ranked["red"]} == set(REDS[2:])
    confidence = {each.path: each.confidence for each in labeller.predictions()}
    assert [each.confidence for each in ranked["red"]] == sorted(map(confidence.get, REDS[2:]), reverse=True)


def test_many_answers_are_stored_and_undone_as_one(start):
    labeller = start()
    labeller.tell(REDS[0], "blue")
    for images, label in (([*REDS, "no.png"], "red"), (REDS, "rde"), (REDS[1], "red")):
        with pytest.raises(InputError):
            labeller.tell_many(images, label)
    labeller.tell_many(REDS, "RED")
    labeller.tell_many(["green-0.png"] * 2, "green")
    assert [answer.source for answer in labeller.answers.current()] == ["bulk"] * 13
    labeller = start()
    labeller.undo()
    assert labeller.labels() == dict.fromkeys(REDS, "red")
    labeller.undo()
    assert labeller.labels() == {REDS[0]: "blue"}


def test_lists_that_are_asked_for_together_share_one_ranking(start, monkeypatch):
    labeller, calls = start(), []
    ranked = labeller.predictions_by_class()
    monkeypatch.setattr(labeller, "predictions_by_class", lambda: (calls.append(time.sleep(0.05)), ranked)[1])
    with ThreadPoolExecutor(3) as threads:
        sizes = [listing["size"] for listing in threads.map(Listings(labeller).predicted, CLASSES)]
    assert (sizes, len(calls)) == ([12, 12, 12], 1)


def test_a_label_that_was_kept_in_the_review_is_not_listed_again(start):
    labeller = start()
    for name in labeller.collection.ids:
        labeller.tell(name, truth(name))
    labeller.tell("red-3.png", "blue")
    assert len(labeller.review()) == 1
    labeller.confirm("red-3.png", "blue")  # the labels and their order are as they were
    assert labeller.review() == []
    labeller.tell_many(["red-3.png"], "blue")
    assert labeller.review() == []
    labeller.undo()
    labeller.undo()
    assert len(labeller.review()) == 1


def test_skipped_questions_come_back_before_any_other(start):
    labeller, skipped = start(), []
    for _ in range(2):
        skipped.append(labeller.ask()[0])
        labeller.skip(skipped[-1])
        answer_batch(labeller)
    waiting = labeller.ask()
    labeller.unskip()
    assert answer_batch(labeller) == skipped
    assert labeller.ask() == waiting


def test_an_undone_question_is_asked_at_once_although_skipped_ones_came_back(start):
    labeller = start()
    skipped, answered, *_ = labeller.ask()
    labeller.skip(skipped)
    labeller.tell(answered, "red")
    labeller.unskip()
    labeller.undo()
    assert labeller.ask() == [skipped, answered]


def test_none_of_these_is_no_name_for_a_new_class(start):
    labeller = start()
    for name in ("none of these", "None_of_these", "[none of these]"):
        with pytest.raises(InputError, match="an answer of its own"):
            labeller.add_class(name)
    labeller.database.execute("INSERT INTO classes VALUES (NULL, 'none of these', 'none of these', 'listed')")
    assert start([*CLASSES, "none of these"]).classes == (*CLASSES, "none of these")  # an older project still opens


def test_a_removed_class_stays_removed_until_it_is_asked_for_again(start, tmp_path):
    (table := tmp_path / "known.csv").write_text("path,label\nred-0.png,green")
    labeller = start(labels=table)
    labeller.tell("red-0.png", "red")
    labeller.remove_class("Green")
    with pytest.warns(UserWarning, match="differ from known.csv"):
        assert start(labels=table).classes == ("red", "blue")
    labeller.add_class("green")
    assert start().classes == tuple(CLASSES)
    labeller.remove_class("green")
    assert start().classes == start(["red", "blue"]).classes == ("red", "blue")
    assert start().classes == tuple(CLASSES)
    labeller.remove_class("green")
    assert start(["red", "green"]).classes == ("red", "green")  # one class would be too few


def test_a_removed_class_stays_removed_when_the_list_numbers_it(start):
    start().remove_class("green")
    assert start([f"00{number}.{name}" for number, name in enumerate(CLASSES, 1)]).classes == ("red", "blue")


def test_a_class_keeps_its_number_key(start, tmp_path):
    names = [f"kind {number}" for number in range(12)]
    labeller = start(names[:10])
    labeller.add_class("eleventh")
    assert labeller.number_keys == names[:10]
    labeller.remove_class("kind 2")
    assert start(names[:10]).number_keys == [*names[:2], None, *names[3:10]]
    assert start(names[::-1]).number_keys == [*names[:2], "kind 11", *names[3:10]]
    many = start(names[:11], store=tmp_path / "many.sqlite")
    many.remove_class("kind 0")
    assert many.number_keys == start(names[:11], store=tmp_path / "many.sqlite").number_keys == []
    assert start(store=tmp_path / "many.sqlite").number_keys == CLASSES
