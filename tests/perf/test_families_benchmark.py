import dataclasses
from pathlib import Path

import numpy as np
import pytest
from scipy import stats
from support import made_up_bank

import apl_agents
from apl_gym.bank.npz import save_bank
from apl_gym.envs.tasks import FAMILIES
from apl_gym.errors import InputError
from apl_gym.utils.files import file_lock
from apl_gym.wrappers.task_sampler import TaskSampler
from apl_perf import families as benchmark
from apl_perf.families import FULL_SIZE, RULES, Cell, Player, families, make_table

BANK = made_up_bank(per_class=20, views=0, noise=0.5)
KEYWORDS = {"evaluate_on": "test", "reward": "hybrid", "tasks": {"rounds": 2}}

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.fixture
def played(tmp_path, monkeypatch):
    """The agents of the episodes that are played, in an empty folder that has `a.npz`."""
    monkeypatch.chdir(tmp_path)
    save_bank(BANK, Path("a.npz"))
    names, play = [], benchmark.play_curve
    monkeypatch.setattr(benchmark, "play_curve", lambda *given: names.append(given[1].name) or play(*given))
    return names


def run(*assignments, **options):
    options = {"data": "a.npz", "agents": "random", "tasks": 1, "only": "junk"} | options
    families(**options, assignments=["rounds=2", *assignments])


def test_an_area_is_the_mean_height_of_the_test_curve_on_that_seeds_task(tmp_path):
    cell = Cell(BANK, "long_tail", KEYWORDS, False, {"margin": Player("margin", {})}, tmp_path)
    assert cell.play(0, wait=False)
    assert cell.play(1, wait=False)
    env = TaskSampler(BANK, **KEYWORDS | {"tasks": FAMILIES["long_tail"] | {"rounds": 2}})
    observation, info = env.reset(seed=1)
    agent, total = apl_agents.make("margin", env, 1), info["accuracy"]
    for weight in (2, 1):
        observation, _, _, _, info = env.step(agent.compute_action(observation))
        total += weight * info["accuracy"]
    assert cell.areas(2)["margin"][1] == pytest.approx(100 * total / 4)


@pytest.mark.parametrize("full_size", [False, True])
def test_every_family_is_played_with_its_own_rule(played, capsys, full_size):
    assert list(RULES) == list(FULL_SIZE) == list(FAMILIES)
    run(only=None, agents="herding", full_size=full_size)
    assert played == [name for rule in RULES.values() for name in ("herding", rule)]
    rows = capsys.readouterr().out.splitlines()[2:8]
    assert [row.split(" | ")[4] for row in rows] == ["+0.00"] * 6
    assert len({row.split(" | ")[2] for row in rows}) > 3


def test_only_what_is_new_or_damaged_is_played_again(played):
    def newly_played(*assignments, **options):
        played.clear()
        run(*assignments, **options)
        return played

    assert newly_played() == ["herding", "herding_junk", "random"]
    assert newly_played() == []
    assert newly_played(tasks=2) == ["herding", "herding_junk", "random"]
    assert newly_played("herding.width=2", agents="herding") == ["herding"]
    next(Path("families").glob("*/random-*/0.json")).write_text("{", encoding="utf-8")
    assert newly_played() == ["random"]
    assert len(newly_played(evaluate_on="val")) == 3
    save_bank(dataclasses.replace(BANK, test=BANK.val), Path("a.npz"))
    assert len(newly_played()) == 3


def test_a_checkpoint_counts_by_its_content_and_gets_no_reward(played, monkeypatch):
    monkeypatch.setattr("apl_agents.psp.agent.PSP.observe", lambda *_: pytest.fail("It was told a reward."))
    task = TaskSampler(BANK).task
    for seed in (0, 1):
        apl_agents.make("psp", task, seed, state="statistics", hidden=4).save("one.safetensors")
        run("psp.checkpoint=one.safetensors", agents="psp")
        Path("one.safetensors").replace("two.safetensors")
        run("psp.checkpoint=two.safetensors", agents="psp")
        assert played.count("psp") == seed + 1


def test_a_task_that_another_process_is_playing_is_left_to_it(tmp_path):
    cell = Cell(BANK, "clean", KEYWORDS, False, {"random": Player("random", {})}, tmp_path)
    with file_lock(cell.folder / "locks" / "0"):
        assert [cell.play(task, wait=False) for task in (0, 1)] == [False, True]
    assert [file.name for file in cell.folder.glob("*/*.json")] == ["1.json"]


def test_the_table_gives_the_paired_t_interval_for_the_mean_over_sets():
    rng = np.random.default_rng(0)
    sets = {name: {key: rng.normal(70, 2, 9) for key in ("herding", "rule", "agent mine")} for name in "ab"}
    mine, rule = ((sets["a"][key] + sets["b"][key]) / 2 for key in ("agent mine", "rule"))
    low, high = stats.ttest_rel(mine, rule).confidence_interval()
    last = make_table({"junk": sets}, ["mine"]).splitlines()[-1].replace("−", "-")
    assert last.endswith(f"| {(low + high) / 2:+.2f} ± {(high - low) / 2:.2f} |")


@pytest.mark.parametrize(
    ("assignments", "options", "message"),
    [
        ((), {"only": "junks"}, "Did you mean 'junk'"),
        ((), {"data": "a.npz,a.npz"}, "a name of their own"),
        (("random=1",), {}, "a group of settings"),
        (("herding.width=-1",), {"agents": "herding"}, "width"),
        (("tasks.classes=3",), {"full_size": True}, "tasks"),
    ],
)
def test_a_mistake_is_refused_before_any_episode(played, assignments, options, message):
    with pytest.raises(InputError, match=message):
        run(*assignments, **options)
    assert not played
