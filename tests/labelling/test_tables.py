import csv
import os
import shutil

import pytest
from labelling.colours import CLASSES, swatch

from apl_gym.data.formats import find_data
from apl_gym.data.junk import JUNK, NONE_OF_THESE
from apl_gym.errors import InputError

ODD_FILES = ["=cmd|' -C calc'!A0.png", "+1.png", "-2.png", "@3.png", " lead.png", "'quote.png", 'a,b;"c".png']
ODD_FILES += ["line\nbreak,.png", "back\\slash.png", "é 猫.png", os.fsdecode(b"caf\xe9.png"), "Case.png", "case.png"]
ODD_CLASSES = ['=HYPERLINK("http://x")', "-1", "'tis", "a, b", "NA", "<b>é</b>"]


def rows_of(file):
    with file.open(encoding="utf-8-sig", newline="") as lines:
        return list(csv.reader(lines))


@pytest.fixture
def table(tmp_path):
    def table(text):
        (tmp_path / "known.csv").write_text(text, encoding="utf-8")
        return tmp_path / "known.csv"

    return table


def test_odd_names_stay_text_and_the_table_comes_back_unchanged(start, photos, tmp_path):
    for name in ODD_FILES:
        swatch("red", ascii(name)).save(photos / name)
    labeller = start(ODD_CLASSES)
    for number, name in enumerate(ODD_FILES):
        labeller.tell(name, [*ODD_CLASSES, NONE_OF_THESE][number % 7])
    labeller.skip("red-0.png")
    labels, predictions, _ = labeller.export(tmp_path / "out")
    cells = [cell for file in (labels, predictions) for row in rows_of(file) for cell in row]
    assert not [cell for cell in cells if cell.lstrip().startswith(tuple("=+-@"))]
    assert (len(rows_of(labels)), len(rows_of(predictions))) == (1 + len(ODD_FILES), 37 + len(ODD_FILES))
    for table in (labels, predictions):
        again = start(ODD_CLASSES, store=tmp_path / f"{table.stem}.sqlite", labels=table)
        assert again.labels() == labeller.labels()
    assert again.export(tmp_path / "again")[0].read_bytes() == labels.read_bytes()


def test_paths_as_people_write_them(start, photos, table):
    (photos / "sub").mkdir()
    for name in ("green-0.png", "green-1.png", "green-2.png"):
        (photos / name).rename(photos / "sub" / name)
    paths = ["./red-0.png", "RED-1.PNG", photos / "red-2.png", "photos/red-3.png", r"C:\old\Photos\red-4.png", "red-5"]
    lines = [f"{path};Red" for path in paths] + [
        r"sub\green-0.png;green",
        "green-1.png;green",
        "blue-0.png;",
        "blue-1.png;NA",
    ]
    labeller = start(labels=table("My labels\n\nFile name;Class\n" + "\n".join(lines)))
    expected = {f"red-{number}.png": "red" for number in range(6)}
    assert labeller.labels() == expected | {"sub/green-0.png": "green", "sub/green-1.png": "green"}
    assert (labeller.progress().guessed, labeller.undo()) == (0, None)


def test_a_namesake_in_another_folder_is_not_taken_for_an_image(start, tmp_path, table):
    (tmp_path / "test").mkdir()
    swatch("blue", 99).save(tmp_path / "test" / "red-0.png")
    file = table("path,label\ntest/red-0.png,blue\nred-1.png,red\nred-2.png,red\nred-2.png,blue")
    with (
        pytest.warns(UserWarning, match="not here.*line 2"),
        pytest.warns(UserWarning, match="different labels.*line 5"),
    ):
        assert start(labels=file).labels() == {"red-1.png": "red"}


def test_the_same_command_again_undoes_no_correction(start, table):
    file = table("path,label\nred-0.png,blue\ngreen-0.png,green")
    labeller = start(None, labels=file)
    assert labeller.classes == ("blue", "green")
    labeller.tell("red-0.png", "green")
    with pytest.warns(UserWarning, match="red-0.png is 'green', not 'blue'"):
        assert start(None, labels=file).labels()["red-0.png"] == "green"
    assert labeller.import_labels(file, overwrite=True) == 1
    assert labeller.labels()["red-0.png"] == "blue"


def test_the_same_command_overwrites_only_once(start, table):
    start().tell("red-0.png", "green")
    labeller = start(labels=(file := table("path,label\nred-0.png,blue")), overwrite=True)
    assert labeller.labels() == {"red-0.png": "blue"}
    labeller.tell("red-0.png", "red")
    with pytest.warns(UserWarning, match="newer than its import"):
        assert start(labels=file, overwrite=True).labels() == {"red-0.png": "red"}
    assert start(labels=table("path,label\nred-0.png,green"), overwrite=True).labels() == {"red-0.png": "green"}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("path,label\nred-0.png,red\nred-1.png,rde", "'rde' in line 3"),
        ("path,label\nother.png,red", "None of its images"),
        ("red-0.png,red,Jo", "any of the columns 2 .*--label-column"),
    ],
)
def test_a_faulty_table_imports_nothing(start, table, text, message):
    start()
    with pytest.raises(InputError, match=message):
        start([*CLASSES, "yellow"], labels=table(text))
    labeller = start(None)
    assert (labeller.labels(), labeller.classes) == ({}, tuple(CLASSES))


def test_an_export_keeps_an_earlier_table_of_labels_that_differs(start, tmp_path):
    labeller = start()
    labels = labeller.export(tmp_path)[0]
    assert len(labeller.export(tmp_path)) == 3
    labels.write_text("my own edits")
    assert labeller.export(tmp_path)[1].read_text() == "my own edits"
    assert rows_of(labels) == [["path", "label"]]


def test_an_export_keeps_all_that_its_project_cannot_write_again(start, tmp_path):
    def contents(suffix=""):
        return [(out / name.replace(".", f"{suffix}.")).read_bytes() for name in names]

    out, names = tmp_path / "export", ["labels.csv", "predictions.csv", "classifier.safetensors"]
    first, second = start(), start(["dark", "light"], store=tmp_path / "second.sqlite")
    first.export(out)
    first.tell("red-0.png", "red")
    assert [file.name for file in first.export(out)] == [names[0], "labels-1.csv", *names[1:]]
    firsts = contents()
    assert len(second.export(out)) == 6
    assert contents("-2") == firsts
    seconds = contents()
    first.export(out)
    assert contents("-3") == seconds
    (out / "predictions.csv").write_text("my notes")
    assert [file.read_text() for file in first.export(out)[1:-2]] == ["my notes"]


@pytest.mark.parametrize(("store", "keywords"), [("copy.sqlite", {}), ("first.sqlite", {"template": "a {} thing"})])
def test_an_export_by_a_copy_of_the_project_or_with_other_settings_keeps_the_first(start, tmp_path, store, keywords):
    classifier = start(store=tmp_path / "first.sqlite").export(tmp_path)[-1].read_bytes()
    shutil.copy(tmp_path / "first.sqlite", tmp_path / "copy.sqlite")
    second = start(store=tmp_path / store, **keywords)
    second.tell("red-0.png", "blue")
    second.export(tmp_path)
    assert (tmp_path / "classifier-1.safetensors").read_bytes() == classifier


def test_a_project_that_is_opened_again_replaces_its_own_export(start, tmp_path):
    start(template="a {} thing").export(tmp_path)
    assert len(start(None).export(tmp_path)) == 3


def test_junk_is_imported_as_people_type_it_and_exported_as_data(start, table, photos, tmp_path):
    rows = (
        "red-0.png,red\nblue-0.png,blue\nred-1.png,None of these\nred-1.png,(none of these)\nred-2.png,none_of_these\n"
    )
    labeller = start(None, labels=table("path,label\n" + rows))
    assert labeller.classes == ("blue", "red")
    source = find_data(labeller.export(tmp_path / "out")[0], photos, download=False)
    pool = source.listed["pool"]
    assert source.class_names == ("blue", "red")
    assert dict(zip(pool.names, pool.labels, strict=True)) == {
        "blue-0.png": 0,
        "red-0.png": 1,
        "red-1.png": JUNK,
        "red-2.png": JUNK,
    }
