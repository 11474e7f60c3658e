import re
import unicodedata

import pytest
from data.trees import class_folders, labelled, write_images

from apl_gym.data.formats import find_data
from apl_gym.data.image_folders import read_folder
from apl_gym.data.label_tables import read_label_table
from apl_gym.errors import InputError

ROWS = [
    ("img/a 1.png", "café", "train"),
    ("img/b.png", "Na", "train"),
    ("img/d.png", "café", "val"),
    ("img/é.png", "Na", "test"),
]
EXPECTED = {"pool": [ROWS[0][:2], ROWS[1][:2]], "val": [ROWS[2][:2]], "test": [ROWS[3][:2]]}
CLEAN = "path,label,split\n" + "".join(",".join(row) + "\n" for row in ROWS)
FORMS = {
    "clean": CLEAN,
    "semicolons": CLEAN.replace(",", ";"),
    "tabs": CLEAN.replace(",", "\t"),
    "padded": CLEAN.replace(",", " , "),
    "quoted": "".join(",".join(f'"{cell}"' for cell in line.split(",")) + "\n" for line in CLEAN.splitlines()),
    "bom": CLEAN.encode("utf-8-sig"),
    "utf-16": CLEAN.encode("utf-16"),
    "windows-1252": CLEAN.encode("cp1252"),
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "title": 'My "best; images, 2024\n\n' + CLEAN,
    "empty rows": CLEAN.replace("\n", "\n,,\n\n"),
    "empty columns": CLEAN.replace("\n", ",,\n"),
    "other headings": CLEAN.replace("path,label,split", "File Name,CLASS,Set"),
    "a split under any heading": CLEAN.replace("split", "Usage"),
    "a split without a heading": CLEAN.replace("split", ""),
    "letter case": CLEAN.replace("train", "Train")
    .replace("café,val", "Café,VALIDATION")
    .replace("img/b.png", "IMG/B.PNG"),
    "backslashes": CLEAN.replace("img/", ".\\img\\"),
    "decomposed accents": unicodedata.normalize("NFD", CLEAN),
    "an index column": "".join(f"{n or ''},{line}\n" for n, line in enumerate(CLEAN.splitlines())),
    "invisible characters": CLEAN.replace("café,val", "café\0,val\u200b"),
    "full-width letters": CLEAN.replace("val", "ｖａｌ"),
    "joined twice": CLEAN + CLEAN,
    "no header": CLEAN.partition("\n")[2],
    "no header, below a title": "My images\n\n" + CLEAN.partition("\n")[2].replace(",", ";"),
    "no header, and an index": "".join(f"{n},{line}\n" for n, line in enumerate(CLEAN.splitlines()[1:])),
    "unknown headings": CLEAN.replace("path,label,split", "Bild,Art,Teil"),
    "unknown headings, joined twice": CLEAN.replace("path,label,split", "Bild,Art,Teil") * 2,
    "pandas' headings": CLEAN.replace("path,label,split", "0,1,2"),
    "ids": CLEAN.replace("path,label", "id,breed").replace("img/", "").replace(".png", ""),
    "another machine's paths": CLEAN.replace("img/", "C:\\Users\\me\\img\\"),
    "urls": CLEAN.replace("img/", "https://example.org/v1/").replace(" 1", "%201").replace(".png", ".png?key=1"),
    "uploads": CLEAN.replace("img/", "/data/upload/3/1a2b3c4d-").replace(" 1", "_1"),
    "local storage": CLEAN.replace("img/", "/data/local-files/?d=all/img/").replace(" 1", "%201"),
    "lists of one label": CLEAN.replace("café", "['café']"),
}


@pytest.fixture
def read(tmp_path):
    write_images(tmp_path, [row[0] for row in ROWS])

    def read(content):
        (tmp_path / "table.csv").write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_label_table(tmp_path / "table.csv")

    return read


@pytest.mark.parametrize("form", FORMS)
def test_a_table_as_people_save_it_reads_like_the_clean_one(read, form):
    source = read(FORMS[form])
    assert (source.class_names, source.split) == (("café", "Na"), "given")
    assert labelled(source) == EXPECTED


def test_labels_that_may_have_been_misdecoded_get_a_note(read):
    assert "table.csv is not UTF-8. If 'café' looks wrong, save it as UTF-8." in read(FORMS["windows-1252"]).notes
    assert not any("UTF-8" in note for note in read(FORMS["utf-16"]).notes)


def test_paths_may_be_absolute_or_start_at_the_data_root(read, tmp_path):
    assert labelled(read(CLEAN.replace("img/", f"{tmp_path}/img/"))) == EXPECTED
    table = tmp_path / "img/table.csv"
    table.write_text(CLEAN, encoding="utf-8")
    assert labelled(read_label_table(table, tmp_path)) == EXPECTED
    (tmp_path / "far/other").mkdir(parents=True)
    with pytest.raises(InputError, match=r"None of its images, such as 'img/a 1\.png'"):
        read_label_table(table.rename(tmp_path / "far/other/table.csv"))


def test_a_table_without_splits_gives_what_its_folders_give(tmp_path):
    folders = read_folder(class_folders(tmp_path))
    rows = [f"{name}/{n}.png,{name}\n" for n in range(10) for name in ("dog", "cat")]
    (tmp_path / "table.csv").write_text("path,label\n" + "".join(rows))
    assert labelled(read_label_table(tmp_path / "table.csv")) == labelled(folders)


def test_names_are_preferred_to_numbers_and_numbers_alone_get_a_note(read):
    assert read("path,label,class_name\nimg/b.png,0,cat\nimg/d.png,1,dog\n").class_names == ("cat", "dog")
    assert read("path,label\nimg/b.png,0\nimg/d.png,1\n").class_names == ("0", "1")


def test_a_class_number_is_the_same_with_a_decimal_point(read):
    assert read("path,label\nimg/b.png,10.0\nimg/d.png,10\nimg/é.png,2.0\n").class_names == ("10", "2")


@pytest.mark.parametrize("label", ["NA", "NaN", "n/a", "NULL", "#N/A", "#DIV/0!", "#NAME?"])
def test_a_missing_value_is_no_class(read, label):
    with pytest.raises(InputError, match=re.escape(f"line 3 has the missing value {label!r}")):
        read(CLEAN.replace("Na", label))
    assert not read(CLEAN.replace("Na", "banana")).notes


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "It is empty"),
        (b"\x89PNG\x00\x01\x81\xff", "needs a header"),
        ("path,label\n", "no rows"),
        ("path,label,Label\na,b,c\n", "Two columns are called 'label'"),
        (CLEAN + "img/x.png,,train\n,cat,test\n", r"line 6 \('img/x.png'\) has no label; line 7 has no path"),
        (CLEAN.replace("val", "holdout"), "line 4 has the split 'holdout'"),
        (CLEAN.replace("split", "fold").replace("val", "holdout"), "line 4 has the split 'holdout'"),
        (CLEAN.replace("val", ""), "line 4 has the split ''"),
        (CLEAN + "img/b.png,café,train\n", "img/b.png is 'Na' in line 3, but 'café' in line 6"),
        (CLEAN + "img/x.png,cat, black,train\n", "Line 6 has more cells"),
        (CLEAN.replace("b.png,Na", 'b.png,"Na'), "Line 3 opens a quotation mark"),
        (CLEAN.replace("Na", "café"), "At least two classes"),
    ],
)
def test_an_unclear_table_names_the_cause(read, content, message):
    with pytest.raises(InputError, match=message):
        read(content)


@pytest.mark.parametrize(
    ("header", "note"),
    [("path,label,fold", "from the column 'fold'"), ("path,label,Class", "column 'label'; 'Class' is not used")],
)
def test_a_column_that_might_have_been_meant_gets_a_note(read, header, note):
    assert any(note in each for each in read(CLEAN.replace("path,label,split", header)).notes)


@pytest.mark.parametrize("values", [("train", "pool"), ("train", "bus"), ("test", "test")])
def test_a_column_that_makes_no_split_is_ignored(read, values):
    source = read("path,label,kind\nimg/b.png,cat,{}\nimg/d.png,dog,{}\n".format(*values))
    assert (source.split, source.notes) == ("by content", ())


def test_paths_may_start_at_apl_data(tmp_path, monkeypatch):
    monkeypatch.setenv("APL_DATA", str(write_images(tmp_path / "root", [row[0] for row in ROWS])))
    (tmp_path / "table.csv").write_text(CLEAN, encoding="utf-8")
    assert labelled(find_data(tmp_path / "table.csv", None, download=False)) == EXPECTED
