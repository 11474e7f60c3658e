"""Experiments as TOML files."""

import json
from pathlib import Path

import numpy as np
import pytest
from commands import apl, results
from PIL import Image

from apl_agents.registry import AGENTS
from apl_bench.experiment import as_experiment, read_experiment, shipped_experiments
from apl_bench.runner.grid import all_quotes, expand
from apl_gym.envs.keywords import resolve_settings
from apl_gym.errors import InputError
from apl_gym.learners.residual import Residual

pytestmark = pytest.mark.usefixtures("folder")

GRID = """
title = "Café"
data = "things.npz"
agents = ["random"]
learners = "residual"
bounds = ["all"]
seeds = 2

[settings]
rounds = 2
ust.per_class = "none"
psp.hidden = 8

[grid]
residual.ridge = [0.5, 5]

[[variants]]
name = "PSP, w/o UST"
agent = "psp"
settings = { self_training = false, query-size = 3 }
agent_settings = { gamma = 0.5 }
"""


def test_a_grid_runs_every_combination_with_its_own_settings(folder, monkeypatch):
    Path("grid.toml").write_text(GRID, encoding="utf-8")
    Path("elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")  # the file's paths start from the file
    assert "12 runs: 6 rows × 1 data set × 2 seeds" in apl("compare", "../grid.toml", "--dry-run")
    assert not Path("results").exists()
    apl("compare", "../grid.toml")
    assert len(results(round="0")) == 12
    last = results(agent="PSP, w/o UST", condition="residual.ridge=5", round="2")[0]
    assert (last["labels"], last["self_training"]) == ("6", "False")
    setup = json.loads(Path("results/runs", last["setup"], "setup.json").read_text())
    assert (setup["env"]["residual"]["ridge"], setup["env"]["ust"]["per_class"]) == (5, None)
    assert {"hidden": 8, "gamma": 0.5, "tau": 0.1}.items() <= setup["agent_settings"].items()
    output = apl("compare", "../grid.toml", "--dry-run", "--seeds", "3")
    assert "6 to play" in output
    assert "12 finished" in output
    assert "Estimated time" in output


@pytest.mark.parametrize(
    ("settings", "expected"),
    [({}, [True, True, False, False]), ({"self_training": "published"}, [True, False, False, False])],
)
def test_every_agent_of_a_file_has_self_training_unless_it_says_otherwise(settings, expected):
    bound = {"name": "few", "settings": {"shots": 2, "rounds": 0}}
    content = {"agents": ["psp", "badge", "badge_published"], "variants": [bound], "settings": settings}
    assert [resolve_settings(**row.keywords).self_training for row in expand(as_experiment(content))] == expected


@pytest.mark.usefixtures("undrawn_figures")
def test_a_twin_inside_pcb_has_its_originals_settings_and_published_figure():
    Path("twins.toml").write_text(
        f"with_pcb = ['psp']\n{GRID}\n[[published.rows]]\nname = 'PSP, w/o UST'\naccuracy.things = 12.34",
        encoding="utf-8",
    )
    _, plain, twin, _ = expand(experiment := read_experiment("twins.toml"))[:4]
    assert (twin.name, twin.agent, twin.agent_settings) == ("PSP, w/o UST + PCB", "psp_pcb", {"gamma": 0.5})
    assert twin.keywords == plain.keywords
    figures = [(quote.name, quote.accuracy) for quote in all_quotes(experiment)]
    assert figures == [(plain.name, {"things": 12.34}), (twin.name, {"things": 12.34})]
    apl("compare", "twins.toml", "--seeds", "1", "--set", "residual.ridge=2", "--set", "psp_pcb.hidden=8")
    apl("report")
    [table] = Path("results/report").glob("published_*.md")
    assert table.read_text(encoding="utf-8").count("12.34") == 2


def test_flags_override_the_file():
    Path("grid.toml").write_text(GRID, encoding="utf-8")
    flags = "--agents margin --baseline margin --seeds 1 --rounds 1 --set residual.ridge=2"
    apl("compare", "grid.toml", *flags.split())
    assert [(row["agent"], row["condition"], row["round"]) for row in results()] == [("margin", "", n) for n in "01"]
    assert "Did you mean 'fully-labelled'" in apl("compare", "grid.toml", "--agents", "fully-labeled", fails=True)


def test_a_folder_that_a_file_names_is_found_beside_it(monkeypatch):
    Path("data").mkdir()
    Path("things.npz").rename("data/things.npz")
    Path("grid.toml").write_text(GRID.replace("[settings]", "[settings]\ndata_root = 'data'"), encoding="utf-8")
    Path("elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    assert "12 to play" in apl("compare", "../grid.toml", "--dry-run")


def test_settings_are_taken_as_people_write_them():
    Path("own.toml").write_text(
        "[settings]\n'prompt.learning-rate' = 1\nprompt.steps = 2\ndescriptions = { '737-300' = ['none'], 'A.B' = [] }"
    )
    assert read_experiment("own.toml").settings == {
        "prompt": {"learning_rate": 1, "steps": 2},
        "descriptions": {"737-300": ["none"], "A.B": []},
    }
    given = {"noise": np.eye(2), "descriptions": Path("own.json")}
    assert as_experiment({"settings": given}).settings == {"noise": [[1, 0], [0, 1]], "descriptions": "own.json"}
    with pytest.raises(InputError, match=r"learner is <class .* can record only"):
        as_experiment({"settings": {"learner": Residual}})


def test_a_setting_that_cannot_be_trained_fails_only_its_own_runs(monkeypatch):
    def diverging(self, *examples, fit=Residual.fit):
        assert self.settings.ridge != 0.5, "it diverged"
        fit(self, *examples)

    monkeypatch.setattr(Residual, "fit", diverging)
    Path("grid.toml").write_text(GRID, encoding="utf-8")
    assert "1 run failed" in apl("compare", "grid.toml", "--agents", "random", "--seeds", "1", fails=True)
    assert [row["condition"] for row in results(status="failed")] == ["residual.ridge=0.5"]
    assert results(condition="residual.ridge=5", round="2")


@pytest.mark.parametrize(("encoding", "ending"), [("utf-8-sig", "\r\n"), ("utf-16", "\r\n"), ("cp1252", "\r")])
def test_a_file_as_windows_saves_it_reads_the_same(encoding, ending):
    Path("clean.toml").write_text(GRID, encoding="utf-8")
    Path("saved.toml").write_bytes(GRID.replace("\n", ending).encode(encoding))
    assert read_experiment("saved.toml") == read_experiment("clean.toml")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("seed = 3", "Unknown key 'seed'. Did you mean 'seeds'"),
        ("preset = 'paper'", "keywords go under `settings`"),
        ("seeds = 0", "at seeds"),
        ("seeds = 2_000_000", "the limit is 1,000,000"),
        ("with_pcb = ['psp']", "with_pcb names 'psp'. Here it can take: random."),
        ("version = 2", "format version 2"),
        ("title = “x”", "line 2"),
        ("[settings]\nround = 3", "Did you mean 'rounds'"),
        ("[settings]\nseeds = 3", "belongs at the top"),
        ("[grid]\nust.perclass = [1]", "Did you mean 'ust.per_class'"),
        ("[grid]\nrounds = 3", "must be a list"),
        ("[grid]\nrounds = [3, 3]", "named twice"),
        ("[[variants]]\nagent = 'psp'", "at variants.1.name: It is missing"),
        ("[[variants]]\nname = 'random'", "named twice"),
        ("[[variants]]\nname = 'x'\nagnt = 'psp'", "Did you mean 'agent'"),
        ("[[variants]]\nname = 'x'\nagent = 'psp'\nagent_settings.gama = 1", "Did you mean 'gamma'"),
        ("[[published.rows]]\nname = 'x'\nacuracy.dtd = 1", "Did you mean 'accuracy'"),
        ("[[published.rows]]\nname = 'x'\nby_round.dtd.second = [1]", "'seconds'"),
    ],
)
def test_a_mistake_in_a_file_is_explained(content, message):
    Path("wrong.toml").write_text(f"agents = ['random']\n{content}", encoding="utf-8")
    assert message in apl("compare", "wrong.toml", "--dry-run", fails=True)


def test_every_shipped_experiment_expands_and_the_leaderboard_has_every_agent():
    assert all(expand(read_experiment(name)) for name in shipped_experiments())
    assert set(read_experiment("leaderboard").agents) >= set(AGENTS)
    assert "Did you mean 'psp-table1'" in apl("compare", "psp_table1", fails=True)


def test_a_dry_run_counts_runs_whose_data_is_absent():
    output = apl("compare", "psp-table3", "--dry-run", "--data-root", "nothing")
    assert output.startswith("36 runs")
    assert "dtd: not ready" in output
    assert "about 3 days" in output  # 36 × 1.91 hours
    assert not Path("nothing").exists()


def test_a_dry_run_embeds_no_image(tiny_clip, monkeypatch):
    monkeypatch.setattr("apl_gym.bank.build.build_bank", None)
    for number, pixels in enumerate(np.random.default_rng(0).integers(256, size=(12, 8, 8, 3), dtype=np.uint8)):
        Path("photos", "ab"[number % 2]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(Path("photos", "ab"[number % 2], f"{number}.png"))
    output = apl("compare", "--data", "photos", "--backbone", str(tiny_clip), "--device", "cpu", "--dry-run")
    assert "photos: 2 to play, about" in output
    assert "embedding, unless it is cached" in output
    flags = f"--data photos --backbone {tiny_clip} --device cpu --dry-run --train-views 2 --preset paper"
    assert "photos: 2 to play, about" in apl("compare", *flags.split(), "--descriptions", "none")


def test_a_dry_run_counts_once_the_vectors_that_rows_share(painted, tiny_clip, tiny_siglip, monkeypatch):
    monkeypatch.setattr("apl_bench.runner.stand_in._seconds_per_image", lambda _: 60.0)
    flags = f"--data {painted} --backbone {tiny_clip} --device cpu --dry-run --views 0 --pool-size 10"
    flags += " --val-size 0 --test-size 5 --shots 0 --rounds 0"

    def embedding(*teachers):
        rows = [f'{{name = "{n}", settings = {{teachers = {json.dumps(each)}}}}}' for n, each in enumerate(teachers)]
        Path("rows.toml").write_text(f"variants = [{', '.join(rows)}]")
        output = apl("compare", "rows.toml", *flags.split())
        return " ".join(output.split()).partition("unless it is cached, about ")[2].partition(".")[0]

    assert embedding("none") == embedding("none", str(tiny_clip)) == "15 minutes"
    assert embedding("none", str(tiny_siglip), [str(tiny_siglip), str(tiny_clip)]) == "25 minutes"


@pytest.mark.parametrize(
    ("data", "last_row", "message"),
    [
        (["things.npz"], '{learner = "plot"}', "needs local features, which 'things' lacks"),
        ([], '{learner = "xpl", prompt.context = "class"}', "must be 'shared'"),
        ([], '{learner = "upl_star", teachers = "./absent"}', "It is a teacher"),
        ([], "{max_candidates = 1}", "below the query size"),
    ],
)
def test_a_fault_of_the_last_row_shows_before_the_first_is_embedded(
    data, last_row, message, painted, tiny_clip, monkeypatch
):
    monkeypatch.setattr("apl_gym.bank.build.build_bank", lambda *_: pytest.fail("it began to embed"))
    rows = f'{{name = "first", settings.learner = "residual"}}, {{name = "last", settings = {last_row}}}'
    Path("rows.toml").write_text(f"data = {json.dumps([str(painted), *data])}\nvariants = [{rows}]")
    assert message in " ".join(apl("compare", "rows.toml", "--backbone", str(tiny_clip), fails=True).split())
