import json
import unicodedata

import pytest
from data.trees import class_folders, labelled, parts, write_images, write_lines

from apl_gym.data import formats
from apl_gym.data.formats import DataFormat, find_data, has_suffix
from apl_gym.data.image_folders import read_folder
from apl_gym.data.source import make_source
from apl_gym.errors import InputError


def sizes(source):
    return {part: len(images) for part, images in parts(source).items()}


def test_class_folders_get_our_own_split_in_every_class(tmp_path):
    source = read_folder(class_folders(tmp_path / "zoo", ("Sea_lion", "cat")))
    assert (source.name, source.class_names, source.split) == ("zoo", ("cat", "Sea lion"), "by content")
    assert [set(parts(source)[part].labels) for part in ("pool", "test")] == [{0, 1}, {0, 1}]
    assert len({name for pairs in labelled(source).values() for name, _ in pairs}) == 20


def test_given_parts_are_kept_whatever_they_are_called(tmp_path):
    for part, classes, count in (("Training", ("cat", "dog"), 3), ("valid", ("dog",), 1), ("TEST", ("Cat", "dog"), 2)):
        class_folders(tmp_path / part, classes, count)
    source = read_folder(tmp_path)
    assert (source.class_names, source.split) == (("cat", "dog"), "given")
    assert [images.labels.tolist() for images in parts(source).values()] == [[0, 0, 0, 1, 1, 1], [1], [0, 0, 1, 1]]


def test_val_serves_as_the_test_set_when_there_is_none(tmp_path):
    class_folders(tmp_path / "train", count=3)
    class_folders(tmp_path / "val", count=1)
    source = read_folder(tmp_path)
    assert sizes(source) == {"pool": 6, "test": 2}
    assert "validation images serve as the test set" in source.notes[0]


def test_a_test_folder_without_classes_is_reported_and_train_is_split(tmp_path):
    class_folders(tmp_path / "train")
    source = read_folder(write_images(tmp_path, ["test/1.png"]))
    assert (source.split, sum(sizes(source).values())) == ("by content", 20)
    assert "test/1.png" in source.notes[0]


@pytest.mark.parametrize("folders", [("bus", "pool", "train"), ("bus/2020", "train/2020")])
def test_a_class_may_be_called_train(tmp_path, folders):
    assert read_folder(class_folders(tmp_path, folders, 2)).class_names == tuple(f.split("/")[0] for f in folders)


def test_clutter_and_an_outer_folder_change_nothing(tmp_path):
    clean = read_folder(class_folders(tmp_path / "clean"))
    inner = class_folders(tmp_path / "zip/pets")
    for name in (".DS_Store", "cat/._0.png", "cat/Thumbs.db", "cat/notes.txt", "../__MACOSX/pets/cat/._0.png"):
        write_lines(inner / name, ["x"])
    write_images(inner, [".ipynb_checkpoints/1.png", "dog/.ipynb_checkpoints/1-checkpoint.png"])
    (inner / "empty").mkdir()
    (inner / "dog/loop").symlink_to(inner)
    (inner / "dog/self").symlink_to("self")
    source = read_folder(tmp_path / "zip")
    assert labelled(source) == labelled(clean)
    assert source.skipped["not images"] == ["cat/notes.txt"]
    assert source.skipped["folders without images"] == ["empty/"]


def test_file_types_letter_case_and_accents_change_no_listing(tmp_path):
    def stems(folder, form, suffix):
        classes = [unicodedata.normalize(form, name) for name in ("crème brûlée", "éclair")]
        source = read_folder(class_folders(tmp_path / folder, classes, suffix=suffix))
        images = source.listed["pool"]
        return source.class_names, [name.split("/")[1][0] for name in images.names], images.labels.tolist()

    assert stems("a", "NFC", "png") == stems("b", "NFD", "JPG") == stems("c", "NFC", "webp")


def test_train_alone_is_split_and_deeper_folders_get_a_note(tmp_path):
    class_folders(tmp_path / "train", ("cat", "dog/puppies"))
    write_lines(tmp_path / "annotations/train.json", ["{}"])
    source = read_folder(tmp_path)
    assert (source.class_names, source.split) == (("cat", "dog"), "by content")
    assert "dog/puppies/0.png" in source.notes[0]


def test_a_split_file_in_the_folder_is_used_unless_it_is_of_other_images(tmp_path):
    class_folders(tmp_path / "images")
    split = {"train": [["dog/0.png", 0, "hound"]], "val": [], "test": [["cat/1.png", 1, "cat"]]}
    write_lines(tmp_path / "split_zhou_Mine.json", [json.dumps(split)])
    source = find_data(tmp_path, None, download=False)
    assert (source.root, source.split, source.class_names) == (tmp_path / "images", "given", ("hound", "cat"))
    assert [images.names for images in source.listed.values()] == [["dog/0.png"], [], ["cat/1.png"]]
    (tmp_path / "images/dog").rename(tmp_path / "images/fox")
    assert "split_zhou_Mine.json is not used" in find_data(tmp_path, None, download=False).notes[0]


def test_a_linked_class_folder_is_followed(tmp_path):
    class_folders(tmp_path / "elsewhere", ["owl"])
    (class_folders(tmp_path / "data") / "owl").symlink_to(tmp_path / "elsewhere/owl")
    assert sum(sizes(read_folder(tmp_path / "data")).values()) == 30


@pytest.mark.parametrize(
    ("names", "message"),
    [
        ([], "has no images"),
        (["a.png", "b.png"], "none in a class's folder"),
        (["train/cat.1.png", "test/1.png"], "none in a class's folder"),
        (["cat/a.png", "cat/b.png"], "At least two classes"),
        (["val/cat/a.png", "test/dog/b.png"], "none for training"),
        (["cat/a.png", "_/b.png"], "blank or not valid text"),
    ],
)
def test_a_folder_that_is_no_data_set_says_why(tmp_path, names, message):
    with pytest.raises(InputError, match=message):
        read_folder(write_images(tmp_path, names))


def test_too_many_classes_are_refused(tmp_path, monkeypatch):
    monkeypatch.setattr("apl_gym.utils.text.MAX_CLASSES", 2)
    with pytest.raises(InputError, match="3 classes; the limit is 2"):
        read_folder(class_folders(tmp_path, "abc", 1))


@pytest.mark.parametrize("names", [("training_set", "test_set"), ("train", "eval"), ("TrainSet", "Validation Set")])
def test_other_common_names_of_parts_are_no_classes(tmp_path, names):
    for part in names:
        class_folders(tmp_path / part, count=2)
    source = read_folder(tmp_path)
    assert (source.class_names, sizes(source)) == (("cat", "dog"), {"pool": 4, "test": 4})


def test_two_levels_that_could_both_be_the_classes_are_refused(tmp_path):
    for camera in ("north", "south"):
        class_folders(tmp_path / camera, count=2)
    with pytest.raises(InputError, match="north/, south/ holds the folders cat, dog"):
        read_folder(tmp_path)


def test_a_lone_folder_and_a_class_without_images_are_named(tmp_path):
    write_images(tmp_path, ["preview.png"])
    write_lines(class_folders(tmp_path / "images") / "owl/1.raw", ["?"])
    with pytest.raises(InputError, match=r"only folder with images .* is 'images'"):
        read_folder(tmp_path)
    assert "left out: owl/" in read_folder(tmp_path / "images").notes[0]


def test_a_folder_that_a_sets_name_hides_gets_a_warning(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    class_folders(tmp_path / "demo")
    with pytest.warns(UserWarning, match=r"write \./demo"):
        find_data("demo", None, download=False)
    assert find_data("./demo", None, download=False).class_names == ("cat", "dog")


def test_a_new_format_is_a_reader_and_a_line(tmp_path, monkeypatch):
    def read_pairs(path, *_):
        return make_source(path, path.parent, {"pool": [line.split() for line in path.read_text().splitlines()]}, {})

    pairs = DataFormat("a list (.pairs)", has_suffix(".pairs"), read_pairs)
    monkeypatch.setattr(formats, "FORMATS", (*formats.FORMATS, pairs))
    (tmp_path / "zoo.PAIRS").write_text("a.png dog\nb.png cat")
    assert find_data(tmp_path / "zoo.PAIRS", None, download=False).class_names == ("cat", "dog")
    (tmp_path / "zoo.other").touch()
    with pytest.raises(InputError, match=r"an embedding file \(.npz\) or a list \(.pairs\)"):
        find_data(tmp_path / "zoo.other", None, download=False)
