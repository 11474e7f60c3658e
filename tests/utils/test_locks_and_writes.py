import contextlib
import errno
import os
import socket
import stat
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from apl_gym.errors import InputError
from apl_gym.utils import files
from apl_gym.utils.files import atomic_open, atomic_write, cache_folder, file_lock, keeping_earlier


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


@pytest.mark.parametrize("code", [errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP])
def test_without_real_locks_a_job_killed_on_another_machine_blocks_only_until_its_lease_ends(
    tmp_path, monkeypatch, code
):
    def refuse(*_):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(pytest.importorskip("fcntl"), "flock", refuse)
    with monkeypatch.context() as patch:
        patch.setattr(socket, "gethostname", lambda: "another-node")
        with file_lock(path := tmp_path / "a.lock"):
            left = {file: file.read_bytes() for file in tmp_path.iterdir()}
    assert b"another-node" in b"".join(left.values())
    for file, content in left.items():
        file.write_bytes(content)
    with pytest.raises(InputError), file_lock(path, wait=False):
        pass
    for file in left:
        os.utime(file, (time.time() - 61,) * 2)
    with file_lock(path, wait=False), pytest.raises(InputError), file_lock(path, wait=False):
        pass


def test_an_earlier_file_is_kept_only_if_it_was_replaced_by_another(tmp_path):
    def write(content):
        with keeping_earlier(path):
            atomic_write(path, content)

    path = tmp_path / "a.csv"
    write(b"old")
    write(b"old")
    with pytest.raises(TypeError):
        write(None)
    assert {file.name: file.read_bytes() for file in tmp_path.iterdir()} == {"a.csv": b"old"}
    with pytest.warns(UserWarning, match="kept as .*a-1.csv"):
        write(b"new")
    assert {file.name: file.read_bytes() for file in tmp_path.iterdir()} == {"a.csv": b"new", "a-1.csv": b"old"}


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no permission bits")
def test_other_accounts_are_kept_out_of_the_cache_unless_it_was_made_for_sharing(tmp_path, monkeypatch):
    for name in ("default", "team"):
        (tmp_path / name).mkdir()
        (tmp_path / name).chmod(0o775)
    monkeypatch.setattr(files.platformdirs, "user_cache_dir", lambda _: tmp_path / "default")
    for chosen, mode in (("", 0o700), (tmp_path / "new/cache", 0o700), (tmp_path / "team", 0o775)):
        monkeypatch.setenv("APL_CACHE", str(chosen))
        assert stat.S_IMODE(cache_folder().stat().st_mode) == mode
