"""The shipped experiments that repeat the papers' tables and ablations. Nothing here is downloaded."""

import json
import re
import shutil
from pathlib import Path

import numpy as np
import open_clip
import pytest
from commands import apl
from support import COLOURS, made_up_bank

import apl_agents
from apl_bench.analysis.protocol import of_the_settings
from apl_bench.analysis.sources import read_sources
from apl_bench.experiment import SHIPPED, read_experiment, shipped_experiments
from apl_bench.report import published
from apl_bench.runner.grid import all_quotes, expand
from apl_gym.backbones.loading import canonical_name
from apl_gym.config.overrides import deep_merge
from apl_gym.data.named import NAMED_SETS
from apl_gym.envs.active_prompt import ActivePromptEnv
from apl_gym.envs.keywords import resolve_settings

PAPERS = Path(__file__).resolve().parents[3] / "shared" / "papers"
PSP_TABLES = [f"psp-table{number}" for number in range(1, 12)]
PUBLISHED = [*PSP_TABLES, "psp-figure3", "joapr-table6"]
ON_IMAGES = ["psp-table4", "joapr-table6"]
BANK = made_up_bank(per_class=40, views=3, noise=0.45)


@pytest.mark.parametrize("name", PUBLISHED)
def test_every_published_figure_has_its_row_its_set_and_its_table(name):
    assert name in shipped_experiments()
    experiment = read_experiment(name)
    rows, quotes = expand(experiment), all_quotes(experiment)
    assert set(experiment.data) <= set(NAMED_SETS)
    assert {resolve_settings(**row.keywords).preset for row in rows} == {"paper"}
    assert {quote.name for quote in quotes} <= {row.name for row in rows}
    for quote in quotes:
        assert list(quote.accuracy or quote.by_round) == experiment.data
        assert quote.when in [row.condition.values for row in rows]
    for backbone in {row.keywords.get("backbone", "google/") for row in rows}:
        assert backbone.startswith("google/") or open_clip.get_pretrained_cfg(*canonical_name(backbone).split(":"))


@pytest.mark.parametrize("name", [*PSP_TABLES, "psp-figure3", "ablations"])
def test_psp_runs_with_and_without_pcb_and_its_rivals_without_self_training(name):
    experiment = read_experiment(name)
    rows, quotes = expand(experiment), all_quotes(experiment)
    plain, balanced = ([row for row in rows if row.agent == agent] for agent in ("psp", "psp_pcb"))
    assert [(row.keywords, row.agent_settings) for row in plain] == [
        (row.keywords, row.agent_settings) for row in balanced
    ]
    for pair in zip(plain, balanced, strict=True):
        one, other = ([(each.accuracy, each.by_round) for each in quotes if each.name == row.name] for row in pair)
        assert one == other
    for row in rows:
        is_psp = row.agent.startswith("psp") and not row.name.startswith("Without UST")
        assert row.keywords["self_training"] == (is_psp or row.name in ("Without VSSP", "Random + UST", "UST"))


def figures(table, row, backbone=None):
    quotes = read_experiment(f"psp-table{table}").published.rows
    (quote,) = (quote for quote in quotes if quote.name == row and quote.when.get("backbone") == backbone)
    return quote.accuracy


def test_the_figures_that_the_paper_repeats_or_sums_up_agree():
    psp, pcb = figures(1, "PSP"), figures(1, "BADGE + PCB (AS)")
    assert figures(2, "PSP").items() < psp.items() == figures(8, "PSP").items()
    assert figures(3, "β = 0.7") == figures(9, "PSP") == {"dtd": psp["dtd"]}
    gains = {"dtd": 3.33, "pets": 3.41, "aircraft": 4.15, "cars": 3.14, "eurosat": 3.93}  # section 4.2
    assert {name: psp[name] - pcb[name] for name in gains} == pytest.approx(gains)
    for backbone, average in (("RN50", 74.55), ("RN101", 77.19), ("ViT-B/16", 80.54)):
        assert np.mean([*figures(10, "PSP", backbone).values()]) == pytest.approx(average, abs=0.01)
        for row in ("Zero-shot", "Random", "PSP", "Fully labelled"):
            assert figures(11, row, backbone)["pets"] == figures(10, row, backbone)["pets"]


@pytest.mark.skipif(not PAPERS.is_dir(), reason="the papers are not in ../shared/papers")
@pytest.mark.parametrize("number", [1, 2, 3, 4, 5, 6, 8, 9, 10])
def test_each_quoted_row_is_a_line_of_the_paper(number):
    def spelt(values):
        return "".join(f" {float(value)} " for value in values)

    lines = (PAPERS / "psp.txt").read_text(encoding="utf-8").splitlines()
    text = "\n".join(spelt(re.findall(r"\d+(?:\.\d+)?", line)) for line in lines if "\t" in line)
    for quote in read_experiment(f"psp-table{number}").published.rows:
        cells = [part[name] for name in quote.accuracy for part in (quote.accuracy, quote.spread) if part]
        for series in (cells, *quote.by_round.get("dtd", {}).values()):
            assert spelt(series) in text, quote.name


def small_env(row, backbone, **changes):
    """The row's settings on made-up data, with a tiny model and descriptions of its own."""
    keywords = deep_merge(row.keywords, changes) | {"data": BANK, "backbone": backbone, "precision": "fp32"}
    if resolve_settings(**keywords).descriptions is not None:
        keywords["descriptions"] = {name: ["is brown", "has a texture"] for name in BANK.class_names}
    return ActivePromptEnv(**keywords)


def test_every_distinct_setting_makes_an_env_and_an_agent(tiny_clip):
    envs, agents = {}, set()
    names = [name for name in [*PUBLISHED, "ablations-prompts"] if name not in ON_IMAGES]
    for row in (row for name in names for row in expand(read_experiment(name))):
        key = json.dumps(row.keywords | {"backbone": None}, sort_keys=True)
        if key not in envs:
            envs[key] = small_env(row, tiny_clip)
        if (agent := (row.agent, *row.agent_settings.items())) not in agents:
            agents.add(agent)
            made = apl_agents.make(row.agent, envs[key], 0, **row.agent_settings)
            made = getattr(made, "base", made)
            assert all(getattr(made.settings, name) == value for name, value in row.agent_settings.items())
    assert {env.settings.learner for env in envs.values()} == {"coop", "cocoop"}


@pytest.mark.usefixtures("untimed_runs")
@pytest.mark.parametrize("name", ON_IMAGES)
def test_a_table_on_images_runs_whole_beside_its_published_figures(name, painted, tiny_clip, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    experiment = read_experiment(name)
    shutil.copytree(painted, "dtd-painted")
    Path("words.json").write_text(json.dumps({colour: ["is bright"] for colour in COLOURS}))
    small = "--set prompt.epochs=2 --set upl.prompts=2 --set xpl.ratio=1 --set val_size=0 --seeds 1"
    if name == "psp-table4":
        small += f" --set teachers={tiny_clip} --descriptions words.json"
    # A row's own backbone goes over the flag.
    Path("table.toml").write_text(
        (SHIPPED / f"{name}.toml").read_text("utf-8").replace(' backbone = "RN50",', ""), "utf-8"
    )
    flags = ["compare", "table.toml", "--data", "dtd-painted", "--backbone", tiny_clip, *small.split()]
    assert "Estimated time" in apl(*flags, "--dry-run")
    apl(*flags)
    [source] = read_sources(Path("results"))
    assert len(source.comparisons()) == len({row.condition.label for row in expand(experiment)})
    for comparison in source.comparisons():
        assert {name for name, _ in comparison.runs} == {quote.name for quote in all_quotes(experiment)}
        quotes = published.quotes_for(source.manifest.quotes, source.manifest.conditions[comparison.condition])
        [table] = published.tables(comparison, quotes)
        shown = {row[0].text: [cell.text for cell in row[1:]] for group in table.groups for row in group}
        for quote in quotes:
            ours, theirs = shown[comparison.label(quote.name)]
            assert float(ours) == pytest.approx(100 * comparison.runs[quote.name, "dtd-painted"]["final"][0], abs=0.06)
            assert theirs.startswith(f"{quote.accuracy['dtd']:.2f}")
            marks = {each.mark for each in of_the_settings(quote, comparison.runs[quote.name, "dtd-painted"])}
            assert ("V" in marks) == (quote.name != "XPL")  # the others' views are cached
    apl("replay", "results")


def course(row, env):
    """All that an episode shows: its actions, rewards and last predictions."""
    # At the usual rate, so few updates would show τ only in the last bit.
    small = {"hidden": 8, "updates_per_round": 2, "learning_rate": 0.02} if row.agent == "psp" else {}
    agent = apl_agents.make(row.agent, env, 0, **small | row.agent_settings)
    (obs, _), shown = env.reset(seed=0), []
    while env.is_running:
        action = agent.compute_action(obs)
        following, reward, terminated, *_ = env.step(action)
        agent.observe(obs, action, reward, following, terminated)
        obs = following
        shown += [*action, reward]
    return (*shown, *obs["probabilities"].flat)


@pytest.mark.parametrize("name", ["ablations", "ablations-prompts"])
def test_each_ablation_runs_and_changes_the_episode(tiny_clip, name):
    # A student that hardly heeds its teacher contradicts some pseudo-labels, without which β would not matter.
    changes = {"rounds": 6, "residual": {"prior": 0.01}, "ust": {"weight": 0.01}, "prompt": {"steps": 1}}
    courses = {}
    for row in (row for row in expand(read_experiment(name)) if row.agent != "psp_pcb"):
        assert courses.setdefault(course(row, small_env(row, tiny_clip, **changes)), row.name) == row.name
