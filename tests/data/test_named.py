import json
import shutil
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from data import trees
from torchvision import datasets

from apl_gym.bank.build import open_bank
from apl_gym.bank.npz import save_bank
from apl_gym.config.env_settings import BankSettings
from apl_gym.data.formats import find_data
from apl_gym.data.layouts import read_split_file
from apl_gym.errors import InputError

OURS = "by content (not the published one)"
EXPECTED = {
    "dtd": (("banded", "polka-dotted", "woven"), (30,), OURS),
    "pets": (("abyssinian", "american bulldog", "bengal"), (30, 9), OURS),
    "eurosat": (("Annual Crop Land", "Forest", "Sea or Lake"), (30,), OURS),
    "flowers102": (("pink primrose", "hard-leaved pocket orchid", "canterbury bells", "sweet pea"), (30,), OURS),
    "caltech101": (("face", "leopard", "airplane", "ceiling fan"), (40,), OURS),
    "cars": (("2000 AM General Hummer SUV", "2012 Acura RL Sedan", "2008 Acura TL Type-S"), (30, 9), OURS),
    "aircraft": (("707-320", "F/A-18", "Cessna 172"), (15, 6, 9), "published"),
    "imagenet": (("tench", "goldfish", "toilet paper"), (15, 6), "published"),
}
IDS = ("DTD", "Pets", "EuroSAT", "Flowers102", "Caltech101", "Cars", "Aircraft", "ImageNet")


@pytest.fixture(scope="module")
def roots(tmp_path_factory):
    roots = {layout: tmp_path_factory.mktemp(layout) for layout in ("coop", "torchvision")}
    for layout, root in roots.items():
        for name in EXPECTED:
            trees.named_set(root, name, layout)
    return roots


def find(name, root, download=False):
    return find_data(name, root, download=download)


def labels_by_file(source):
    return {
        source.root / name: label
        for images in source.listed.values()
        for name, label in zip(images.names, images.labels, strict=True)
    }


@pytest.mark.parametrize("name", EXPECTED)
def test_both_layouts_give_the_same_classes_and_split(name, roots):
    class_names, sizes, split = EXPECTED[name]
    source = find(name.upper(), roots["coop"])
    assert (source.name, source.class_names[:4], source.split) == (name, class_names, split)
    assert tuple(map(len, source.listed.values())) == sizes
    parts = trees.parts(source)
    assert (len(parts), sum(map(len, parts.values()))) == (2 if name == "imagenet" else 3, sum(sizes))
    assert sum(file.is_file() for file in labels_by_file(source)) == sum(sizes)
    assert any("not the published one" in note for note in source.notes) == (split == OURS)
    assert trees.labelled(find(name, roots["torchvision"])) == trees.labelled(source)


@pytest.mark.parametrize(
    ("name", "listed"),
    [
        ("dtd", lambda root: zip((d := datasets.DTD(root))._image_files, d._labels, strict=True)),
        ("pets", lambda root: zip((d := datasets.OxfordIIITPet(root))._images, d._labels, strict=True)),
        ("eurosat", lambda root: datasets.EuroSAT(root).samples),
        ("flowers102", lambda root: zip((d := datasets.Flowers102(root))._image_files, d._labels, strict=True)),
        ("cars", lambda root: datasets.StanfordCars(root)._samples + datasets.StanfordCars(root, "test")._samples),
        ("aircraft", lambda root: zip((d := datasets.FGVCAircraft(root, "val"))._image_files, d._labels, strict=True)),
        ("imagenet", lambda root: datasets.ImageNet(root).samples + datasets.ImageNet(root, "val").samples),
    ],
)
def test_every_image_has_the_label_that_torchvision_gives_it(name, listed, roots, monkeypatch):
    root = roots["torchvision"]
    monkeypatch.setattr(datasets.flowers102, "check_integrity", lambda *_: True)
    torch.save(({synset: (synset,) for synset in trees.SYNSETS}, []), root / "meta.bin")
    theirs = {Path(file): label for file, label in listed(root)}
    assert len(theirs) >= 6
    assert theirs.items() <= labels_by_file(find(name, root)).items()


def test_caltech_keeps_torchvisions_order_without_the_easy_faces(roots):
    theirs = [name for name in datasets.Caltech101(roots["torchvision"]).categories if name != "Faces_easy"]
    ours = labels_by_file(find("caltech101", roots["torchvision"]))
    assert {(file.parent.name, label) for file, label in ours.items()} == {(n, i) for i, n in enumerate(theirs)}


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("layout", ["coop", "torchvision"])
@pytest.mark.parametrize("name", IDS)
def test_every_id_plays_an_episode(name, layout, roots, tiny_clip):
    env = gym.make(
        f"APL-{name}-v0",
        data_root=roots[layout],
        backbone=tiny_clip,
        learner="residual",
        views=2,
        query_size=2,
        rounds=3,
    )
    observation, info = env.reset(seed=0)
    assert len(observation["indices"]) == len(trees.parts(find(name, roots[layout]))["pool"])
    for _ in range(3):
        observation, _, terminated, _, info = env.step(np.ones(len(observation["indices"]), np.float32))
    assert terminated
    assert info["labels_used"] == 6


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("learner", ["coop", "residual"])
@pytest.mark.parametrize("data", ["zoo", "zoo/table.csv", "zoo.npz"])
def test_the_custom_id_plays_with_a_lone_image_and_an_overlong_class_name(data, learner, tmp_path, tiny_clip):
    long_name = "x " * 100 + "y"
    folder = trees.class_folders(trees.class_folders(tmp_path / "zoo", ["cat"]), [long_name], count=1)
    trees.write_lines(folder / "table.csv", ["path,label", *(f"{f},{f.parent.name}" for f in folder.glob("*/*"))])
    save_bank(open_bank(BankSettings(data=folder, backbone=tiny_clip)), tmp_path / "zoo.npz")
    env = gym.make("APL-Custom-v0", data=tmp_path / data, backbone=tiny_clip, learner=learner)
    assert env.unwrapped.bank.class_names == ("cat", long_name)
    observation, _ = env.reset(seed=0)
    for _ in range(3):
        observation, _, terminated, _, _ = env.step(np.ones(len(observation["indices"]), np.float32))
    assert terminated
    assert sorted(observation["labels"]) == env.unwrapped.bank.pool_labels.tolist() == [0, 0, 0, 0, 1]


@pytest.mark.parametrize("place", ["dtd", "dtd/dtd", ""])
def test_a_split_file_is_used_exactly(tmp_path, place):
    trees.named_set(tmp_path, "dtd", "torchvision")
    trees.write_split_file(
        tmp_path / place / "split_zhou_DescribableTextures.json",
        train=[["woven/7.jpg", 0, "woven_cloth"], ["banded/1.jpg", 1, "banded"], ["woven/2.jpg", 0, "woven_cloth"]],
        val=[["banded/0.jpg", 1, "banded"]],
        test=[["woven/0.jpg", 0, "woven_cloth"]],
    )
    source = find("dtd", tmp_path)
    assert (source.split, source.class_names) == ("published", ("woven cloth", "banded"))
    assert trees.labelled(source) == {
        "pool": [("woven/7.jpg", "woven cloth"), ("banded/1.jpg", "banded"), ("woven/2.jpg", "woven cloth")],
        "val": [("banded/0.jpg", "banded")],
        "test": [("woven/0.jpg", "woven cloth")],
    }


def split_with(*train):
    return json.dumps({"train": [["a.jpg", 0, "x"], *train], "val": [], "test": []})


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "is not valid JSON"),
        ('{"train": [],\n}', "is not valid JSON.*line"),
        ("[]", "must hold 'train', 'val' and 'test'"),
        ('{"train": [], "test": []}', r"\['val'\]: Field required"),
        (split_with(["b.jpg", 1]), r"\['train'\]\[1\]"),
        (split_with(["b.jpg", 1.5, "y"]), r"\['train'\]\[1\]\[1\].*integer"),
        (split_with(["b.jpg", 2, "y"]), "has no label 1"),
        (split_with(["b.jpg", 1, " "]), "b.jpg no class name"),
        (split_with(["b.jpg", 0, "y"]), "calls label 0 'x', but 'y' for b.jpg"),
    ],
)
def test_a_broken_split_file_is_named_and_never_replaced_by_our_own_split(tmp_path, text, message):
    trees.named_set(tmp_path, "eurosat")
    (tmp_path / "eurosat/split_zhou_EuroSAT.json").write_text(text)
    with pytest.raises(InputError, match=rf"split_zhou_EuroSAT\.json.*{message}"):
        find("eurosat", tmp_path)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_split_file_as_people_save_it_reads_like_the_clean_one(tmp_path, encoding):
    parts = {"train": [["a\\1.jpg", "1", " sea\xa0lion"], ["2.jpg", 0.0, "café"]], "val": [["3.jpg", 1, "sea_lion"]]}
    (tmp_path / "split.json").write_text(json.dumps(parts | {"test": []}, ensure_ascii=False), encoding=encoding)
    class_names, parts, _ = read_split_file(tmp_path / "split.json")
    assert class_names == ["café", "sea lion"]
    assert (parts["pool"].names, parts["pool"].labels.tolist()) == (["a/1.jpg", "2.jpg"], [1, 0])


def test_class_names_without_a_split_file_are_the_published_ones(shared_data, shared_splits, roots, tmp_path):
    (tmp_path / "eurosat").mkdir()
    (tmp_path / "eurosat/2750").symlink_to(shared_data / "eurosat/2750")
    for name, root, file in (
        ("dtd", shared_data, "DescribableTextures"),
        ("eurosat", tmp_path, "EuroSAT"),
        ("flowers102", roots["coop"], "OxfordFlowers"),
    ):
        source = find(name, root)
        published = {
            label: c for _, label, c in json.loads((shared_splits / f"split_zhou_{file}.json").read_text())["test"]
        }
        assert (source.split, dict(enumerate(source.class_names))) == (OURS, published)


def test_imagenet_takes_coops_class_names_and_wants_a_sorted_val(tmp_path):
    trees.named_set(tmp_path, "imagenet")
    trees.write_lines(tmp_path / "imagenet/classnames.txt", [f"{s} thing {n}" for n, s in enumerate(trees.SYNSETS)])
    assert find("imagenet", tmp_path).class_names == ("thing 0", "thing 1", "thing 2")
    shutil.rmtree(tmp_path / "imagenet/images/val")
    trees.write_images(tmp_path / "imagenet/images/val", ["ILSVRC2012_val_00000001.JPEG"])
    with pytest.raises(InputError, match="needs a folder for each class"):
        find("imagenet", tmp_path)


def test_the_root_comes_from_the_environment_or_may_be_the_sets_own_folder(roots, monkeypatch):
    images = roots["coop"] / "oxford_pets/images"
    assert find("pets", roots["coop"] / "oxford_pets").root == images
    monkeypatch.setenv("APL_DATA", str(roots["coop"]))
    assert find("pets", None).root == images


@pytest.mark.parametrize(("name", "file"), [("pets", "annotations/test.txt"), ("flowers102", "imagelabels.mat")])
def test_a_missing_or_damaged_list_is_reported(tmp_path, name, file):
    path = trees.named_set(tmp_path, name) / trees.LAYOUTS[name][1] / file
    path.write_text("oops")
    with pytest.raises(InputError, match=f"is not as {name} needs it"):
        find(name, tmp_path)
    path.unlink()
    with pytest.raises(InputError, match=f"incomplete.*{path.name}"):
        find(name, tmp_path)


@pytest.mark.parametrize(("name", "hint"), [("cars", r"cars_train/.*stanford_cars"), ("imagenet", r"train/.*imagenet")])
def test_sets_that_cannot_be_downloaded_say_what_to_put_where(tmp_path, name, hint):
    with pytest.raises(InputError, match=hint):
        find(name, tmp_path, download=True)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (None, "Say which data"),
        (5, "not 5"),
        ("flowers", "Did you mean 'flowers102'"),
        ("no/such/folder", "There is no file or folder"),
        (__file__, "is not a folder of images"),
    ],
)
def test_data_that_is_nothing_known_gets_a_clear_error(data, message):
    with pytest.raises(InputError, match=message):
        find(data, None)
