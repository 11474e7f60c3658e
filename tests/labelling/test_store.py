"""Nothing is lost."""

import contextlib
import shutil
import sqlite3
import subprocess
import sys

import numpy as np
import pytest
from labelling.colours import answer_batch, paint, swatch, truth
from support import made_up_bank

from apl_gym.bank.npz import save_bank
from apl_gym.errors import AplError, InputError
from apl_gym.labelling import store


def test_a_moved_folder_with_renamed_images_resumes_with_the_same_batch_and_classifier(start, photos, tmp_path, model):
    labeller = start(template="so {}.", seed=np.int64(3))
    answer_batch(labeller)
    batch, before = labeller.ask(), {truth(each.path) + each.path: each for each in labeller.predictions()}
    labeller.close()
    moved = photos.rename(tmp_path / "moved")
    (moved / "deeper").mkdir()
    for file in moved.glob("*.png"):
        file.rename(moved / "deeper" / (truth(file.name) + file.name))
    labeller = start(None, moved)
    assert [(q.id, q.guesses) for q in labeller.ask()] == [(q.id, q.guesses) for q in batch]
    assert {e.path: e.confidence for e in labeller.predictions()} == {
        f"deeper/{k}": e.confidence for k, e in before.items()
    }
    assert (labeller.settings.template, labeller.seed, model.images) == ("so {}.", 3, 36)


def test_added_copied_changed_and_deleted_images(start, photos, tmp_path, model):
    labeller = start()
    gone, copied, changed, _ = answer_batch(labeller)
    waiting = labeller.ask()
    shutil.move(gone.path, tmp_path / "gone.png")
    waiting[0].path.unlink()
    shutil.copy(copied.path, photos / "copy.png")
    swatch("blue", "other").save(changed.path)
    paint(photos / "more", ["yellow"], 2)
    (photos / "broken.jpg").write_text("not an image")
    with pytest.warns(UserWarning, match="are gone: 2"), pytest.warns(UserWarning, match="broken.jpg"):
        labeller = start()
    assert labeller.ask() == waiting[1:]
    assert (labeller.progress().images, labeller.progress().labelled) == (36, 2)
    assert labeller.labels()["copy.png"] == truth(copied.name)
    assert changed.name not in labeller.labels()
    assert (len(labeller.predictions()), model.images) == (37, 39)
    shutil.move(tmp_path / "gone.png", photos / "back.png")
    with pytest.warns(UserWarning, match="are gone: 1|broken"):
        assert start().labels()["back.png"] == truth(gone.name)


def test_two_programs_on_one_folder_share_the_batch_the_answers_and_the_classes(start):
    one, other = start(), start()
    assert one.ask() == other.ask()
    answer_batch(one)
    one.add_class("yellow")
    batch = other.ask()
    assert (len(batch[0].guesses), one.ask()) == (4, batch)
    other.tell(batch[0], "yellow")
    assert one.progress().counts["yellow"] == 1


def test_a_kill_in_the_middle_of_a_write_leaves_what_was_confirmed(start, photos):
    labeller = start()
    answer_batch(labeller)
    labels = labeller.labels()
    labeller.close()
    script = (
        "import os, sys; from apl_gym.labelling.store import Database\n"
        "db = Database(sys.argv[1]); db.execute('PRAGMA cache_size = 1')\n"
        "with db.transaction():\n"
        "    db.execute(\"UPDATE answers SET status = 'replaced'\"); db.set_fact('spill', 'x' * 10**6); os._exit(9)"
    )
    assert subprocess.run([sys.executable, "-c", script, photos / "apl-labels.sqlite"]).returncode == 9
    assert (photos / "apl-labels.sqlite-journal").exists()
    assert start().labels() == labels


def test_a_read_only_folder_names_the_way_out(start, photos, tmp_path, monkeypatch):
    """Permissions do not bind root, so SQLite is told to treat the folder as read-only."""
    connect = sqlite3.connect

    def read_only(file, *arguments, **options):
        if not str(file).startswith(str(photos)):
            return connect(file, *arguments, **options)
        return connect(f"file:{file}?mode=ro", *arguments, **options, uri=True)

    with monkeypatch.context() as patch:
        patch.setattr(store.sqlite3, "connect", read_only)
        with pytest.raises(AplError, match=r"read-only.*--store"):
            start()
        answer_batch(start(store=tmp_path / "elsewhere" / "answers.sqlite"))
        shutil.copy(tmp_path / "elsewhere" / "answers.sqlite", photos / "apl-labels.sqlite")
        assert len(start(None).labels()) == 4


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (None, "not a database"),
        ("PRAGMA user_version = 2", "later apl-gym"),
        ("PRAGMA application_id = 0", "no labels"),
    ],
)
def test_a_file_that_is_not_ours_is_refused_and_left_alone(start, photos, damage, message):
    start().close()
    file = photos / "apl-labels.sqlite"
    if damage:
        with contextlib.closing(sqlite3.connect(file)) as connection:
            connection.execute(damage)
    else:
        file.write_text("path,label\n" * 100)
    content = file.read_bytes()
    with pytest.raises(AplError, match=message):
        start()
    assert file.read_bytes() == content


def test_a_setting_that_fails_is_not_remembered(start, tmp_path):
    start(learner="residual")
    (tmp_path / "empty").mkdir()
    for wrong in ({"backbone": tmp_path / "empty"}, {"agent_settings": {"widht": 1}}, {"descriptions": {"red": "x"}}):
        with pytest.raises(AplError):
            start(**wrong)
    labeller = start(None)
    assert (labeller.settings.learner, len(labeller.ask())) == ("residual", 4)


def test_a_group_of_settings_keeps_what_is_not_given_again(start):
    start(residual={"ridge": 2, "prior": 0.1})
    settings = start(residual={"prior": 0.2}).settings.residual
    assert (settings.ridge, settings.prior) == (2, 0.2)


def test_an_embedding_file_keeps_answers_by_name(start, tmp_path):
    names = np.array([f"{row}.jpg" for row in range(119)] + ["../outside.jpg"])
    file = tmp_path / "vectors.npz"
    save_bank(made_up_bank(pool_names=names), file)
    labeller = start(None, file, images=tmp_path / "photos")
    labeller.tell("7.jpg", "thing 0")
    save_bank(made_up_bank(pool_names=names[::-1], seed=1), file)
    labeller = start(None, file)
    assert labeller.labels() == {"7.jpg": "thing 0"}
    assert labeller.collection.files(labeller.find("7.jpg")) == [tmp_path / "photos" / "7.jpg"]
    assert labeller.collection.files(labeller.find("../outside.jpg")) == []
    with pytest.raises(InputError, match="each must occur once"):
        start(None, made_up_bank(pool_names=np.array(["same"] * 120)))


def test_a_commit_is_flushed_from_the_drives_cache(start):
    assert [start().database.value(f"PRAGMA {name}") for name in ("fullfsync", "synchronous")] == [1, 3]
