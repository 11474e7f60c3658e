import io
import multiprocessing
import sys

import pytest
from rich.console import Console

from apl_gym.utils.progress import progress_bar, track_steps


@pytest.fixture
def terminal(monkeypatch):
    monkeypatch.setenv("TTY_COMPATIBLE", "1")
    monkeypatch.setenv("TERM", "xterm")


def train(delay):
    with track_steps("[bold]Training", 3, delay=delay) as advance:
        for _ in range(3):
            advance()


def test_a_slow_loop_shows_its_steps_on_a_terminal(terminal, capsys):
    train(delay=0)
    shown = capsys.readouterr().err
    assert "[bold]Training" in shown
    assert "3/3" in shown


def test_a_quick_loop_and_a_worker_show_nothing(terminal, capsys, monkeypatch):
    train(delay=3600)
    monkeypatch.setattr(multiprocessing, "parent_process", object)
    train(delay=0)
    assert capsys.readouterr() == ("", "")


def test_a_log_gets_only_a_bar_that_is_kept(capsys, monkeypatch):
    monkeypatch.setenv("TTY_COMPATIBLE", "0")
    train(delay=0)
    assert capsys.readouterr() == ("", "")
    with progress_bar("Embedding", 2, keep=True) as bar:
        train(delay=0)
        bar.advance(2)
    log = capsys.readouterr().err
    assert ("2/2" in log, "Training" in log) == (True, False)


def test_steps_nest_under_an_open_bar_and_then_go(terminal, capsys):
    console = Console(file=(screen := io.StringIO()), width=120)
    with progress_bar("Comparing", 9.5, console=console) as bar:
        train(delay=0)
        bar.update(completed=9.5, description="Finished")
    before, _, last = screen.getvalue().rpartition("Finished")
    assert before.index("Comparing") < before.index("Training")
    assert ("100%" in last, "Training" in last, "/" in last) == (True, False, False)
    assert not capsys.readouterr().err


def test_an_error_closes_the_bar_and_piped_output_stays_in_its_pipe(terminal, capsys):
    def fail():
        with track_steps("Training", 3, delay=0) as advance:
            advance()
            print("result")
            raise KeyError

    stderr = sys.stderr
    with pytest.raises(KeyError):
        fail()
    assert sys.stderr is stderr
    assert capsys.readouterr().out == "result\n"
