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


@pytest.mark.parametrize(
    "names", [["1 euro", "2 euro"], ["2012 BMW M3", "2007 Audi S4"], ["#1", "C#"], ["label", "box"]]
)
def test_names_that_only_look_like_clutter_stay(names):
    assert class_list("\n".join(names)) == names


@pytest.mark.parametrize(
    ("typed", "names", "message"),
    [
        ("cat,dog,Cat", ["cat", "dog"], "more than once"),
        ("tench, Tinca tinca\ngoldfish", ["tench, Tinca tinca", "goldfish"], "Each line is one class"),
        ("Class\ncat\ndog", ["cat", "dog"], "taken as a heading"),
    ],
)
def test_what_could_be_meant_otherwise_is_said(typed, names, message):
    with pytest.warns(UserWarning, match=message):
        assert class_list(typed) == names


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ("clases.txt", "Cannot read"),
        ("cat", "two classes"),
        ("", "two classes"),
        ([0, 1], "must be text"),
        (["a", " "], "blank"),
    ],
)
def test_refused(given, message):
    with pytest.raises(InputError, match=message):
        class_list(given)


def test_several_columns_of_words_need_a_heading(tmp_path):
    (tmp_path / "a.csv").write_text("cat,Katze\ndog,Hund")
    with pytest.raises(InputError, match="heading 'class'"):
        class_list(tmp_path / "a.csv")
