import contextlib
from concurrent.futures import ThreadPoolExecutor

import pytest

from apl_gym.errors import InputError
from apl_gym.utils import files
from apl_gym.utils.files import atomic_open, atomic_write, file_lock


def test_a_held_lock_is_refused_until_it_is_released(tmp_path):
    path = tmp_path / "new/a.lock"
    with file_lock(path), pytest.raises(InputError, match=r"^Taken\.$"), file_lock(path, wait=False, busy="Taken."):
        pass
    with pytest.raises(KeyError), file_lock(path, wait=False):
        raise KeyError
    with file_lock(path, wait=False):
        pass


def test_a_waiter_says_why_and_gets_its_turn(tmp_path, monkeypatch):
    def wait():
        with file_lock(tmp_path / "a.lock", busy="Waiting."):
            return said

    class Console:
        def __init__(self, **_):
            pass

        def print(self, text, **_):
            said.append(text)
            held.close()

    said = []
    monkeypatch.setattr(files, "Console", Console)
    monkeypatch.setattr(files, "_SILENT_WAIT_SECONDS", 0)
    with ThreadPoolExecutor(1) as threads, contextlib.ExitStack() as held:
        held.enter_context(file_lock(tmp_path / "a.lock"))
        assert threads.submit(wait).result(timeout=60) == ["Waiting."]


def test_a_file_is_replaced_only_by_a_complete_one(tmp_path):
    def interrupted():
        with atomic_open(path) as file:
            file.write(b"half")
            raise KeyboardInterrupt

    atomic_write(path := tmp_path / "new/file", b"old")
    with pytest.raises(KeyboardInterrupt):
        interrupted()
    assert [file.read_bytes() for file in path.parent.iterdir()] == [b"old"]
    atomic_write(path, b"new")
    assert [file.read_bytes() for file in path.parent.iterdir()] == [b"new"]
    with pytest.raises(InputError, match=r"Cannot write .*below: .*file is a file, not a folder"):
        atomic_write(path / "below", b"")
