import copy
import dataclasses
import pickle
import shutil
import tracemalloc
import zipfile

import numpy as np
import pytest
from support import made_up_bank

from apl_gym.bank import memmap, npz
from apl_gym.bank.npz import load_bank, save_bank
from apl_gym.data.formats import DEMO_FILES
from apl_gym.errors import InputError

BANK = made_up_bank(per_class=5, pool_names=np.array([f"é{n}.png" for n in range(20)]), backbone="some/model")
ARRAYS = {
    name: np.asarray(value)
    for name, value in vars(BANK).items()
    if value is not None and name not in ("name", "split", "notes")
}
VECTORS = ("pool", "pool_views", "val", "test", "text")
LABELS = ("pool_labels", "val_labels", "test_labels")
NAMES = np.array(BANK.class_names)


def changed(names, change):
    return {name: change(ARRAYS[name]) for name in names}


def with_value(name, index, value):
    array = ARRAYS[name].copy()
    array[index] = value
    return {name: array}


@pytest.fixture(params=["in memory", "mapped"])
def written(request, tmp_path, monkeypatch):
    monkeypatch.setattr(npz, "BLOCK_BYTES", 300)
    if request.param == "mapped":
        monkeypatch.setattr(memmap, "MAP_ABOVE_BYTES", 1000)

    def written(changes, save=np.savez):
        save(tmp_path / "mine.npz", **{name: value for name, value in (ARRAYS | changes).items() if value is not None})
        return tmp_path / "mine.npz"

    return written


FORMS = {
    "fp16": changed(VECTORS, np.float16),
    "fp64": changed(VECTORS, np.float64),
    "big-endian": changed(VECTORS, lambda v: v.astype(">f4")),
    "by columns": changed(VECTORS, np.asfortranarray),
    "not normalised": changed(VECTORS, lambda v: v * np.arange(1, 1 + v.size / 16).reshape(*v.shape[:-1], 1)),
    "fp16 whose squares overflow": changed(VECTORS, lambda v: np.float16(v * 3000)),
    "labels from 1": changed(LABELS, lambda labels: labels + 1),
    "labels as names": changed(LABELS, NAMES.take),
    "labels as names spelled otherwise": changed(LABELS, np.array([f"Thing_{n}" for n in range(4)]).take),
    "labels as digits": changed(LABELS, lambda labels: (labels + 1).astype(str)),
    "labels as a column of floats": changed(LABELS, lambda labels: labels[:, None].astype(float)),
    "bytes": changed(("class_names", "pool_names", "template"), np.strings.encode),
    "more arrays": {"notes": np.array([{"by": "me"}]), "logit_scale": np.array([20])},
}


@pytest.mark.parametrize("form", FORMS)
def test_a_file_as_people_save_it_reads_like_the_clean_one(written, assert_same, form):
    bank = load_bank(written(FORMS[form]))
    assert_same(bank, BANK, atol=1e-3 if "fp16" in form else 1e-6)
    assert (bank.name, bank.pool_labels.dtype) == ("mine", np.int64)
    assert bank.pool.dtype == (np.float16 if "fp16" in form else np.float32)


def test_a_compressed_file_with_only_the_needed_arrays_is_enough(written):
    optional = dict.fromkeys(ARRAYS.keys() - {"pool", "text", "class_names"})
    bank = load_bank(written(optional, np.savez_compressed))
    np.testing.assert_array_equal(bank.pool, BANK.pool)
    assert (bank.logit_scale, bank.test, bank.backbone) == (100, None, None)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"text": None}, "has no 'text'"),
        ({"test_labels": None}, "'test' and 'test_labels' go together"),
        ({"pool": np.zeros((0, 16))}, "'pool' must have a row"),
        ({"test": BANK.test[:, :8]}, r"'test' has shape \(20, 8\), but must have \(20, 16\)"),
        ({"pool_views": BANK.pool}, "'pool_views' has shape"),
        ({"pool_labels": np.eye(4)[BANK.pool_labels]}, "'pool_labels' has shape"),
        ({"class_names": NAMES[:3]}, "one for each row of 'text'"),
        ({"class_names": NAMES.astype(object)}, "'class_names' holds Python objects"),
        ({"pool": BANK.pool.astype(str)}, "must hold numbers"),
        (with_value("pool", (13, 2), np.nan), "Row 13 of 'pool' holds NaN"),
        (with_value("pool_views", (7, 1), 0), "Row 7 of 'pool_views' is all zeros"),
        (with_value("test_labels", 0, -2), "from -2 to 3, and there are 4 classes"),
        ({"test_labels": BANK.test_labels + 1}, "from 0 to 4, and there are 4 classes"),
        (changed(LABELS, lambda labels: labels.clip(1)), "may count from 0 or from 1"),
        ({"val_labels": BANK.val_labels + 0.5}, "0.5, which is no class number"),
        ({"val_labels": np.full(20, "owl")}, "name no single one.*'owl'"),
        ({"template": "a photo"}, "needs one"),
        ({"logit_scale": -1}, "above 0"),
        ({"logit_scale": "high"}, "must be a number"),
        ({"version": 2}, "format version 2"),
    ],
)
def test_a_wrong_file_names_the_cause(written, changes, message):
    with pytest.raises(InputError, match=f"mine.npz.*{message}"):
        load_bank(written(changes))


def test_a_damaged_file_is_never_read_wrongly(written, assert_same):
    path = written({})
    sound = path.read_bytes()
    refused = 0
    for position in range(0, sound.index(b"PK\x01\x02"), 211):
        path.write_bytes(sound[:position] + bytes([sound[position] ^ 0x14]) + sound[position + 1 :])
        try:
            bank = load_bank(path)
        except InputError:
            refused += 1
        else:
            assert_same(bank, BANK)
    assert refused
    path.write_bytes(sound[:-100])
    with pytest.raises(InputError, match="cut short"):
        load_bank(path)


def test_a_header_that_claims_more_than_the_file_holds_is_refused(written):
    with zipfile.ZipFile(path := written({"pool": None}), "a") as zipped, zipped.open("pool.npy", "w") as file:
        np.lib.format.write_array_header_1_0(file, {"descr": "<f4", "fortran_order": False, "shape": (10**12, 16)})
    with pytest.raises(InputError, match="'pool' is damaged"):
        load_bank(path)


@pytest.mark.parametrize("limit", ["apl_gym.utils.text.MAX_CLASSES", "apl_gym.bank.npz.MAX_EMBEDDING_BYTES"])
def test_limits_are_checked_before_any_array_is_read(written, monkeypatch, limit):
    monkeypatch.setattr(limit, 3)
    for reader in ("read", "blocks"):
        monkeypatch.delattr(npz.NpzReader, reader)
    with pytest.raises(InputError, match="the limit is"):
        load_bank(written({}))


@pytest.mark.parametrize("changes", [{}, changed(LABELS, lambda labels: labels.clip(1)), {"split": "published"}])
def test_a_saved_bank_comes_back_exactly(tmp_path, assert_same, changes):
    bank = dataclasses.replace(BANK, **changes)
    save_bank(bank, tmp_path / "new/bank.npz")
    assert_same(load_bank(tmp_path / "new/bank.npz"), bank)
    assert np.load(tmp_path / "new/bank.npz")["version"] == 1


def test_a_failed_save_keeps_the_old_file(tmp_path, monkeypatch):
    def fill_the_disk(file, **_):
        file.write(b"half")
        raise OSError(28, "No space left on device")

    (tmp_path / "bank.npz").write_bytes(b"old")
    monkeypatch.setattr(np, "savez", fill_the_disk)
    with pytest.raises(InputError, match="No space left"):
        save_bank(BANK, tmp_path / "bank.npz")
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [b"old"]


def test_a_large_file_is_mapped_in_little_memory_and_pickles_by_reference(tmp_path, cache, monkeypatch, opened):
    monkeypatch.setattr(memmap, "MAP_ABOVE_BYTES", 1 << 16)
    monkeypatch.setattr(npz, "BLOCK_BYTES", 1 << 16)
    large = made_up_bank(per_class=500, dim=512, views=3)
    save_bank(large, tmp_path / "large.npz")
    tracemalloc.start()
    bank = opened(tmp_path / "large.npz", views=2)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < large.pool.nbytes / 3
    pickled = pickle.dumps(bank)
    assert len(pickled) < 100_000
    restored = pickle.loads(pickled)
    assert isinstance(restored.pool, np.memmap)
    np.testing.assert_array_equal(restored.pool_views, large.pool_views[:, :2])
    assert copy.deepcopy(bank) is bank
    for rows in (slice(1, None), slice(None, None, 2), [3, 1]):
        part = pickle.loads(pickle.dumps(dataclasses.replace(bank, pool=bank.pool[rows])))
        np.testing.assert_array_equal(part.pool, large.pool[rows])
    shutil.rmtree(cache)
    with pytest.raises(InputError, match="which is gone"):
        pickle.loads(pickled)


def test_a_rewritten_file_is_not_served_stale(written):
    load_bank(written({}))
    np.testing.assert_array_equal(load_bank(written({"pool": -BANK.pool})).pool, -BANK.pool)


def test_subsets_are_nested_keep_rows_together_and_ignore_labels(opened):
    small, larger = (opened(BANK, pool_size=size, val_size=0, test_size=7, views=1) for size in (6, 12))
    rows = [BANK.pool_names.tolist().index(name) for name in small.pool_names]
    assert rows != list(range(6))
    assert set(small.pool_names) < set(larger.pool_names)
    np.testing.assert_array_equal(small.pool, BANK.pool[rows])
    np.testing.assert_array_equal(small.pool_labels, BANK.pool_labels[rows])
    np.testing.assert_array_equal(small.pool_views, BANK.pool_views[rows, :1])
    assert (small.val, small.val_labels, len(small.test), small.split) == (None, None, 7, "given; subset")
    assert opened(larger, pool_size=6).split == "given; subset"
    relabelled = dataclasses.replace(BANK, pool_labels=np.arange(20) % 4)
    np.testing.assert_array_equal(opened(relabelled, pool_size=6).pool, small.pool)
    assert opened(BANK, pool_size=99, views=9, backbone="ignored").pool is BANK.pool
    assert opened(BANK, views=0).pool_views is None


@pytest.mark.parametrize(
    ("labels", "message"),
    [(np.zeros(3, int), "has shape"), (BANK.pool_labels + 1, "from 0 to 3"), (NAMES[BANK.pool_labels], "integers")],
)
def test_a_bank_made_by_hand_is_checked(opened, labels, message):
    with pytest.raises(InputError, match=message):
        opened(dataclasses.replace(BANK, pool_labels=labels))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (with_value("test", 2, 4 * BANK.pool[17]), r"in the test set too, which flatters accuracy: 17\."),
        ({"pool_views": None, "Pool_view": BANK.pool_views}, "'Pool_view' is not used.*'pool_views'"),
    ],
)
def test_a_doubtful_file_gets_a_warning_each_time_it_is_opened(written, opened, changes, message):
    path = written(changes)
    for _ in range(2):
        with pytest.warns(UserWarning, match=message):
            opened(path)


@pytest.mark.parametrize(
    ("name", "backbone", "dim"),
    [("demo", "google/siglip-base-patch16-224", 768), ("demo-clip", "ViT-B-32:openai", 512)],
)
def test_a_demo_bank_is_small_and_real(opened, name, backbone, dim):
    bank = opened(name.title())
    assert DEMO_FILES[name].stat().st_size < 8e6
    assert (bank.name, bank.backbone) == (name, backbone)
    np.testing.assert_array_equal(bank.pool_names, opened("demo").pool_names)
    assert (bank.pool_views.shape, len(bank.val), len(bank.test)) == ((1000, 2, dim), 250, 750)
    assert ((bank.test.astype(float) @ bank.text.T).argmax(1) == bank.test_labels).mean() > 0.6
    assert 0.9 < np.einsum("nd,nld->nl", bank.pool, bank.pool_views, dtype=float).mean() < 0.995


def test_a_bank_gives_its_arrays_by_part_and_by_name():
    bank = dataclasses.replace(BANK, val=None, val_labels=None, pool_labels=None)
    assert (list(bank.embeddings), list(bank.labels)) == (["pool", "test"], ["test"])
    assert bank.embeddings["test"] is BANK.test
    assert bank.labels["test"] is BANK.test_labels
    assert bank.arrays.keys() == {"pool", "pool_views", "pool_names", "test", "test_labels", "text"}
