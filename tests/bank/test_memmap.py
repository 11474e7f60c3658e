import dataclasses
import gc
import multiprocessing
import os
import pickle
import shutil
import stat
import subprocess
import sys
import tempfile

import numpy as np
import pytest
from support import made_up_bank

from apl_gym.bank import memmap
from apl_gym.bank.npz import load_bank, save_bank
from apl_gym.errors import InputError

MIDDLING, HUGE = 20, 200  # images of a class


@pytest.fixture(autouse=True)
def temporary(tmp_path, monkeypatch):
    """The folder of temporary files."""
    (folder := tmp_path / "temporary").mkdir()
    monkeypatch.setenv("TMPDIR", str(folder))
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    monkeypatch.setattr(memmap, "MAP_ABOVE_BYTES", 4000)
    monkeypatch.setattr(memmap, "MAX_PICKLED_BYTES", 40_000)
    return folder


def bank_of(per_class):
    """Only its pool is large."""
    pool = np.random.default_rng(0).standard_normal((4 * per_class, 16), np.float32)
    return made_up_bank(per_class=2, views=0, pool=pool, pool_labels=np.arange(len(pool), dtype=np.int8) % 4)


def run_spawned(code, **names):
    process = multiprocessing.get_context("spawn").Process(target=exec, args=(code, names))
    process.start()
    process.join()
    assert process.exitcode == 0


def test_a_spawned_process_maps_an_array_as_it_is_now_even_through_two_banks(temporary):
    bank = bank_of(MIDDLING)
    code = """
for bank in banks:
    assert bank.pool.filename and bank.pool[-1, -1] == value
    bank.pool[-1, -1] = 9  # stays private
"""
    for value in (1, 2):
        bank.pool[-1, -1] = value
        run_spawned(code, banks=[bank, dataclasses.replace(bank, name="twin")], value=value)
        assert len(list(temporary.glob("*.npy"))) == value
    del bank
    gc.collect()
    assert not list(temporary.iterdir())


def test_a_huge_array_is_pickled_as_a_private_file_that_goes_with_it(temporary):
    bank = bank_of(HUGE)
    pickled = pickle.dumps(bank)
    assert len(pickled) < bank.pool.nbytes / 5
    (file,) = temporary.glob("*.npy")
    assert sys.platform == "win32" or stat.S_IMODE(file.stat().st_mode) == 0o600
    received = pickle.loads(pickled)
    del bank
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(received)).pool, bank_of(HUGE).pool)
    with pytest.raises(InputError, match=r"which is gone.*save_bank"):
        pickle.loads(pickled)


def test_a_pickle_of_a_middling_array_outlives_it():
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(bank_of(MIDDLING))).pool, bank_of(MIDDLING).pool)


def test_a_temporary_file_that_was_deleted_is_written_again(temporary):
    pickle.dumps(bank := bank_of(HUGE))
    next(temporary.glob("*.npy")).unlink()
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(bank)).pool, bank.pool)


def test_without_room_for_a_file_the_pickle_holds_the_array(temporary, monkeypatch):
    def fill_the_disk(*_, **__):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(np, "save", fill_the_disk)
    bank = bank_of(HUGE)
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(bank)).pool, bank.pool)
    assert not list(temporary.iterdir())


def test_the_files_of_a_killed_process_are_swept_and_those_of_a_live_one_are_not(temporary):
    code = """
import numpy as np
from apl_gym.bank import memmap

print(memmap.pack(array := np.zeros(memmap.MAP_ABOVE_BYTES + 1, np.uint8)).file.name, flush=True)
input()
"""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    command = [sys.executable, "-c", code]
    with subprocess.Popen(command, **pipes) as live, subprocess.Popen(command, **pipes) as killed:
        in_use, leftover = (temporary / process.stdout.readline().strip() for process in (live, killed))
        killed.kill()
        killed.wait()
        assert leftover.is_file()
        pickle.dumps(bank_of(HUGE))
        assert set(temporary.iterdir()) == {in_use, in_use.with_suffix(".lock")}
        live.communicate("\n")
    assert not list(temporary.iterdir())


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_child_leaves_its_parents_file():
    banks = [bank_of(HUGE)]
    pickled = pickle.dumps(banks[0])
    child = multiprocessing.get_context("fork").Process(target=banks.clear)
    child.start()
    child.join()
    assert child.exitcode == 0
    pickle.dumps(bank_of(HUGE))  # sweeps
    np.testing.assert_array_equal(pickle.loads(pickled).pool, banks[0].pool)


def test_a_middling_bank_can_be_changed_as_if_it_were_read_whole(tmp_path):
    save_bank(bank_of(MIDDLING), file := tmp_path / "large.npz")
    bank = load_bank(file)
    before = np.array(bank.pool)
    bank.pool[0] *= -1
    np.testing.assert_array_equal(load_bank(file).pool, before)
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(bank)).pool[0], -before[0])
    run_spawned("assert (bank.pool[0] == expected).all()", bank=bank, expected=-before[0])


def test_a_pickle_of_a_middling_bank_needs_no_cache(tmp_path, cache):
    save_bank(bank_of(MIDDLING), tmp_path / "large.npz")
    bank = load_bank(tmp_path / "large.npz")
    assert isinstance(bank.pool, np.memmap)
    pickled = pickle.dumps(bank)
    shutil.rmtree(cache)
    np.testing.assert_array_equal(pickle.loads(pickled).pool, bank.pool)
    cache.write_text("a file, where the cache's folder should be")
    np.testing.assert_array_equal(load_bank(tmp_path / "large.npz").pool, bank.pool)
