import pytest

from apl_gym.data.class_lists import class_list
from apl_gym.errors import InputError

NAMES = ["cat", "sea lion", "émeu"]


@pytest.mark.parametrize(
    "typed",
    [
        "cat,sea lion,émeu",
        " cat , sea_lion, e\u0301meu, ",
        "cat; sea lion; émeu",
        '"cat", "sea lion", "émeu"',
        "['cat', 'sea lion', 'émeu']",
        "cat\nsea lion\némeu\n",
        ("cat", "sea_lion", "émeu"),
    ],
)
def test_typed(typed):
    assert class_list(typed) == NAMES


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.txt", "\ufeffcat\r\n\r\n sea lion \r\némeu"),
        ("a.txt", "# ours\nAnimals:\n- cat\n- sea lion\n- émeu"),
        ("a.txt", "1. cat\n2. sea lion\n3. émeu"),
        ("a.txt", "0 cat\n1 sea_lion\n2 émeu"),
        ("a.txt", '"cat",\n"sea lion",\n“émeu”'),
        ("a.txt", "1.cat\n2.sea lion\n3.émeu"),
        ("a.txt", "1.\tcat\n2.\tsea lion\n3.\témeu"),
        ("a.txt", '[\n  "cat",\n  "sea lion",\n  "émeu"\n]'),
        ("a.txt", "cat\t0\nsea lion\t1\némeu\t2"),
        ("a.txt", "cat,0\nsea lion,1\némeu,2"),
        ("a.txt", "id,name\n0,cat\n1,sea lion\n2,émeu"),
        ("a.csv", ",0\n0,cat\n1,sea lion\n2,émeu"),
        ("a.csv", "0\ncat\nsea lion\némeu"),
        ("classes", "cat, sea lion, émeu\n"),
        ("a.csv", "cat,sea lion,émeu"),
        ("a.csv", "cat,,\nsea lion,,\n,,\némeu,,"),
        ("a.csv", "0,cat\n1,sea lion\n2,émeu"),
        ("a.csv", "sep=;\nOur animals;;\nID;Class name;Notes\n1;cat;small, furry\n2;sea lion;\n3;émeu;"),
        ("a.csv", "label,name\n0,cat\n1,sea lion\n2,émeu"),
        ("a.tsv", "class\tcount\ncat\t3\nsea lion\t4\némeu\t5"),
        ("a.csv", "```csv\ncat\nsea lion\némeu\n```"),
        ("a.json", '["cat", "sea lion", "émeu"]'),
        ("a.json", '{"0": "cat", "1": "sea lion", "2": "émeu"}'),
        ("a.json", '{"cat": 0, "sea lion": 1, "émeu": 2}'),
    ],
)
def test_saved(tmp_path, name, text):
    (tmp_path / name).write_bytes(text.encode())
    assert class_list(str(tmp_path / name)) == NAMES


def test_a_file_in_a_legacy_encoding_is_read_with_a_warning(tmp_path):
    (tmp_path / "a.txt").write_text("\n".join(NAMES), encoding="cp1252")
    with pytest.warns(UserWarning, match="not UTF-8. If 'émeu' looks wrong"):
        assert class_list(tmp_path / "a.txt") == NAMES


@pytest.mark.parametrize(
    "names",
    [["1 euro", "2 euro"], ["2012 BMW M3", "2007 Audi S4"], ["#1", "C#"], ["label", "box"], ["no", "yes", "maybe"]],
)
def test_names_that_only_look_like_clutter_stay(names):
    assert class_list("\n".join(names)) == names


def test_a_list_of_numbered_folders_keeps_their_spelling():
    assert class_list("001.Dense_forest\n002.River") == ["001.Dense forest", "002.River"]


@pytest.mark.parametrize(
    ("typed", "names", "message"),
    [
        ("cat,dog,Cat", ["cat", "dog"], "more than once"),
        ("tench, Tinca tinca\ngoldfish", ["tench, Tinca tinca", "goldfish"], "Each line is one class"),
        ("Boeing, 747\nBoeing, 737", ["Boeing, 747", "Boeing, 737"], "Each line is one class"),
        ("Class\ncat\ndog", ["cat", "dog"], "taken as a heading"),
        ("class_id\ncat\ndog", ["cat", "dog"], "taken as a heading"),
    ],
)
def test_what_could_be_meant_otherwise_is_said(typed, names, message):
    with pytest.warns(UserWarning, match=message):
        assert class_list(typed) == names


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ("clases.txt", "Cannot read"),
        ("./lists/classes", "Cannot read"),
        (10, "list of names"),
        ("cat", "two classes"),
        ("", "two classes"),
        ([0, 1], "must be text"),
        (["a", " "], "blank"),
    ],
)
def test_refused(given, message):
    with pytest.raises(InputError, match=message):
        class_list(given)


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.csv", "cat,Katze\ndog,Hund", "heading 'class'"),
        ("a.txt", "cat\tKatze\ndog\tHund", "heading 'class'"),
        ("a.rtf", "{\\rtf1\\ansi\ncat\\\ndog}", "plain text"),
        ("data.yaml", "nc: 2\nnames: [cat, dog]", "plain text"),
    ],
)
def test_a_file_that_would_be_misread_is_refused(tmp_path, name, text, message):
    (tmp_path / name).write_text(text)
    with pytest.raises(InputError, match=message):
        class_list(tmp_path / name)


@pytest.mark.parametrize("name", ["a.csv", "a.txt"])
@pytest.mark.parametrize("text", ["id\n0\n1\n2", "Class ID\nn0144\nn0153", "index,\n1,\n2,"])
def test_a_column_of_ids_is_not_taken_for_names(tmp_path, name, text):
    (tmp_path / name).write_text(text)
    with pytest.raises(InputError, match="and no names"):
        class_list(tmp_path / name)


def test_a_header_alone_is_no_list(tmp_path):
    (tmp_path / "a.csv").write_text("id,name\n")
    with pytest.raises(InputError, match="there are none"):
        class_list(tmp_path / "a.csv")
