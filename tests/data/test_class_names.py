import json

import pytest

from apl_gym.data.class_names import names_mean_nothing, plain_names
from apl_gym.data.descriptions import SHIPPED_FOLDER, class_descriptions
from apl_gym.data.source import DEFAULT_TEMPLATE


@pytest.mark.parametrize(
    ("names", "words"),
    [
        ("AnnualCrop|SeaLake|Forest|herbaceousVegetation", "annual crop|sea lake|Forest|herbaceous vegetation"),
        ("TVRemote|TShirt|NoDR|3DPrinter|Grade3Tumor", "TV remote|T shirt|no DR|3D printer|grade 3 tumor"),
        ("iPhoneCase|MacAndCheese|GroßeStraße", "iPhone case|mac and cheese|große straße"),
        ("Tomato LateBlight|Apple BlackRot", "tomato late blight|apple black rot"),
        ("001.Dense forest|03 cat|n02085620-Chihuahua|002.SeaLake", "dense forest|cat|chihuahua|sea lake"),
        ("4. dog|(7) bird|9 - fish|001Forest|class 5 horse", "dog|bird|fish|forest|horse"),
        ("05.3D printer|07.737-800|08 2012 Audi S4", "3D printer|737-800|2012 audi S4"),
        ("1 cat|2-dog|3Bird|other", "cat|dog|bird|other"),
        ("09 cat|10 dog|57 owl", "cat|dog|owl"),
        ("c0 safe driving|c1 texting", "safe driving|texting"),
        # Two classes never get one prompt.
        ("01.Oak|02.Oak|03.Elm", "01.Oak|02.Oak|elm"),
        ("SeaLake|sea lake|RiverBank", "SeaLake|sea lake|river bank"),
        ("01 02 cat|02 cat|cat", "01 02 cat|02 cat|cat"),
    ],
)
def test_plain_words(names, words):
    assert plain_names(names.split("|")) == tuple(words.split("|"))


@pytest.mark.parametrize(
    "names",
    [
        "iPhone|McDonald's|BMW X5|SUVs|MacBook|eBay|mRNA|H2O|A320neo|BAe 146|猫",
        "737-800|3D printer|2012 Audi S4|7 up|8-ball|.22 rifle|12:30 pm|007",
        "2009 Chevrolet TrailBlazer SS|2012 McLaren MP4-12C Coupe",
        "7 up|8 ball|9 iron",
        "1 finger|2 fingers",
        "1.5 litre|2.0 litre",
        "0-9 years|1 - 5 days|0 to 3 weeks",
    ],
)
def test_names_that_stay(names):
    assert plain_names(names.split("|")) == tuple(names.split("|"))


def test_the_papers_sets_keep_their_prompts():
    from open_clip import IMAGENET_CLASSNAMES

    shipped = [json.loads(file.read_text(encoding="utf-8"))["descriptions"] for file in SHIPPED_FOLDER.glob("*.json")]
    for names in (IMAGENET_CLASSNAMES, *shipped):
        assert plain_names(list(names)) == tuple(names)
        assert not names_mean_nothing(list(names), DEFAULT_TEMPLATE)


@pytest.mark.parametrize(
    ("template", "meaningless", "meaningful"),
    [
        (
            DEFAULT_TEMPLATE,
            "1|2 0.0|1.0 -1|1 737|747 A|B c1|c2 class_0|class_7 ClassA|ClassB type_I|type_II n02085620|n02085782 "
            "I|II|IV C001|C017 cat1|cat2 sp.1|sp.4 0|1|unknown New_folder|New_folder_(2)",
            "0|other 0|cat 猫|狗 no|yes ox|ai A320|A330 F16|F35 737-800|747-400 digit_0|digit_1 1_euro|2_euro",
        ),
        ("a photo of a Boeing {}.", "0|1|2 class_0|class_1", "737|747"),
        ("a photo of the digit {}.", "n02085620|n02085782", "0|1|2"),
    ],
)
def test_which_names_mean_nothing(template, meaningless, meaningful):
    found = [each for each in f"{meaningless} {meaningful}".split() if names_mean_nothing(each.split("|"), template)]
    assert found == meaningless.split()


def test_descriptions_are_found_under_the_spelling_or_the_plain_words():
    table = {"001-oak": "is old", "oak": "is wrong", "elm": "is tall", "sea lake": "is wet"}
    assert class_descriptions(table, ["001.Oak", "002.Elm", "SeaLake"]) == (("is old",), ("is tall",), ("is wet",))
    assert class_descriptions("builtin", ["01.AnkleBoot", "02.Bag"]) == class_descriptions(
        "demo", ["ankle boot", "bag"]
    )
