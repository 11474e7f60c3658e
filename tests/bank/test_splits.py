"""Our own split keeps copies together and follows from content. A given split stays, and its copies are counted."""

import dataclasses
import shutil

import numpy as np
import pytest
from data.trees import class_folders, named_set, photo, write_lines
from PIL import ExifTags, Image
from support import made_up_bank

from apl_gym.bank import scan
from apl_gym.bank.build import inspect_data
from apl_gym.bank.npz import load_bank, save_bank
from apl_gym.config.env_settings import BankSettings
from apl_gym.core.rewards import validation_rows
from apl_gym.data.junk import JUNK
from apl_gym.data.splits import assign_parts
from apl_gym.errors import InputError

BOUNDS = (0.5, 0.7)
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def scanned(data, **settings):
    return inspect_data(BankSettings(data=data, **settings), download=False)


def parts_of(data, **settings):
    """Each image's part, by its file's name."""
    parts = scanned(data, **settings).parts
    return {name.rpartition("/")[2]: part for part, images in parts.items() for name in images.names}


@pytest.fixture
def zoo(tmp_path):
    for number in range(40):
        (folder := tmp_path / "zoo" / ("cat", "dog")[number % 2]).mkdir(parents=True, exist_ok=True)
        photo(number).save(folder / f"{number}.jpg", quality=90)
    return tmp_path / "zoo"


def sideways(image, file):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    image.transpose(Image.Transpose.ROTATE_90).save(file, exif=exif)


def add_copies(file, folder):
    shutil.copy(file, folder / f"{file.stem}-same.jpg")
    with Image.open(file) as image:
        image.save(folder / f"{file.stem}-lossless.png")
        image.save(folder / f"{file.stem}-rough.jpg", quality=40)
        image.resize((48, 48)).save(folder / f"{file.stem}-small.webp")
        sideways(image, folder / f"{file.stem}-sideways.jpg")


@pytest.mark.parametrize("other_class", [False, True])
def test_copies_join_their_originals_part_and_move_nothing(zoo, other_class):
    before = parts_of(zoo)
    for file in list(zoo.glob("*/*")):
        add_copies(file, zoo / "cat" if other_class else file.parent)
    after = parts_of(zoo)
    assert len(after) == 240
    assert after == {name: before[name.partition("-")[0].removesuffix(".jpg") + ".jpg"] for name in after}


def test_a_larger_copy_moves_only_its_own_group(zoo):
    before = parts_of(zoo)
    for number in range(0, 16, 2):
        photo(number).resize((200, 150)).save(zoo / f"cat/large-{number}.png")
    after = parts_of(zoo)
    assert all(after.pop(f"large-{number}.png") == after.pop(f"{number}.jpg") for number in range(0, 16, 2))
    assert after.items() <= before.items()


def test_names_labels_order_and_lossless_changes_move_nothing(zoo):
    before, chosen = parts_of(zoo), parts_of(zoo, pool_size=5, test_size=5)
    (zoo / "cat").rename(zoo / "zebra")
    assert (parts_of(zoo), parts_of(zoo, pool_size=5, test_size=5)) == (before, chosen)
    files = np.random.default_rng(0).permutation(sorted(zoo.glob("*/*")))
    write_lines(zoo / "table.csv", ["path,label", *(f"{file},{'ab'[row % 2]}" for row, file in enumerate(files))])
    assert parts_of(zoo / "table.csv") == before
    for file in files:
        with Image.open(file) as image:
            image.save(file.with_name(f"new {file.name}.png"))
        file.unlink()
    assert parts_of(zoo) == {f"new {name}.png": part for name, part in before.items()}


def test_adding_or_removing_images_moves_no_other(zoo):
    before = parts_of(zoo)
    assert before.items() < parts_of(class_folders(zoo, ["ant", "cat"], 7)).items()
    for number in range(5):
        (zoo / f"cat/{2 * number}.jpg").unlink()
        del before[f"{2 * number}.jpg"]
    assert before.items() < parts_of(zoo).items()


def test_renamed_files_give_the_same_bank_and_another_backbone_the_same_split(zoo, model, opened, assert_same):
    bank = opened(zoo, views=1)
    assert (bank.split, bank.test_copies) == ("by content", 0)
    assert opened(zoo, views=0, backbone="other/model").pool_names.tolist() == bank.pool_names.tolist()
    for file in list(zoo.glob("*/*")):
        file.rename(file.with_stem(str(100 - int(file.stem))))
    assert_same(opened(zoo, views=1), bank, but=["pool_names"])


def test_the_split_never_changes(tmp_path):
    tested = sorted(scanned(class_folders(tmp_path / "zoo")).parts["test"].names)
    assert tested == [
        "cat/1.png",
        "cat/2.png",
        "cat/3.png",
        "cat/5.png",
        "cat/7.png",
        "dog/2.png",
        "dog/4.png",
        "dog/9.png",
    ]


def test_a_validation_part_that_we_draw_shares_no_copy_with_the_pool(tmp_path):
    folder = named_set(tmp_path, "pets") / "oxford_pets"
    rows = [line.split() for line in (folder / "annotations/trainval.txt").read_text().splitlines()]
    for name, *_ in rows:
        shutil.copy(folder / f"images/{name}.jpg", folder / f"images/{name}00.jpg")
    write_lines(folder / "annotations/trainval.txt", [f"{n}{end} {c} 1 1" for n, c, *_ in rows for end in ("", "00")])
    parts = parts_of("pets", data_root=tmp_path)
    assert {(parts[f"{name}.jpg"], parts[f"{name}00.jpg"]) for name, *_ in rows} == {("pool", "pool"), ("val", "val")}
    assert list(parts.values()).count("test") == 9


def random_groups(count, seed=0):
    return np.random.default_rng(seed).integers(2**64, size=count, dtype=np.uint64)


@pytest.mark.parametrize(("bounds", "shares"), [(BOUNDS, [0.5, 0.2, 0.3]), ((0.8, np.inf), [0.8, 0.2])])
def test_the_shares(bounds, shares):
    parts = assign_parts(random_groups(20_000), np.arange(20_000) % 50, bounds)
    assert np.bincount(parts) / 20_000 == pytest.approx(shares, abs=0.01)


@pytest.mark.parametrize("size", [1, 2, 3, 6])
def test_a_small_class_gets_a_pool_and_a_test_image_and_only_stand_ins_ever_move(size):
    groups, labels = random_groups(300 * size).reshape(300, size), np.repeat(np.arange(300), size)
    parts = assign_parts(groups.ravel(), labels, BOUNDS).reshape(300, size)
    assert (parts == 0).any(axis=1).all()
    assert (parts == 2).any(axis=1).all() == (size > 1)
    own = np.searchsorted(BOUNDS, groups / 2.0**64)
    lacking = 2 - (own == 0).any(axis=1) - (own == 2).any(axis=1)
    assert ((parts != own).sum(axis=1) <= lacking).all()


@pytest.mark.parametrize("size", [4, 5, 10])
def test_two_small_classes_are_both_in_every_part_whatever_their_order(size):
    for seed in range(50):
        groups, labels = random_groups(2 * size, seed), np.arange(2 * size) % 2
        parts = assign_parts(groups, labels, BOUNDS)
        assert len(set(zip(labels, parts, strict=True))) == 6
        assert (assign_parts(groups, 1 - labels, BOUNDS) == parts).all()


def test_a_stand_in_never_parts_copies_nor_robs_another_class_and_junk_keeps_its_copies_in_the_pool():
    low, high, higher, highest = (int(share * 2**64) for share in (0.1, 0.8, 0.85, 0.9))
    groups = np.array([low, high, high, higher, higher, highest, highest], np.uint64)
    assert assign_parts(groups, np.array([0, 0, 1, 1, 1, 0, JUNK]), BOUNDS).tolist() == [0, 2, 2, 0, 0, 0, 0]


def test_a_class_that_is_one_chain_is_named_and_nothing_but_chains_is_refused(tmp_path, model, opened):
    for number in range(48):
        (folder := tmp_path / "frames" / ("day", "night")[number % 2]).mkdir(parents=True, exist_ok=True)
        Image.eval(photo(number % 2), lambda value, step=number: value // 2 + step).save(folder / f"{number}.png")
    with pytest.raises(InputError, match="two images that are not near copies"):
        opened(tmp_path / "frames")
    with pytest.warns(UserWarning, match="24 of the 24 images of 'day', such as day/.* all are in 'pool'"):
        opened(class_folders(tmp_path / "frames", ["owl"]), views=0)


def test_the_cache_spares_the_search_and_then_every_old_image(zoo, monkeypatch):
    monkeypatch.setattr(scan, "SETTLED_NANOSECONDS", 0)
    before, sketched, sketch = parts_of(zoo), [], scan.copies.sketch
    with monkeypatch.context() as warm:
        warm.delattr(scan.copies, "group_copies")
        assert parts_of(zoo) == before
    monkeypatch.setattr(scan.copies, "sketch", lambda *given: sketched.append(1) or sketch(*given))
    photo(0).resize((48, 36)).save(zoo / "cat/new.png")
    assert (parts_of(zoo), len(sketched)) == (before | {"new.png": before["0.jpg"]}, 1)


@pytest.fixture
def given(tmp_path):
    """Five of the eleven test images are copies of one in the pool, and one is a copy of one in val."""
    for part in ("train", "val", "test"):
        for number, label in enumerate(("cat", "dog", "cat", "dog", "cat")):
            (tmp_path / "given" / part / label).mkdir(parents=True, exist_ok=True)
            photo(f"{part}{number}").save(tmp_path / f"given/{part}/{label}/{number}.jpg")
    add_copies(tmp_path / "given/train/cat/0.jpg", tmp_path / "given/test/cat")
    photo("val1").resize((64, 48)).save(tmp_path / "given/test/dog/small.png")
    return tmp_path / "given"


def test_a_given_split_stays_and_its_copies_are_counted(given, model, opened):
    for _ in ("built", "cached"):
        with pytest.warns(UserWarning, match="5 of the test images have a copy or near copy in the pool"):
            bank = opened(given)
        assert (bank.split, len(bank.pool), len(bank.val), len(bank.test), bank.test_copies) == ("given", 5, 5, 11, 6)
    assert validation_rows(bank).tolist() == [0, 1, 2, 4]


@pytest.mark.parametrize("map_above", [10**9, 0])
def test_the_count_outlasts_an_embedding_file_and_follows_a_choice_of_rows(
    given, model, opened, tmp_path, monkeypatch, map_above
):
    monkeypatch.setattr("apl_gym.bank.memmap.MAP_ABOVE_BYTES", map_above)
    save_bank(opened(given), tmp_path / "given.npz")
    bank = load_bank(tmp_path / "given.npz")
    assert bank.test_copies == 6
    assert "validation set are in the test set too, which flatters accuracy: 3." in bank.notes[1]
    assert opened(tmp_path / "given.npz", val_size=0).test_copies == 5
    assert dataclasses.replace(bank, pool=bank.pool[1:]).test_copies == 1


def test_embeddings_that_are_all_but_equal_count_in_any_bank():
    bank = made_up_bank()
    assert bank.test_copies == 0
    bank.test[:3] = bank.pool[7], 3 * bank.pool[7], bank.val[1] + 0.005
    bank.test[3] = bank.pool[9] + 0.03  # a cosine of 0.99
    assert (bank.test_copies, dataclasses.replace(bank, test=None).test_copies) == (3, 0)


def test_a_crowd_of_close_embeddings_is_not_counted_but_a_copy_in_it_is():
    bank, rng = made_up_bank(), np.random.default_rng(0)
    bank.pool[:20], bank.test[:10] = (bank.text[0] + rng.normal(0, 0.007, (count, 16)) for count in (20, 10))
    bank.test[10] = bank.pool[3]
    assert bank.test_copies == 1


def test_copy_groups_of_another_form_are_refused(tmp_path):
    save_bank(made_up_bank(copy_groups=np.arange(4)), tmp_path / "mine.npz")
    with pytest.raises(InputError, match="'copy_groups' is not as"):
        load_bank(tmp_path / "mine.npz")
