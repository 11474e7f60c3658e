"""The scripts in benchmarks/ start, and the ones without a test of their own measure something."""

import re
import runpy
import sys
from pathlib import Path

import pytest
from support import made_up_bank

from apl_gym.bank.npz import save_bank
from apl_gym.errors import InputError
from apl_perf.speed.suite import all_groups
from apl_perf.uneven_pools import POOLS, uneven_pools

FOLDER = Path(__file__).parents[2] / "benchmarks"


@pytest.mark.parametrize("script", sorted(FOLDER.glob("*.py")), ids=lambda path: path.name)
def test_a_script_shows_its_help(script, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", [script.name, "--help"])
    with pytest.raises(SystemExit, match="0"):
        runpy.run_path(str(script), run_name="__main__")
    assert "Usage" in capsys.readouterr().out


def test_the_speed_scripts_help_lists_the_groups_in_order():
    listed = runpy.run_path(str(FOLDER / "speed.py"))["speed"].__doc__.partition("The groups are")[2]
    assert re.findall(r"[\w-]+", listed.replace(" and ", " ")) == list(all_groups(None, 1))


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_uneven_pools_prints_a_line_for_each_pool(tmp_path, capsys):
    save_bank(made_up_bank(per_class=20, views=0), file := tmp_path / "things.npz")
    uneven_pools([file], seeds=1, agent="random")
    lines = dict(line.removeprefix("things, ").split(": ") for line in capsys.readouterr().out.splitlines())
    assert list(lines) == list(POOLS)
    assert lines["two classes at 95:5"].startswith("the largest class 90.9%")  # 20 images, and 1.05 rounded up


def test_uneven_pools_needs_labels(tmp_path):
    save_bank(made_up_bank(pool_labels=None), file := tmp_path / "things.npz")
    with pytest.raises(InputError, match="needs labels for its pool"):
        uneven_pools([file])
