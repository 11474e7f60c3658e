import json
import multiprocessing
import os
import shutil
import signal
import subprocess
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from data.trees import class_folders, named_set, picture, write_images, write_lines
from PIL import Image

from apl_gym.backbones.loading import load_backbone
from apl_gym.bank import build, memmap, scan, vectors
from apl_gym.bank.cache import BankWriter, cached_banks
from apl_gym.bank.npz import save_bank
from apl_gym.config.env_settings import ViewSettings
from apl_gym.data.formats import DEMO_FILES
from apl_gym.errors import AplError, BackboneError, InputError

needs_fork = pytest.mark.skipif(not hasattr(os, "fork"), reason="the child must inherit the test's backbone")
VECTORS = 20 * 6 + 4


@pytest.fixture
def images(tmp_path):
    class_folders(tmp_path / "images/train")
    return write_images(tmp_path / "images", [f"test/{name}/t{n}.png" for name in ("cat", "dog") for n in range(2)])


@pytest.fixture
def clean(images, model, opened, cache):
    """The bank that an undisturbed run gives. The cache is empty again afterwards."""
    bank = opened(images)
    shutil.rmtree(cache)
    model.images = model.loads = 0
    return bank


def vector_of(file, model):
    with Image.open(file) as image:
        pixels = model.preprocess(image).numpy()
    return pixels / np.linalg.norm(pixels)


def in_a_child(work):
    def run():
        torch.set_num_threads(1)  # OpenMP's threads do not survive a fork.
        work()

    child = multiprocessing.get_context("fork").Process(target=run)
    child.start()
    return child


def test_each_row_holds_its_own_image_label_and_views(images, model, opened):
    bank = opened(images, backbone="some/model")
    np.testing.assert_allclose(bank.pool, [vector_of(images / name, model) for name in bank.pool_names], atol=1e-3)
    np.testing.assert_allclose(bank.test[3], vector_of(images / "test/dog/t1.png", model), atol=1e-3)
    np.testing.assert_array_equal(bank.text, model.encode_text(["a photo of a cat.", "a photo of a dog."]))
    assert [bank.class_names[label] for label in bank.pool_labels] == [name.split("/")[1] for name in bank.pool_names]
    assert (bank.name, bank.split, bank.backbone, bank.logit_scale) == ("images", "given", "some/model", 50)
    assert len(np.unique(bank.pool_views.reshape(100, 48), axis=0)) == 100
    untouched = ViewSettings(crop_scale=(1, 1), greyscale=0, jitter=(0, 0, 0, 0), flip=0)
    views = opened(images, view_recipe=untouched).pool_views
    assert np.einsum("nld,nd->nl", views, bank.pool, dtype=float).min() > 0.9


def test_a_cached_bank_opens_without_the_model_and_without_reading_images(
    images, model, opened, assert_same, monkeypatch
):
    monkeypatch.setattr(scan, "SETTLED_NANOSECONDS", 0)
    first, model.loads = opened(images), 0
    monkeypatch.delattr(scan, "decode")
    assert_same(opened(images), first)
    assert opened(images, views=2, pool_size=4).pool_views.shape == (4, 2, 48)
    assert (model.loads, model.images) == (0, VECTORS)


def test_only_a_changed_or_added_image_is_embedded_again(images, model, opened, monkeypatch):
    monkeypatch.setattr(scan, "SETTLED_NANOSECONDS", 0)
    picture("old").save(file := images / "train/cat/x.bmp")
    opened(images)
    before, model.images = file.stat(), 0
    picture("new").save(file)
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert file.stat().st_size == before.st_size
    bank = opened(images)
    np.testing.assert_allclose(bank.pool[bank.pool_names == "train/cat/x.bmp"][0], vector_of(file, model), atol=1e-3)
    assert model.images == 6
    assert len(opened(write_images(images, ["test/cat/new.png"])).test) == 5
    assert model.images == 7
    file.rename(images / "train/dog/x.bmp")
    assert opened(images).pool_labels.sum() == 11
    assert model.images == 7


@pytest.mark.parametrize(
    ("settings", "embedded"),
    [
        ({"backbone": "other/model"}, VECTORS),
        ({"precision": "fp32"}, VECTORS),
        ({"views": 6}, 20),
        ({"view_recipe": ViewSettings(flip=0)}, 100),
        ({"template": "a sketch of a {}."}, 0),
    ],
)
def test_the_key_covers_each_setting(images, model, opened, settings, embedded):
    opened(images)
    opened(images, **settings)
    assert (len(list(cached_banks())), model.images) == (2, VECTORS + embedded)


def test_a_subset_embeds_only_its_images_and_ignores_labels(images, model, opened):
    bank = opened(images, pool_size=6, test_size=3, views=1)
    assert (model.images, len(bank.pool), len(bank.test), bank.split) == (15, 6, 3, "given; subset")
    rows = [f"{file},{'ab'[n % 2]},{file.parts[-3]}" for n, file in enumerate(sorted(images.rglob("*.png")))]
    write_lines(images / "relabelled.csv", ["path,label,split", *rows])
    assert opened(images / "relabelled.csv", pool_size=6).pool_names.tolist() == bank.pool_names.tolist()


def test_a_ready_bank_can_take_another_template(images, model, opened, tmp_path):
    save_bank(opened(images), tmp_path / "bank.npz")
    bank = opened(tmp_path / "bank.npz", template="{}, {sic}")
    np.testing.assert_array_equal(bank.text, model.encode_text(["cat, {sic}", "dog, {sic}"]))


def test_unreadable_images_are_listed_together_and_can_be_skipped(tmp_path, model, opened, assert_same):
    sound = opened(class_folders(tmp_path / "sound"))
    folder = class_folders(tmp_path / "faulty")
    (folder / "cat/empty.jpg").touch()
    (folder / "cat/phone.HEIC").write_bytes(b"\0\0\0\x18ftypheic")
    (folder / "dog/cut.png").write_bytes((folder / "dog/0.png").read_bytes()[:-200])
    (folder / "bat").mkdir()
    (folder / "bat/gone.png").symlink_to("nowhere")
    with pytest.raises(InputError, match=r"4 of the images(.|\n)*skip_unreadable") as raised:
        opened(folder)
    assert all(name in str(raised.value) for name in ("empty.jpg", "phone.HEIC", "cut.png", "gone.png"))
    with pytest.warns(UserWarning, match="Unreadable images are left out"):
        assert_same(opened(folder, skip_unreadable=True), sound)


def test_skipping_may_leave_too_little(tmp_path, model, opened):
    folder = class_folders(tmp_path / "zoo", ["cat"])
    write_lines(folder / "dog/0.png", ["x"])
    with pytest.raises(InputError, match="At least two classes"):
        opened(folder, skip_unreadable=True)
    for file in folder.glob("cat/*"):
        file.write_text("x")
    with pytest.raises(InputError, match="too few readable images"):
        opened(folder, skip_unreadable=True)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_published_split_with_skipped_images_is_marked(tmp_path, model, opened):
    root = named_set(tmp_path / "root", "aircraft")
    assert opened("aircraft", data_root=root).split == "published"
    (root / "fgvc_aircraft/images/0000029.jpg").unlink()
    assert opened("aircraft", data_root=root, skip_unreadable=True).split == "published; subset"


def test_an_image_file_past_the_limit_is_refused_unread(images, model, opened, monkeypatch):
    monkeypatch.setattr(scan, "MAX_IMAGE_BYTES", 5000)
    (images / "train/cat/huge.tif").write_bytes(bytes(5001))
    with pytest.raises(InputError, match=r"huge\.tif: the file is too large"):
        opened(images)


def test_changed_preprocessing_is_not_served_stale(images, opened, tiny_clip, tmp_path):
    backbone = shutil.copytree(tiny_clip, tmp_path / "model")
    before = opened(images, backbone=str(backbone), views=0)
    config = json.loads((backbone / "open_clip_config.json").read_text())
    (backbone / "open_clip_config.json").write_text(json.dumps(config | {"preprocess_cfg": {"mean": [0, 0, 0]}}))
    assert abs(opened(images, backbone=str(backbone), views=0).pool - before.pool).max() > 0.01


def test_the_same_image_in_pool_and_test_gets_a_warning(images, model, opened):
    shutil.copy(images / "train/cat/3.png", images / "test/cat/copy.png")
    with pytest.warns(UserWarning, match="train/cat/3.png = test/cat/copy.png"):
        assert len(opened(images).test) == 5


def test_a_class_with_one_image_works_but_nothing_else_does_not(tmp_path, model, opened):
    folder = class_folders(tmp_path / "few", count=1)
    with pytest.raises(InputError, match="a class needs two images"):
        opened(folder)
    with pytest.warns(UserWarning, match="no image in the test set: cat, dog"):
        assert opened(class_folders(folder, ["owl"])).pool_labels.tolist() == [0, 1, 2, 2, 2, 2, 2]


def test_an_image_that_changes_meanwhile_is_not_stored_under_its_old_content(images, clean, model, opened, assert_same):
    file = images / "test/dog/t1.png"
    original = file.read_bytes()
    model.before_batch = lambda: picture("other").save(file)
    with pytest.raises(InputError, match="changed while"):
        opened(images)
    model.before_batch = lambda: None
    file.write_bytes(original)
    assert_same(opened(images), clean)


def test_vectors_with_nan_are_never_stored(images, model, opened, monkeypatch):
    monkeypatch.setattr(model, "encode_images", lambda batch: batch * np.nan)
    with pytest.raises(BackboneError, match="NaN"):
        opened(images)
    assert not list(cached_banks())


@needs_fork
@pytest.mark.parametrize(("moment", "left"), [("embedding", VECTORS - 72), ("writing", 0)])
def test_a_killed_run_resumes(images, clean, model, opened, assert_same, moment, left):
    def die():
        os.kill(os.getpid(), signal.SIGKILL)

    def doomed():
        if moment == "embedding":
            model.before_batch = lambda: model.images < 72 or die()
        else:
            add = BankWriter.add
            BankWriter.add = lambda self, name, array: die() if name == "test_labels" else add(self, name, array)
        opened(images)

    child = in_a_child(doomed)
    child.join()
    assert child.exitcode == -signal.SIGKILL
    assert not list(cached_banks())
    assert_same(opened(images), clean)
    assert model.images == left


@pytest.mark.parametrize(("room", "vectors_kept"), [(1000, False), (5000, True)])
def test_a_full_disk_is_reported_and_leaves_no_bank(
    images, clean, model, opened, assert_same, cache, room, vectors_kept
):
    resource = pytest.importorskip("resource")
    if vectors_kept:
        opened(images)
        shutil.rmtree(cache / "banks-v1")
    usual = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (room, usual[1]))
    try:
        with pytest.raises(AplError, match="Cannot write to the cache"):
            opened(images)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, usual)
    assert not list(cache.glob("banks-v1/*/"))
    assert_same(opened(images), clean)


@needs_fork
def test_processes_at_once_share_the_work_and_agree(images, clean, model, opened, assert_same):
    embedded = multiprocessing.get_context("fork").Value("i", 0)

    def same_bank():
        assert_same(opened(images), clean)
        with embedded.get_lock():
            embedded.value += model.images

    def other_bank():
        np.testing.assert_array_equal(opened(images, views=0).pool, clean.pool)

    children = [in_a_child(work) for work in (same_bank, same_bank, other_bank)]
    for child in children:
        child.join()
    assert [child.exitcode for child in children] == [0, 0, 0]
    assert 100 <= embedded.value <= VECTORS


def test_threads_at_once_agree(images, clean, opened, assert_same):
    with ThreadPoolExecutor(2) as threads:
        for bank in threads.map(opened, [images, images]):
            assert_same(bank, clean)


@pytest.mark.parametrize("file", ["pool.npy", "bank.json"])
def test_a_damaged_bank_is_put_together_again(images, model, opened, assert_same, cache, file):
    first, model.loads = opened(images), 0
    (damaged,) = cache.glob(f"banks-v1/*/{file}")
    damaged.write_bytes(damaged.read_bytes()[:200])
    assert_same(opened(images), first)
    assert model.loads == 0


def test_vectors_are_not_gathered_in_memory(tmp_path, model, opened, monkeypatch):
    monkeypatch.setattr(memmap, "MAP_ABOVE_BYTES", 1 << 16)
    monkeypatch.setattr(model, "encode_images", lambda batch: batch.repeat(1, 500))
    monkeypatch.setattr(vectors, "BLOCK_IMAGES", 2)
    folder = class_folders(tmp_path / "many", count=50)
    opened(folder, pool_size=2, val_size=0, test_size=2)
    tracemalloc.start()
    bank = opened(folder, views=12, val_size=0, test_size=2)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert isinstance(bank.pool_views, np.memmap)
    assert peak < bank.pool_views.nbytes / 2


def test_a_class_name_longer_than_the_context_is_cut_for_the_prompt_only(images, opened, tiny_clip):
    rows = [f"{file},{'cat' if 'cat' in file.parts else 'long ' * 200 + 'dog'}" for file in images.rglob("*.png")]
    write_lines(images / "long.csv", ["path,label", *rows])
    bank = opened(images / "long.csv", backbone=tiny_clip, views=0)
    assert len(bank.class_names[1]) == 1003
    np.testing.assert_allclose(
        bank.text[1], load_backbone(tiny_clip).encode_text(["a photo of a" + " long" * 90])[0], atol=1e-5
    )


@pytest.mark.parametrize("fixture", ["tiny_clip", "tiny_siglip"])
def test_real_loaders_give_the_bank_their_own_vectors(request, images, opened, fixture):
    name = request.getfixturevalue(fixture)
    bank, backbone = opened(images, backbone=name, views=1, precision="fp32"), load_backbone(name, precision="fp32")
    pixels = torch.stack([backbone.preprocess(picture(name.removeprefix("train/"))) for name in bank.pool_names])
    np.testing.assert_allclose(bank.pool, backbone.encode_images(pixels), atol=1e-3)
    assert bank.logit_scale == backbone.logit_scale


@pytest.mark.parametrize(("template", "banks"), [("a photo of a {}.", 1), ("A photo of a {}.", 2)])
def test_a_bank_whose_capitals_were_read_otherwise_is_made_again_from_the_cached_images(
    images, model, opened, monkeypatch, template, banks
):
    with monkeypatch.context() as earlier:
        for module in (build, vectors):
            earlier.setattr(module, "TEXT_PREFIX", b"text")
        opened(images, template=template)
    opened(images, template=template)
    assert (len(list(cached_banks())), model.images) == (banks, VECTORS)


def test_a_ready_bank_loads_no_model_library():
    code = f"""
import sys
import gymnasium as gym
from apl_app.commands.datasets import data

data({str(DEMO_FILES["demo"])!r})
assert "torch" not in sys.modules
gym.make("apl_gym:APL-DemoCLIP-v0", learner="residual").reset(seed=0)
loaded = sys.modules.keys() & {{"torchvision", "open_clip", "transformers", "timm"}}
assert not loaded, loaded
"""
    subprocess.run([sys.executable, "-c", code], check=True)
