import pytest
from labelling.colours import truth

NAMES = ["001.Red", "002.Green", "003.Blue"]


def test_guesses_and_exports_keep_the_spelling_while_the_prompts_have_plain_words(start, tmp_path):
    (tmp_path / "classes.txt").write_text("\n".join(NAMES))
    (tmp_path / "given.csv").write_text("path,label\nred-0.png,001.Red\n")
    labeller = start(tmp_path / "classes.txt", labels=tmp_path / "given.csv")
    assert all(each.label[4:].lower() == truth(each.path) for each in labeller.predictions())
    assert '"red-0.png","001.Red"' in labeller.export(tmp_path / "out")[0].read_text(encoding="utf-8")


def test_a_project_whose_list_lost_its_numbers_keeps_its_classes(start):
    start(["Red", "Green", "Blue"]).tell("red-0.png", "Red")
    assert start(NAMES).classes == ("Red", "Green", "Blue")


def test_numbers_are_learned_from_the_labels_alone(start):
    with pytest.warns(UserWarning, match="carry no meaning"):
        labeller = start(["1", "2", "3"])
    numbers = {"red": "1", "green": "2", "blue": "3"}
    for colour, number in numbers.items():
        labeller.tell(f"{colour}-0.png", number)
    assert all(each.label == numbers[truth(each.path)] for each in labeller.predictions())
