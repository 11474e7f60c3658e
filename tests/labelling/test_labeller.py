import threading

import numpy as np
import pytest
from labelling.colours import CLASSES, answer_batch, paint, truth
from support import distinct_agents, made_up_bank

from apl_agents.heuristics.herding import Herding
from apl_gym.data.junk import NONE_OF_THESE
from apl_gym.errors import InputError
from apl_gym.learners.residual import Residual
from apl_gym.learners.transductive import Transductive


class Watched(Residual):
    def fit(self, ids, targets, weights):
        self.seen = self.pool.features(np.arange(self.pool.size)).numpy(), len(ids)
        super().fit(ids, targets, weights)


def test_a_batch_stays_open_until_it_is_answered_and_no_image_is_asked_twice(start):
    labeller = start(query_size=10)
    first = labeller.ask()
    assert labeller.ask() == first
    labeller.tell(first[0], "RED ")
    assert labeller.ask() == first[1:]
    asked = first[:1]
    while batch := answer_batch(labeller):
        asked += batch
    assert len(asked) == len({question.id for question in asked}) == 36
    assert all(question.path.is_file() for question in asked)
    assert labeller.progress().left == 0


def test_answers_overrule_misleading_class_names(start):
    """The words say nothing here, so whatever is right at the end was learned."""
    words = {"red": "ruby", "green": "jade", "blue": "lapis"}
    labeller = start(list(words.values()), query_size=6)

    def accuracy():
        return np.mean([each.label == words[truth(each.path)] for each in labeller.predictions()])

    assert accuracy() < 0.7
    for _ in range(2):
        for question in labeller.ask():
            labeller.tell(question, words[truth(question.name)])
    assert accuracy() == 1


def test_the_guess_that_is_scored_was_made_before_the_answer(start):
    labeller = start(learner="residual")
    batch = labeller.ask()
    assert all(question.guess == truth(question.name) for question in batch)
    labeller.tell(batch[0], batch[0].guess)
    labeller.tell(batch[1], batch[1].guesses[1][0])
    labeller.skip(batch[2])
    labeller.tell(batch[3], batch[3].guesses[2][0])
    never_asked = next(name for name in labeller.collection.ids if name not in {q.name for q in batch + labeller.ask()})
    labeller.tell(never_asked, truth(never_asked))
    progress = start().progress()
    assert (progress.labelled, progress.guessed, progress.guessed_right, progress.skipped) == (4, 3, 1, 1)


def test_undo_leads_back_through_corrections_batches_and_restarts(start):
    labeller = start()
    first = answer_batch(labeller)
    second = labeller.ask()
    labeller.none_of_these(first[0])
    labeller = start()
    assert labeller.undo().label == NONE_OF_THESE
    assert labeller.labels()[first[0].name] == truth(first[0].name)
    assert labeller.undo().image == first[-1].id
    assert answer_batch(labeller) == first[-1:]
    assert labeller.ask() == second
    assert [labeller.undo() is None for _ in range(5)] == [False] * 4 + [True]
    assert labeller.labels() == {}


def test_skipped_images_come_back_only_when_asked_for(start):
    labeller = start(query_size=30)
    skipped = labeller.ask()
    for question in skipped:
        labeller.skip(question)
    assert len(answer_batch(labeller)) == 6
    assert labeller.ask() == []
    labeller.unskip()
    assert {question.id for question in labeller.ask()} == {question.id for question in skipped}


def test_what_is_none_of_the_classes_is_kept_from_the_learner_and_not_asked_about_again(start, photos):
    paint(photos, ["yellow"], 12)
    labeller = start(learner=(learner := Watched()))
    asked = []
    for _ in range(3):
        for question in labeller.ask():
            asked.append(truth(question.name))
            labeller.tell(question, NONE_OF_THESE if asked[-1] == "yellow" else asked[-1])
    labeller.classifier()
    features, examples = learner.seen
    assert (len(features), examples) == (36, 12 - asked.count("yellow"))
    strays = [labeller.collection.ids[name] for name, label in labeller.labels().items() if label == NONE_OF_THESE]
    vectors = labeller.embeddings.features()[[labeller.collection.rows[image] for image in strays]]
    assert (features @ vectors.astype(np.float32).T).max() < 0.999


@pytest.mark.parametrize("reads_junk", [True, False])
def test_the_agent_is_shown_what_is_none_of_the_classes_as_junk(start, monkeypatch, reads_junk):
    states, weights = [], Herding.weights
    monkeypatch.setattr(Herding, "weights", lambda agent, state: states.append(state) or weights(agent, state))
    monkeypatch.setattr(Herding, "reads_junk", reads_junk)
    labeller = start()
    batch = answer_batch(labeller)
    labeller.none_of_these(batch[0])
    labeller.skip(batch[1])
    labeller.ask()
    rows = [labeller.collection.rows[question.id] for question in batch]
    assert states[-1].labelled_indices.tolist() == (rows[2:] if reads_junk else [*rows[2:], rows[0]])
    assert len(states[-1].labels) == len(states[-1].labelled_indices)
    assert states[-1].junk_indices.tolist() == rows[:1]
    np.testing.assert_allclose(states[-1].junk_features, labeller.embeddings.features()[rows[:1]], atol=1e-3)
    assert states[-1].indices.tolist() == sorted(set(labeller._fit().rows.tolist()) - set(rows))
    for ids, features in ((states[-1].indices, "features"), (states[-1].labelled_indices, "labelled_features")):
        np.testing.assert_allclose(getattr(states[-1], features), labeller.embeddings.features()[ids], atol=1e-3)


@pytest.mark.parametrize("count", [1, 2, 5])
@pytest.mark.parametrize("label", ["red", NONE_OF_THESE])
def test_a_tiny_pool_runs_out_and_exports(start, tmp_path, count, label):
    labeller = start(data=paint(tmp_path / "few", ["red"], count), query_size=1)
    while batch := labeller.ask():
        labeller.tell(batch[0], label)
    assert len(labeller.labels()) == len(labeller.predictions()) == count
    assert {question.name for question in labeller.review()} <= labeller.labels().keys()


def test_a_class_added_midway_is_guessed_and_outlasts_the_same_command(start, photos):
    paint(photos, ["yellow"])
    labeller = start()
    labeller.tell("red-0.png", "red")
    assert (labeller.add_class(" yellow"), labeller.add_class("YELLOW")) == ("yellow", "yellow")
    labeller = start()
    assert labeller.classes == (*CLASSES, "yellow")
    assert {each.label for each in labeller.predictions() if truth(each.path) == "yellow"} == {"yellow"}
    labeller.remove_class("yellow")
    with pytest.raises(InputError, match="has labels"):
        labeller.remove_class("red")
    for name in ("  ", "(Skipped)", "x" * 201, "\udc80"):
        with pytest.raises(InputError):
            labeller.add_class(name)
    assert labeller.classes == tuple(CLASSES)


def test_a_changed_class_list_loses_no_label(start):
    start().tell("red-0.png", "red")
    with pytest.warns(UserWarning, match="stay for their labels: red"):
        labeller = start(["yellow", "Blue"])
    assert labeller.classes == ("red", "Blue", "yellow")
    assert labeller.labels() == {"red-0.png": "red"}
    assert {name for question in labeller.ask() for name, _ in question.guesses} == {"red", "Blue", "yellow"}


@pytest.mark.parametrize("learner", ["transductive", "residual"])
def test_review_lists_the_wrong_labels_until_they_have_had_a_second_look(start, learner):
    labeller = start(learner=learner)
    for name in labeller.collection.ids:
        labeller.tell(name, truth(name))
    assert labeller.review() == []
    labeller.tell("red-3.png", "blue")
    labeller.tell("green-5.png", "red")
    doubts = {(question.name, question.label, question.guess) for question in labeller.review()}
    assert doubts == {("red-3.png", "blue", "red"), ("green-5.png", "red", "green")}
    labeller.confirm("red-3.png", "blue")
    assert [question.name for question in labeller.review()] == ["green-5.png"]


def test_by_default_one_fit_serves_the_next_batch_and_the_review(start, monkeypatch):
    fits, fit = [], Transductive.fit
    monkeypatch.setattr(
        Transductive, "fit", lambda learner, ids, *rest: fits.append(len(ids)) or fit(learner, ids, *rest)
    )
    answer_batch(labeller := start())
    labeller.ask()
    labeller.review()
    assert fits == [4]


@pytest.mark.parametrize("agent", [*distinct_agents(), "badge_pcb"])
def test_any_agent_can_be_named_and_goes_on_after_a_new_class(start, agent):
    labeller = start(agent=agent, learner="residual")
    asked = answer_batch(labeller) + answer_batch(labeller)
    labeller.none_of_these(asked[0])
    labeller.add_class("yellow")
    asked += answer_batch(labeller)
    assert len({question.id for question in asked}) == 12
    assert start().agent_name == agent


def test_psp_gets_its_reward_and_its_self_training(start):
    labeller = start(agent="psp", learner=(learner := Watched()))
    answer_batch(labeller)
    labeller.ask()
    assert len(labeller.agent.replay) == 1
    assert learner.seen[1] > 4


def test_an_answer_does_not_wait_for_a_fit(start):
    fitting, may_end = threading.Event(), threading.Event()

    class Slow(Residual):
        def fit(self, *examples):
            fitting.set()
            assert may_end.wait(60)
            super().fit(*examples)

    labeller = start(learner=Slow)
    last = answer_batch(labeller)[-1]
    thread = threading.Thread(target=labeller.ask)
    thread.start()
    assert fitting.wait(60)
    labeller.undo()
    assert (labeller.progress().labelled, thread.is_alive()) == (3, True)
    may_end.set()
    thread.join()
    assert labeller.ask() == [last]
    assert labeller.questions.count_batches() == 1  # the batch that was chosen meanwhile was not put


def test_a_banks_own_labels_and_order_are_never_used(start):
    bank = made_up_bank(pool_names=np.array([f"image {row}" for row in range(120)]))
    order = np.random.default_rng(0).permutation(120)
    other = made_up_bank(pool=bank.pool[order], pool_names=bank.pool_names[order], pool_views=None, pool_labels=None)
    asked = []
    for labeller in (start(None, bank), start(None, other)):
        for question in labeller.ask():
            labeller.tell(question, "thing 1")
        asked.append([question.name for question in labeller.ask()])
    assert asked[0] == asked[1]


def test_a_bank_without_names_or_a_backbone(start):
    labeller = start(["thing 2", "thing_0"], made_up_bank())
    question = labeller.ask()[0]
    assert (question.path, question.name.isdecimal()) == (None, True)
    assert labeller.add_class("thing 1") == "thing 1"
    with pytest.raises(InputError, match="does not name the backbone"):
        labeller.add_class("walrus")
    assert labeller.classes == ("thing 2", "thing 0", "thing 1")


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"classes": None}, "Name the classes"),
        ({"classes": "cat dog"}, "Put commas between"),
        ({"agent": "hearding"}, "Did you mean 'herding'"),
        ({"learner": "residal"}, "Did you mean 'residual'"),
        ({"veiws": 2}, "Did you mean 'views'"),
        ({"learner": "no_such_module:Mine"}, "no module"),
        ({"training": "gce"}, "gradient steps"),
        ({"rounds": 3}, "simulated episodes"),
        ({"template": "a photo"}, "needs one"),
        ({"seed": -1}, "seed"),
        ({"backbone": 5}, "backbone=5"),
        ({"agent_settings": 3}, "go by name"),
        ({"data": "nowhere"}, "no folder"),
    ],
)
def test_a_wrong_start_embeds_nothing_and_leaves_no_file(start, photos, model, keywords, message):
    with pytest.raises(InputError, match=message):
        start(**keywords)
    assert (model.images, list(photos.glob("*.sqlite"))) == (0, [])


def test_a_wrong_answer_changes_nothing(start):
    labeller = start()
    for image, label, message in (("red-0.png", "rde", "Did you mean 'red'"), ("red-0.png", None, "Unknown class"),
                                  ("../red-0.png", "red", "no image"), (3, "red", "not by 3")):  # fmt: skip
        with pytest.raises(InputError, match=message):
            labeller.tell(image, label)
    assert labeller.undo() is None
