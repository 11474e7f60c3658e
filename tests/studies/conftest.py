import importlib
import sys

import pytest
import torch


@pytest.fixture(autouse=True)
def tiny_tensors_on_one_thread():
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.fixture
def write_module(tmp_path, monkeypatch):
    """Writes a module into the current folder. The next command imports them all afresh, as a new process would."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    names = set()

    def forget():
        for name in names:
            sys.modules.pop(name, None)
        importlib.invalidate_caches()

    def write(name, text):
        (tmp_path / f"{name}.py").write_text(text)
        names.add(name)
        forget()

    yield write
    forget()
