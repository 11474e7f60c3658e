import json
import re
import unicodedata
from pathlib import Path

import gymnasium as gym
import pytest
from torchvision.datasets import Flowers102

from apl_gym.data.descriptions import SHIPPED_FOLDER, class_descriptions, described_name, shipped_sets
from apl_gym.errors import InputError

CLASS_COUNTS = {
    "aircraft": 100,
    "caltech101": 100,
    "cars": 196,
    "demo": 10,
    "dtd": 47,
    "eurosat": 10,
    "flowers102": 102,
    "pets": 37,
}
SPLIT_FILES = {
    "cars": "split_zhou_StanfordCars.json",
    "dtd": "split_zhou_DescribableTextures.json",
    "eurosat": "split_zhou_EuroSAT.json",
    "flowers102": "split_zhou_OxfordFlowers.json",
}
DESSERTS = {"crème brûlée": ["a burnt sugar crust", "a shallow dish"], "apple pie": ["a lattice top"]}


def shipped_file(name):
    return json.loads((SHIPPED_FOLDER / f"{name}.json").read_bytes())


def saved(folder, text, encoding="utf-8"):
    path = folder / "mine.json"
    path.write_bytes(text.encode(encoding))
    return path


def test_descriptions_follow_the_class_order_and_spare_entries_are_ignored():
    source = {"cat": ["whiskers", "fur"], "dog": "a wet nose", "eel": [], "fox": ["red fur"]}
    assert class_descriptions(source, ["eel", "dog", "cat"]) == ((), ("a wet nose",), ("whiskers", "fur"))


@pytest.mark.parametrize(
    "spelling", ["CRÈME BRÛLÉE", "crème_brûlée", " crème \u00a0brûlée\t", unicodedata.normalize("NFD", "crème brûlée")]
)
def test_names_match_however_they_are_typed(spelling):
    assert class_descriptions({spelling: "a crust"}, ["crème brûlée"]) == (("a crust",),)
    assert class_descriptions({"crème brûlée": "a crust"}, [spelling]) == (("a crust",),)


@pytest.mark.parametrize(
    ("key", "name"),
    [
        ("industrial buildings or commercial buildings", "Industrial Buildings"),
        ("houses or homes or flats", "homes"),
        ("FA 18", "F/A-18"),
        ("F-16A_B", "F-16A/B"),
        ("737\u2013200", "737-200"),
        ("seahorse", "sea_horse"),
        ("pink-yellow dahlia?", "pink yellow dahlia"),
        ("colts foot", "colt\u2019s foot"),
        ("creme brulee", "crème brûlée"),
        ("Ram CV Cargo Van Minivan 2012", "2012 Ram C/V Cargo Van Minivan"),
        ("Chrysler Town & Country (2012)", "2012 Chrysler Town and Country"),
    ],
)
def test_a_key_in_another_spelling_is_found(key, name):
    assert class_descriptions({"cat": "fur", key: "right"}, [name, "cat"]) == (("right",), ("fur",))


@pytest.mark.parametrize(
    ("key", "name"),
    [
        ("Leopards", "leopard"),
        ("butterfly", "butterflies"),
        ("post boxes", "postbox"),
        ("terrier, Yorkshire", "yorkshire terrier"),
        ("lake or sea or pond", "sea or lake"),
    ],
)
def test_a_key_that_is_only_likely_is_taken_with_a_warning(key, name):
    with pytest.warns(UserWarning, match=f"Taking {key.lower()!r} for {name!r}"):
        assert class_descriptions({"cat": "fur", key: "right"}, [name, "cat"]) == (("right",), ("fur",))


@pytest.mark.parametrize(
    ("key", "name"),
    [
        ("C", "C++"),
        ("A", "A-"),
        ("1", "-1"),
        ("15 mm", "1.5 mm"),
        ("Audi TT", "Audi TTS"),
        ("Audi S4 Sedan 2007", "2012 Audi S4 Sedan"),
        ("737-300", "737-200"),
        ("bull terrier", "terrier"),
        ("がき", "かき"),
        ("?", "!"),
    ],
)
def test_the_key_of_something_else_is_not_taken(key, name):
    with pytest.raises(InputError, match="no entry for 1 of 1"):
        class_descriptions({key: "wrong"}, [name])


def test_an_entry_serves_one_class_and_the_closest_spelling_wins():
    source = {"glasses.": "lenses", "glass.": "a rim", "house-dog": "fur", "dog-house": "a roof"}
    found = class_descriptions(source, ["glass", "glasses", "dog house", "house dog"])
    assert found == (("a rim",), ("lenses",), ("a roof",), ("fur",))
    with pytest.raises(InputError, match="no entry for 1 of 2 classes: 'glasses'"):
        class_descriptions({"glass": "a rim"}, ["glasses", "glass"])


@pytest.mark.parametrize(
    ("keys", "names", "doubt"),
    [
        (["sea or lake"], ["Sea", "Lake"], "'Sea' fits 'sea or lake'; 'Lake' fits 'sea or lake'"),
        (["sea", "sea or lake"], ["Sea", "Lake"], "'Lake' fits 'sea or lake'"),
        (["sea or lake", "lake or pond"], ["Lake"], "'Lake' fits 'lake or pond' and 'sea or lake'"),
        (["FA-18", "F/A 18"], ["F/A-18"], "'F/A-18' fits 'f/a 18' and 'fa-18'"),
    ],
)
def test_an_unclear_pairing_is_refused(keys, names, doubt):
    with pytest.raises(InputError, match=f"which entry is for which class: {doubt}\\."):
        class_descriptions({key: key for key in keys}, names)


@pytest.mark.parametrize(
    ("name", "respell"),
    [
        ("cars", lambda name: f"{name[5:]} {name[:4]}"),
        ("cars", lambda name: re.sub(r"\W", "_", f"{name[5:]} {name[:4]}").lower()),
        ("aircraft", lambda name: name.replace("/", "").replace("-", " ")),
        ("aircraft", lambda name: re.sub("[/ ]", "-", name)),
    ],
)
def test_every_car_and_aircraft_is_found_in_another_spelling(name, respell):
    names = list(shipped_file(name)["descriptions"])
    source = {respell(name): name for name in reversed(names)}
    assert class_descriptions(source, names) == tuple((name,) for name in names)


@pytest.mark.parametrize(
    ("file", "split"),
    [
        ("caltech101", "Caltech101"),
        ("dtd", "DescribableTextures"),
        ("eurosat", "EuroSAT"),
        ("oxford_flowers", "OxfordFlowers"),
        ("oxford_pets", "OxfordPets"),
    ],
)
def test_pcb_s_files_load_as_published(shared_descriptions, shared_splits, file, split):
    path = shared_descriptions / f"descriptors_{file}.json"
    names = sorted({row[2] for row in json.loads((shared_splits / f"split_zhou_{split}.json").read_bytes())["train"]})
    published = {key.lower().replace("_", " "): tuple(texts) for key, texts in json.loads(path.read_bytes()).items()}
    published |= {key.partition(" or ")[0]: texts for key, texts in published.items() if "buildings or" in key}
    assert class_descriptions(path, names) == tuple(published[name.lower().replace("_", " ")] for name in names)


def test_blank_descriptions_and_an_entry_given_twice_do_no_harm(tmp_path):
    path = saved(tmp_path, '{"cat": ["", "fur", " "], "dog": "paws", "eel": [""], "Dog": "paws"}')
    assert class_descriptions(path, ["cat", "dog", "eel"]) == (("fur",), ("paws",), ())


def test_classes_of_one_name_share_an_entry():
    assert class_descriptions({"crane": "is tall"}, ["crane", "crane"]) == (("is tall",), ("is tall",))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, encoding, newline):
    path = saved(tmp_path, json.dumps(DESSERTS, indent=2, ensure_ascii=False).replace("\n", newline), encoding)
    assert class_descriptions(str(path), list(DESSERTS)) == tuple(map(tuple, DESSERTS.values()))


def test_a_path_wins_over_a_shipped_set_of_the_same_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("demo").write_text('{"bag": "my own words"}')
    assert class_descriptions(Path("demo"), ["bag"]) == (("my own words",),)
    assert class_descriptions("demo", ["bag"]) == (tuple(shipped_file("demo")["descriptions"]["bag"]),)


def test_an_edited_copy_of_a_shipped_file_is_read(tmp_path):
    content = shipped_file("demo")
    content["descriptions"]["bag"] = ["my own words"]
    assert class_descriptions(saved(tmp_path, json.dumps(content)), ["bag"]) == (("my own words",),)


def test_missing_classes_are_listed_with_near_misses():
    with pytest.raises(InputError, match=re.escape("2 of 3 classes: 'Leopard' (nearest entry: 'leopart'), 'cart'.")):
        class_descriptions({"leopart": "spots", "cat": "fur"}, ["Leopard", "cat", "cart"])


def test_a_long_list_of_missing_classes_is_cut_short():
    with pytest.raises(InputError, match=r"1000 of 1000 classes: .*'class 19', and 980 more"):
        class_descriptions({}, [f"class {index}" for index in range(1000)])


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "not valid JSON: it is empty"),
        ('```json\n{"cat": "fur"}\n```', "not valid JSON.*line 1.*```json"),
        ('{"cat": ["fur",\n]}', "not valid JSON.*comma"),
        ('{"cat": ["fur"]\n"dog": []}', "not valid JSON.*line 2"),
        ("[" * 100_000, "nested too deeply"),
        ('[["fur"]]', "must hold an object"),
        ('{"cat": null}', "None for 'cat'"),
        ('{"cat": ["fur", 3]}', r"\['fur', 3\] for 'cat'"),
        ('{"cat": {"coat": "fur"}}', "a string or a list of strings"),
        ('{"cat": "fur", "cat": "paws"}', "two entries for one class: 'cat' and 'cat'"),
        ('{"cat": "fur", "Cat_": "paws"}', "two entries for one class: 'cat' and 'Cat_'"),
        ('{"format_version": 2, "descriptions": {"cat": "fur"}}', "format version 2"),
    ],
    ids=lambda value: value[:30],
)
def test_a_wrong_file_is_refused_with_its_name_and_the_cause(tmp_path, text, cause):
    with pytest.raises(InputError, match=rf"mine\.json.*{cause}"):
        class_descriptions(saved(tmp_path, text), ["cat"])


def test_a_big_endian_file_is_read(tmp_path):
    path = saved(tmp_path, "\ufeff" + json.dumps(DESSERTS, ensure_ascii=False), "utf-16-be")
    assert class_descriptions(path, list(DESSERTS)) == tuple(map(tuple, DESSERTS.values()))


def test_a_file_in_a_legacy_encoding_is_read_with_a_warning(tmp_path):
    path = saved(tmp_path, json.dumps(DESSERTS, ensure_ascii=False), "cp1252")
    with pytest.warns(UserWarning, match=r"mine\.json is not UTF-8.*brûlée.*save it as UTF-8"):
        assert class_descriptions(path, list(DESSERTS)) == tuple(map(tuple, DESSERTS.values()))


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("eurosta", "Did you mean 'eurosat'"),
        ("absent.json", r"Cannot read absent\.json: No such"),
        (SHIPPED_FOLDER, "Cannot read .*described"),
        (["fur"], "must be 'builtin'"),
        ({0: "fur"}, "class names as keys, not 0"),
        ({"gizmo": "cogs", "GIZMO": "springs"}, "two entries for one class"),
        ("builtin", "No shipped description set .* covers any of these classes: 'gizmo'"),
    ],
)
def test_a_wrong_source_is_refused_with_the_cause(source, cause):
    with pytest.raises(InputError, match=cause):
        class_descriptions(source, ["gizmo"])


def test_builtin_reports_what_the_closest_set_lacks():
    with pytest.raises(InputError, match="'eurosat' has no entry for 2 of 4 classes: 'bag', 'Glacier'"):
        class_descriptions("builtin", ["Forest", "River", "bag", "Glacier"])


@pytest.mark.parametrize(
    ("description", "expected"),
    [
        ("long whiskers", "cat, which has long whiskers"),
        ("A long  tail. ", "cat, which has a long tail"),
        ("V-shaped ears", "cat, which has V-shaped ears"),
        ("V8 power", "cat, which has V8 power"),
        ("striped fur on the back", "cat, which has striped fur on the back"),
        ("red on the nose", "cat, which has red on the nose"),
        ("a small, furry animal with whiskers", "cat, which is a small, furry animal with whiskers"),
        ("a type of pet", "cat, which is a type of pet"),
        ("covered in fur", "cat, which is covered in fur"),
        ("often found on sofas", "cat, which is often found on sofas"),
        ("in a basket", "cat, which is in a basket"),
        ("is black", "cat, which is black"),
        ("Has claws.", "cat, which has claws"),
        ("usually has stripes", "cat, which usually has stripes"),
        ("It purrs.", "cat, which purrs"),
        ("which looks sleepy", "cat, which looks sleepy"),
        ("island markings", "cat, which has island markings"),
        ("", "cat"),
    ],
)
def test_described_name(description, expected):
    assert described_name("cat", description) == expected


@pytest.mark.parametrize(
    ("description", "expected"),
    [("Has claws", "cat, which is/has Has claws"), ("fur, etc.", "cat, which is/has fur, etc."), ("", "cat")],
)
def test_the_literal_join_leaves_a_description_as_written(description, expected):
    assert described_name("cat", description, "literal") == expected


def test_the_shipped_sets():
    assert shipped_sets() == tuple(CLASS_COUNTS)


@pytest.mark.parametrize(("name", "n_classes"), CLASS_COUNTS.items())
def test_a_shipped_set_has_five_short_descriptions_for_each_class(name, n_classes):
    content = shipped_file(name)
    described = class_descriptions("builtin", list(content["descriptions"]))
    assert content["provenance"].startswith("Model-written")
    assert described == tuple(map(tuple, content["descriptions"].values()))
    assert len({frozenset(texts) for texts in described}) == n_classes
    assert {len(set(texts)) for texts in described} == {5}
    assert [text for texts in described for text in texts if not 3 <= len(text.split()) <= 10] == []


@pytest.mark.parametrize(("name", "split_file"), SPLIT_FILES.items())
def test_a_shipped_set_has_the_published_split_s_names(shared_splits, name, split_file):
    rows = json.loads((shared_splits / split_file).read_bytes())["train"]
    names = {label: class_name for _, label, class_name in rows}
    assert list(shipped_file(name)["descriptions"]) == [names[label] for label in sorted(names)]


def test_the_flowers_have_torchvision_s_names():
    # torchvision spells one of them "pink-yellow dahlia?"; CoOp's split has no question mark.
    assert list(shipped_file("flowers102")["descriptions"]) == [name.rstrip("?") for name in Flowers102.classes]


def test_builtin_knows_the_clip_demo():
    env = gym.make("APL-DemoCLIP-v0", learner="residual").unwrapped
    assert env.bank.backbone == "ViT-B-32:openai"
    described = shipped_file("demo")["descriptions"]
    assert class_descriptions("builtin", env.bank.class_names) == tuple(
        tuple(described[name]) for name in env.bank.class_names
    )
