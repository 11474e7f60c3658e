"""Archives, parquet, other programs' tables and deep images, from labelling to prediction."""

import io
import json
import shutil

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import tifffile
from labelling.colours import swatch, truth
from PIL import Image

from apl_app.page.pictures import FULL_SIDE, image_response
from apl_gym.bank.build import open_bank
from apl_gym.bank.npz import save_bank
from apl_gym.config.env_settings import BankSettings
from apl_gym.errors import InputError
from apl_gym.learners.classifier import Classifier


def as_parquet(photos):
    files = sorted(photos.glob("*.png"))
    cells = [{"bytes": file.read_bytes(), "path": file.name} for file in files]
    table = pa.table({"image": cells, "colour": [truth(file.name) for file in files]})
    pq.write_table(table, photos.with_suffix(".parquet"))
    return photos.with_suffix(".parquet")


def as_zip(photos):
    shutil.make_archive(photos, "zip", photos.parent, photos.name)
    return photos.with_suffix(".zip")


@pytest.mark.parametrize("pack", [as_zip, as_parquet])
def test_packed_images_are_labelled_and_their_answers_outlast_the_cache(start, photos, tmp_path, pack):
    labeller = start(data=(file := pack(photos)))
    labeller.tell("red-0.png", "red")
    assert labeller.database.file == tmp_path / f"{file.name}.apl-labels.sqlite"
    shutil.rmtree(tmp_path / "cache")
    labeller = start(None, data=file)
    assert labeller.labels() == {"red-0.png": "red"}
    predicted = {each.path: each.label for each in labeller.classifier().predict(file)}
    assert predicted == {str(file / each.name): truth(each.name) for each in photos.iterdir()}


def test_labels_are_imported_from_parquet_and_from_an_archive_of_class_folders(start, photos, tmp_path):
    assert start(None, labels=as_parquet(photos)).labels() == {name: truth(name) for name in start().collection.ids}
    for colour in ("red", "blue"):
        (tmp_path / "sorted" / colour).mkdir(parents=True)
        shutil.copy(photos / f"{colour}-1.png", tmp_path / "sorted" / colour / "renamed.png")
    labeller = start(store=tmp_path / "b.sqlite", labels=as_zip(tmp_path / "sorted"))
    assert labeller.labels() == {"red-1.png": "red", "blue-1.png": "blue"}


def test_a_choice_of_column_is_for_one_import(start, tmp_path):
    (table := tmp_path / "a.csv").write_text("image,mine,theirs\n/data/upload/1/0a1b2c3d-red-0.png,red,blue\n")
    with pytest.raises(InputError, match="--label-column"):
        start(labels=table)
    assert start(labels=table, label_column="mine").labels() == {"red-0.png": "red"}
    (table := tmp_path / "a.json").write_text(json.dumps([{"id": "blue-0", "a": "blue", "b": "red"}]))
    assert start().import_labels(table, label_column=2) == 1
    (table := tmp_path / "b.csv").write_text("green-0.png,green\n")
    assert list(start(labels=table).labels().values()) == ["blue", "green", "red"]


def test_a_table_may_list_the_images_to_label_and_to_classify(start, photos, tmp_path):
    (table := tmp_path / "some.csv").write_text("a,b\nred-0.png,blue-0.png\nred-1.png,blue-1.png\n")
    start(data=table, path_column="b")
    labeller = start(None, data=table)
    assert list(labeller.collection.ids) == ["photos/blue-0.png", "photos/blue-1.png"]
    predicted = labeller.classifier().predict(table, path_column="a")
    assert [each.path for each in predicted] == [str(photos / f"red-{number}.png") for number in (0, 1)]


@pytest.fixture
def deep(photos, tmp_path):
    """The photos in 12 bits, and a dark one that alone would be taken for 10 bits."""
    Image.fromarray(np.asarray(swatch("red", 99)) // 5).save(photos / "red-dark.png")
    for file in photos.glob("*.png"):
        (folder := tmp_path / "deep" / truth(file.name)).mkdir(parents=True, exist_ok=True)
        tifffile.imwrite(folder / f"{file.stem}.tif", np.asarray(Image.open(file), "u2") * 16, photometric="rgb")
    return tmp_path / "deep"


@pytest.mark.parametrize("source", ["folder", "embedding file"])
def test_a_classifier_keeps_its_sets_scale_for_a_single_image(start, photos, deep, tmp_path, source):
    if source == "embedding file":
        save_bank(open_bank(BankSettings(data=deep, views=0)), tmp_path / "deep.npz")
    start(data=deep if source == "folder" else tmp_path / "deep.npz").classifier().save(tmp_path / "a.safetensors")
    classifier, dark = Classifier.load(tmp_path / "a.safetensors"), deep / "red/red-dark.tif"
    clean, same = classifier.predict([photos / "red-dark.png", dark])
    assert same.confidence == clean.confidence != classifier.predict(dark, pixel_range=(0, 1023))[0].confidence
    grey = Image.open(photos / "red-dark.png").convert("L")
    clean, same = classifier.predict([grey, Image.fromarray(np.asarray(grey, "u2") * 16)])
    assert same.confidence == clean.confidence


def test_a_project_keeps_its_scale_until_it_is_given_another(start, deep, model):
    before = start(data=deep).embeddings.features()
    tifffile.imwrite(deep / "bright.tif", np.asarray(swatch("red", 98), "u2") * 257, photometric="rgb")
    with pytest.warns(UserWarning, match="stays 0 to 4095 .* call for 0 to 65535"):
        after = start(data=deep).embeddings.features()
    assert model.images == len(after) == len(before) + 1
    start(data=deep, pixel_range="0,65535").embeddings.features()
    assert model.images == 2 * len(after)
    assert start(data=deep).collection.scale.integers == (0, 65535)


def test_the_page_shows_a_deep_image_as_the_model_saw_it(start, photos, deep):
    labeller = start(data=deep, background=True)
    shown = image_response(labeller.collection, labeller.find("red/red-dark.tif"), FULL_SIDE, by_content=True)
    assert Image.open(io.BytesIO(shown.body)).tobytes() == Image.open(photos / "red-dark.png").tobytes()
