import sys
from abc import ABC, abstractmethod
from collections.abc import Sized

import pytest

from apl_gym.errors import InputError
from apl_gym.utils.plugins import check_plugin_name, is_plugin, load_plugin, make_plugin

SOURCE = """
from collections.abc import Sized

class Empty(Sized):
    def __len__(self):
        return 0

class Unfinished(Sized):
    pass

number = 3
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    (tmp_path / "shapes_of_mine.py").write_text(SOURCE)
    (tmp_path / "needs_another.py").write_text("import not_installed_anywhere")
    monkeypatch.chdir(tmp_path)
    yield tmp_path
    sys.modules.pop("shapes_of_mine", None)


def load(name):
    return load_plugin(name, "shape", Sized)


def test_a_class_is_found_in_the_current_folder_and_the_path_is_left_as_it_was():
    path = list(sys.path)
    assert len(load("shapes_of_mine:Empty")()) == 0
    assert sys.path == path
    assert [is_plugin(name) for name in ("shapes_of_mine:Empty", "coop", None, str)] == [True, False, False, False]


def test_checking_a_name_imports_nothing():
    check_plugin_name("shapes_of_mine:Anything", "shape")
    assert "shapes_of_mine" not in sys.modules


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("absent:Empty", "no module 'absent'"),
        ("shapes_of_mine.inner:Empty", "no module 'shapes_of_mine.inner'"),
        ("shapes_of_mine.py:Empty", "write my_shape:MyShape"),
        ("folder/shapes_of_mine:Empty", "not of the form"),
        ("shapes_of_mine:", "not of the form"),
        ("shapes_of_mine:Emty", "Did you mean 'Empty'"),
        ("shapes_of_mine:number", "must be a subclass of collections.Sized"),
        ("shapes_of_mine:Unfinished", "must define __len__"),
        ("math:Empty", "nor any other subclass"),
    ],
)
def test_a_wrong_name_is_explained(name, message):
    with pytest.raises(InputError, match=message):
        load(name)


def test_a_fault_inside_the_module_keeps_its_traceback():
    with pytest.raises(ModuleNotFoundError, match="not_installed_anywhere"):
        load("needs_another:Empty")


def test_a_syntax_error_is_given_by_its_file_and_line(tmp_path):
    (tmp_path / "slip.py").write_text("number = 3\nclass Empty(:\n")
    with pytest.raises(InputError, match=r"slip\.py, line 2: "):
        load("slip:Empty")


def test_a_class_is_called_and_an_object_is_kept():
    class Base(ABC):
        @abstractmethod
        def work(self): ...

    class Worker(Base):
        def __init__(self, size):
            self.size = size

        def work(self): ...

    worker = make_plugin(Worker, "shape", Base, 3)
    assert worker.size == 3
    assert make_plugin(worker, "shape", Base) is worker
    with pytest.raises(InputError, match=r"made with no arguments.*'size'"):
        make_plugin(Worker, "shape", Base)
