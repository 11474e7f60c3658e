"""Junk in folders, tables, embedding files and banks."""

import dataclasses

import numpy as np
import pytest
from bank.test_commands import run
from data import trees
from data.trees import class_folders, write_images, write_lines
from support import bank_with_junk

from apl_gym.bank import memmap
from apl_gym.bank.npz import load_bank
from apl_gym.data.formats import find_data
from apl_gym.data.junk import JUNK
from apl_gym.errors import InputError

BANK = bank_with_junk(views=0)
LABELS = {f"{part}_labels": labels for part, labels in BANK.labels.items()}


def parts_of(path):
    source = find_data(path, None, download=False)
    return source, {part: dict(zip(some.names, some.labels, strict=True)) for part, some in trees.parts(source).items()}


@pytest.fixture
def written(tmp_path):
    def written(**changes):
        np.savez(tmp_path / "mine.npz", **BANK.arrays | {"class_names": BANK.class_names} | changes)
        return tmp_path / "mine.npz"

    return written


def test_all_junk_goes_to_the_pool_and_moves_no_other_image(tmp_path):
    _, clean = parts_of(class_folders(tmp_path / "zoo"))
    source, parts = parts_of(class_folders(tmp_path / "zoo", ["(none of these)"]))
    assert (source.class_names, source.notes) == (("cat", "dog"), ())
    assert parts == clean | {"pool": clean["pool"] | {f"(none of these)/{n}.png": JUNK for n in range(10)}}


def test_junk_beside_the_parts_is_in_the_pool_and_junk_in_the_test_set_is_named(tmp_path):
    class_folders(tmp_path, ["train/cat", "train/dog", "test/cat", "test/None_of_these", "none-of-these"], count=1)
    source, parts = parts_of(tmp_path)
    assert parts == {
        "pool": {"train/cat/0.png": 0, "train/dog/0.png": 1, "none-of-these/0.png": JUNK},
        "test": {"test/cat/0.png": 0},
    }
    assert source.notes == (
        "Junk in val or test is left out, since only the pool can hold it: test/None_of_these/0.png.",
    )


@pytest.mark.parametrize("typed", ["(none of these)", "None of these", " [NONE OF THESE] ", "（none\xa0of\xa0these）"])
def test_a_table_marks_junk_as_people_type_it(typed, tmp_path):
    write_images(tmp_path, [f"{name}.png" for name in "abcd"])
    rows = ["a.png,1.0,train", "b.png,2.0,test", f"c.png,{typed},", "c.png,(none of these),train", f"d.png,{typed},val"]
    (tmp_path / "t.csv").write_text("\n".join(["path,label,split", *rows]), encoding="utf-8")
    source, parts = parts_of(tmp_path / "t.csv")
    assert (source.class_names, parts) == (("1", "2"), {"pool": {"a.png": 0, "c.png": JUNK}, "test": {"b.png": 1}})
    assert source.skipped["junk in val or test"] == ["d.png"]


def test_minus_one_in_a_table_is_a_class_only_among_numbers(tmp_path):
    write_lines(write_images(tmp_path, ["a.png", "b.png"]) / "t.csv", ["path,label", "a.png,-1", "b.png,1"])
    assert "'-1' counts as a class" in parts_of(tmp_path / "t.csv")[0].notes[0]
    write_lines(tmp_path / "t.csv", ["path,label", "a.png,-1", "b.png,cat"])
    with pytest.raises(InputError, match="line 2 has the label -1 among names"):
        parts_of(tmp_path / "t.csv")


@pytest.mark.parametrize(
    ("folders", "message"),
    [
        (["cat", "(none of these)"], r"there is one. \(none of these\) is not a class"),
        (["train/(none of these)", "test/cat", "test/dog"], "none for training, only junk"),
    ],
)
def test_junk_does_not_stand_in_for_a_class(folders, message, tmp_path):
    with pytest.raises(InputError, match=message):
        parts_of(class_folders(tmp_path, folders, count=1))


def test_junk_comes_through_the_commands_the_cache_and_a_skipped_class(tmp_path, model, opened):
    folder = class_folders(tmp_path / "zoo", ["cat", "dog", "(none of these)"])
    write_lines(folder / "ant/bad.png", [])
    output, error = run("embed", folder, "--views", 0, "--skip-unreadable", "--out", tmp_path / "zoo.npz")
    assert error is None
    for shown in (output, run("data", tmp_path / "zoo.npz")[0]):
        assert "2 classes; pool 19, val 3, test 8" in shown
        assert "cat 4 1 5 dog 5 2 3 (none of these) 10 0 0" in shown
    with pytest.warns(UserWarning, match="Unreadable"):
        cached = opened(folder, views=0, skip_unreadable=True)
    for bank in (cached, load_bank(tmp_path / "zoo.npz")):
        assert bank.pool_labels.tolist() == [JUNK] * 10 + [0] * 4 + [1] * 5
    assert model.images == 30


@pytest.mark.parametrize(
    "spelt",
    [
        [0, 1, 2, -1],
        [1, 2, 3, -1],
        [1.0, 2.0, 3.0, -1.0],
        ["1", "2", "3", "-1"],
        ["1", "2", "3", "(none of these)"],
        ["thing 0", "thing 1", "thing 2", "(None of these)"],
        ["thing 0", "thing 1", "thing 2", "-1"],
    ],
    ids=str,
)
def test_an_embedding_file_marks_junk_however_it_gives_its_labels(spelt, written):
    bank = load_bank(written(**{name: np.array(spelt)[labels] for name, labels in LABELS.items()}))
    np.testing.assert_equal(bank.labels, BANK.labels)
    assert bank.notes == ()


@pytest.mark.parametrize("form", ["file", "mapped file", "bank"])
def test_junk_outside_the_pool_is_left_out_with_a_warning(form, written, opened, monkeypatch):
    if form == "mapped file":
        monkeypatch.setattr(memmap, "MAP_ABOVE_BYTES", 1000)
    changes = {"test_labels": np.r_[JUNK, JUNK, BANK.test_labels[2:]], "val_labels": np.full(90, JUNK)}
    with pytest.warns(UserWarning, match="are junk") as caught:
        bank = opened(dataclasses.replace(BANK, **changes) if form == "bank" else written(**changes))
    assert "'test' are junk, which only the pool can hold, and are left out: 0, 1." in str(caught[1].message)
    np.testing.assert_allclose(bank.test, BANK.test[2:], atol=1e-6)
    np.testing.assert_equal(bank.labels, {"pool": BANK.pool_labels, "test": BANK.test_labels[2:]})


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"pool_labels": np.full(120, -1)}, "If the pool has no labels, leave it out"),
        ({"pool_labels": np.arange(120) % 5 - 2}, "Apart from -1, which marks junk, the labels run from -2 to 2"),
        ({name: labels % 3 - 1 for name, labels in LABELS.items()}, "If -1 is the first class, add 1 to all"),
    ],
)
def test_a_minus_one_that_may_not_mean_junk_is_refused(changes, message, written):
    with pytest.raises(InputError, match=message):
        load_bank(written(**changes))


def test_a_file_with_a_class_of_that_name_keeps_it_with_a_note(written):
    names = np.array(["(none of these)", "cat", "dog"])
    bank = load_bank(written(class_names=names, pool_labels=names[np.arange(120) % 3]))
    assert bank.pool_labels.min() == 0
    assert "is one of the classes here" in bank.notes[0]
