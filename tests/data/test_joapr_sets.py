"""SUN397, UCF101 and Food-101N, on made-up trees."""

import json
import shutil
from collections import Counter

import gymnasium as gym
import numpy as np
import pytest
from data import trees
from torchvision import datasets
from typer.testing import CliRunner

from apl_app.cli import app
from apl_bench.experiment import Experiment
from apl_bench.runner.session import run_experiment
from apl_gym.bank.scan import scan_images
from apl_gym.config.env_settings import BankSettings
from apl_gym.data.formats import find_data
from apl_gym.data.named import NAMED_SETS
from apl_gym.errors import InputError

SCENES = ("/a/abbey", "/a/apartment_building/outdoor", "/c/car_interior/backseat")
# CoOp's folder, the videos' folder, and the name in a video's own name.
ACTIONS = (
    ("Hammering", "Hammering", "Hammering"),
    ("Hammer_Throw", "HammerThrow", "HammerThrow"),
    ("Handstand_Pushups", "HandstandPushups", "HandStandPushups"),
)
DISHES = ("apple_pie", "baklava", "waffles")
FRAMES, UCF_LISTS = "ucf101/UCF-101-midframes", "ucf101/ucfTrainTestlist"
LISTS = {
    "sun397": ("sun397/ClassName.txt", "sun397/Training_01.txt", "sun397/Testing_01.txt"),
    "ucf101": (f"{UCF_LISTS}/trainlist01.txt", f"{UCF_LISTS}/testlist01.txt"),
    "food101n": ("food-101/meta/test.txt",),
}


def sun397(root):
    for file, numbers in (("Training_01", range(6)), ("Testing_01", range(6, 8))):
        names = [f"{scene}/sun_{number}.jpg" for scene in SCENES for number in numbers]
        trees.write_lines(root / f"sun397/{file}.txt", names)
        trees.write_images(root / "sun397/SUN397", [name[1:] for name in names])
    for folder in ("sun397", "sun397/SUN397"):
        trees.write_lines(root / folder / "ClassName.txt", SCENES)
    for number, kind in enumerate(("GIF", "PNG", "BMP")):  # as some of the real set's files are
        trees.picture(kind).save(root / f"sun397/SUN397/a/abbey/sun_{number}.jpg", kind)


def ucf101(root):
    for file, groups in (("trainlist01", range(8, 13)), ("testlist01", [7])):
        lines = []
        for label, (coop, folder, spelling) in enumerate(ACTIONS, 1):
            clips = [f"v_{spelling}_g{group:02d}_c0{clip}" for group in groups for clip in (1, 2)]
            trees.write_images(root / FRAMES, [f"{coop}/{clip}.jpg" for clip in clips])
            lines += [f"{folder}/{clip}.avi" + f" {label}" * (file == "trainlist01") for clip in clips]
        trees.write_lines(root / UCF_LISTS / f"{file}.txt", lines)


def food101n(root):
    trees.class_folders(root / "food-101N/images", DISHES, 20, "jpg")
    tested = {dish: [f"{dish}/{number}" for number in (100, 101)] for dish in reversed(DISHES)}
    names = [name for names in tested.values() for name in names]
    trees.write_images(root / "food-101/images", [f"{name}.jpg" for name in (*names, "waffles/102")])
    trees.write_lines(root / "food-101/meta/test.txt", names)
    (root / "food-101/meta/test.json").write_text(json.dumps(tested))


BUILDERS = {"sun397": sun397, "ucf101": ucf101, "food101n": food101n}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    """All three sets, which no test may change."""
    root = tmp_path_factory.mktemp("sets")
    for build in BUILDERS.values():
        build(root)
    return root


def find(name, root):
    return find_data(name, root, download=False)


def listed(source):
    """Each part as `{path: class name}`, before anything is drawn."""
    return {
        part: {name: source.class_names[label] for name, label in zip(images.names, images.labels, strict=True)}
        for part, images in source.listed.items()
    }


def as_torchvision_lists(source, part):
    images = source.listed[part]
    return {source.root / name: label for name, label in zip(images.names, images.labels, strict=True)}


def test_every_named_set_has_an_id():
    assert NAMED_SETS.keys() <= {spec.kwargs.get("data") for spec in gym.registry.values()}


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("name", "template"),
    [
        ("SUN397", "a photo of a {}."),
        ("UCF101", "a photo of a person doing {}."),
        ("Food101N", "a photo of {}, a type of food."),
    ],
)
def test_each_id_plays_a_round(name, template, root, tiny_clip):
    env = gym.make(f"APL-{name}-v0", data_root=root, backbone=tiny_clip, learner="residual", views=0)
    observation, _ = env.reset(seed=0)
    assert env.step(np.ones(len(observation["indices"]), np.float32))[-1]["labels_used"] == 3
    bank = env.unwrapped.bank
    assert (bank.name, bank.template, len(bank.test)) == (name.lower(), template, 6)


def test_sun397_takes_the_official_test_set_and_draws_val_from_the_rest(root):
    source = find("sun397", root)
    assert source.class_names == ("abbey", "outdoor apartment building", "backseat car interior")
    assert (source.draw, source.split) == ("val", "by content (not the published one)")
    assert listed(source)["test"] == {
        f"{scene[1:]}/sun_{number}.jpg": name
        for scene, name in zip(SCENES, source.class_names, strict=True)
        for number in (6, 7)
    }
    for own in ("sun397", "sun397/SUN397"):
        assert listed(find("sun397", root / own)) == listed(source)


def test_torchvisions_sun397_has_its_labels_and_our_own_split(root, tmp_path):
    shutil.copytree(root / "sun397/SUN397", tmp_path / "SUN397")
    source, theirs = find("sun397", tmp_path), datasets.SUN397(tmp_path)
    assert as_torchvision_lists(source, "pool") == dict(zip(theirs._image_files, theirs._labels, strict=True))
    assert list(trees.parts(source)) == ["pool", "val", "test"]


@pytest.mark.parametrize(
    ("name", "file", "image"),
    [
        ("sun397", "split_zhou_SUN397.json", "a/abbey/sun_0.jpg"),
        ("ucf101", "split_zhou_UCF101.json", "Hammering/v_Hammering_g08_c01.jpg"),
    ],
)
def test_a_split_file_wins_over_the_official_lists(name, file, image, tmp_path):
    BUILDERS[name](tmp_path)
    trees.write_split_file(tmp_path / name / file, train=[[image, 0, "a_b"]], val=[], test=[[image, 1, "c"]])
    source = find(name, tmp_path)
    assert (source.split, source.class_names, source.draw) == ("published", ("a b", "c"), "nothing")
    assert (source.root / image).is_file()
    assert not any("our own" in note for note in source.notes)


def test_ucf101_keeps_each_group_in_one_part_with_or_without_the_lists(root, tmp_path):
    source = find("ucf101", root)
    assert source.class_names == ("Hammering", "Hammer Throw", "Handstand Pushups")
    assert (source.split, source.draw) == ("by group of clips (not the published one)", "nothing")
    assert "put CoOp's split_zhou_UCF101.json" in source.notes[0]
    assert listed(source) == {
        part: {
            f"{coop}/v_{spelling}_g{group:02d}_c0{clip}.jpg": coop.replace("_", " ")
            for coop, _, spelling in ACTIONS
            for group in groups
            for clip in (1, 2)
        }
        for part, groups in (("pool", range(8, 12)), ("val", [12]), ("test", [7]))
    }
    shutil.copytree(root / FRAMES, tmp_path / "UCF-101-midframes")
    assert listed(find("ucf101", tmp_path)) == listed(source)


def test_ucf101_follows_its_lists_and_finds_frames_in_either_spelling(tmp_path):
    ucf101(tmp_path)
    folder = (tmp_path / FRAMES / "Handstand_Pushups").rename(tmp_path / FRAMES / "HandStandPushups")
    (folder / "v_HandStandPushups_g08_c01.jpg").rename(folder / "v_HandstandPushups_g08_c01.png")
    train, test = (tmp_path / file for file in LISTS["ucf101"])
    train.write_text(train.read_text().replace("_g08", "_g07"))
    test.write_text(test.read_text().replace("_g07", "_g08").replace("HandstandPushups/", "HandStandPushups/"))
    tested = listed(find("ucf101", tmp_path))["test"]
    assert tested["HandStandPushups/v_HandstandPushups_g08_c01.png"] == "Handstand Pushups"


def test_a_missing_frame_is_reported_or_skipped(tmp_path):
    ucf101(tmp_path)
    (tmp_path / FRAMES / "Hammer_Throw/v_HammerThrow_g07_c01.jpg").unlink()
    with pytest.raises(InputError, match=r"Hammer_Throw/v_HammerThrow_g07_c01\.jpg: No such file"):
        scan_images(find("ucf101", tmp_path), BankSettings())
    assert len(scan_images(find("ucf101", tmp_path), BankSettings(skip_unreadable=True)).parts["test"]) == 5


@pytest.mark.parametrize("folder", ["UCF-101", FRAMES])
def test_videos_are_refused_with_what_is_needed(folder, tmp_path):
    trees.write_lines(tmp_path / folder / "Archery/v_Archery_g01_c01.avi", ["RIFF"])
    with pytest.raises(InputError, match="middle frame"):
        find("ucf101", tmp_path)


def test_food101n_draws_from_each_class_and_is_tested_on_food101(root, tmp_path):
    source, theirs = find("food101n", root), datasets.Food101(root, "test")
    assert as_torchvision_lists(source, "test") == dict(zip(theirs._image_files, theirs._labels, strict=True))
    parts = listed(source)
    for part, count in (("pool", 4), ("val", 1)):
        assert Counter(parts[part].values()) == {"apple pie": count, "baklava": count, "waffles": count}
        assert all(name.split("/")[2] == dish.replace(" ", "_") for name, dish in parts[part].items())
    assert not parts["pool"].keys() & parts["val"].keys()
    assert listed(find("food101n", root / "food-101N")) == parts

    (tmp_path / "food-101").symlink_to(root / "food-101")
    images = shutil.copytree(root / "food-101N", tmp_path / "Food-101N_release") / "images"
    shutil.rmtree(images / "apple_pie")
    (images / "waffles").rename(images / "Waffles")
    fewer = listed(find("food101n", tmp_path))
    assert fewer["test"] == {
        f"food-101/images/{dish.lower()}/{number}.jpg": dish for dish in ("baklava", "Waffles") for number in (100, 101)
    }
    drawn = [{name.rpartition("/")[2] for name in each["pool"] if "baklava" in name} for each in (parts, fewer)]
    assert drawn[0] == drawn[1] != {"0.jpg", "1.jpg", "10.jpg", "11.jpg"}


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_runs_on_food101n_record_that_its_labels_are_noisy(root, tiny_clip, tmp_path):
    settings = {"data_root": root, "backbone": tiny_clip, "learner": "residual", "views": 0, "rounds": 1}
    experiment = Experiment(data="food101n", agents="random", seeds=1, overlap_seeds=0, settings=settings)
    first = run_experiment(experiment, tmp_path).results[0]
    assert "noisy" in first.split
    assert any("`wrong_labels` counts only" in caution for caution in first.cautions)


@pytest.mark.parametrize("absent", ["meta/test.txt", "images"])
def test_food101n_without_food101_says_so(absent, tmp_path):
    food101n(tmp_path)
    (tmp_path / "food-101" / absent).rename(tmp_path / "elsewhere")
    with pytest.raises(InputError, match=f"test set of food101n is absent.*{absent}.*Food-101 beside"):
        find("food101n", tmp_path)
    shown = CliRunner().invoke(app, ["data", "--data-root", str(tmp_path)], env={"COLUMNS": "500"}).output
    assert f"its test set needs {tmp_path / 'food-101' / absent}" in shown


@pytest.mark.parametrize("name", LISTS)
def test_lists_are_read_as_windows_saves_them_and_a_broken_one_is_named(name, tmp_path):
    BUILDERS[name](tmp_path)
    expected = listed(find(name, tmp_path))
    for file in (tmp_path / file for file in LISTS[name]):
        lines = file.read_text().replace("/", "\\").splitlines()
        saved = "".join(f"{line} \r\n" for line in (*lines, "", lines[0])).encode("utf-8-sig")
        for content, message in ((b"", f"{file.name} is empty"), (b"\noops", f"Line 2 of .*{file.name} is 'oops'")):
            file.write_bytes(content)
            with pytest.raises(InputError, match=message):
                find(name, tmp_path)
        file.write_bytes(saved)
    source = find(name, tmp_path)
    assert listed(source) == expected
    assert list(map(len, source.listed.values())) == list(map(len, expected.values()))
    file.unlink()
    with pytest.raises(InputError, match=file.name):
        find(name, tmp_path)


@pytest.mark.parametrize(
    ("name", "file", "line", "message"),
    [
        ("sun397", "sun397/Testing_01.txt", "/z/zoo/sun_0.jpg", "z/zoo, which ClassName.txt does not list"),
        ("ucf101", f"{FRAMES}/Hammering/cover.jpg", "", "cover.jpg is not named after a clip"),
        ("ucf101", f"{FRAMES}/Hammering/v_Hammering_g08_c01.png", "", "are of the same clip"),
        ("food101n", "food-101N/images/toast/0.jpg", "", r"not in .*test\.txt: toast"),
        ("food101n", "food-101N/images/apple pie/0.jpg", "", "a second folder.*apple.pie"),
    ],
)
def test_files_that_do_not_fit_the_set_are_named(name, file, line, message, tmp_path):
    BUILDERS[name](tmp_path)
    trees.write_lines(tmp_path / file, [line])
    with pytest.raises(InputError, match=message):
        find(name, tmp_path)
