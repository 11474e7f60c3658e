import json
import shutil
import statistics
from pathlib import Path

import numpy as np
import pytest
import scipy.stats
import torch
from commands import apl, compare, forget_plugins, results
from support import distinct_agents, made_up_bank, made_up_env
from typer.testing import CliRunner

from apl_agents.psp.agent import PSP
from apl_app.cli import app
from apl_bench.experiment import Experiment
from apl_bench.runner.folder import Folder
from apl_bench.runner.session import run_experiment
from apl_gym.backbones import loading as backbones

ROOT = Path(__file__).resolve().parents[2]
COLUMNS = "data,agent,learner,seed,round,labels,accuracy,reward,seconds,self_training,backbone,preset,split"
SMALL_PSP = "--set psp.hidden=8"

pytestmark = pytest.mark.usefixtures("folder")


def accuracies(**wanted):
    return [float(row["accuracy"]) for row in results(**wanted)]


@pytest.mark.timed
def test_the_table_shows_the_mean_and_spread_of_the_rows_in_the_file():
    output = compare(f"--agents psp,badge_pcb {SMALL_PSP}")
    assert "Estimated time" in output
    assert "[10/10]" in output
    assert len(results()) == 2 * 5 * 4
    assert set(COLUMNS.split(",")) <= set(results()[0])
    assert {(row["agent"], row["self_training"]) for row in results()} == {("psp", "True"), ("badge_pcb", "True")}
    assert "Only some rows" not in output
    assert [row["labels"] for row in results(agent="psp", seed="4")] == ["0", "4", "8", "12"]
    cells = [
        f"{100 * statistics.mean(values):.1f} ± {100 * scipy.stats.t.ppf(0.975, 4) * scipy.stats.sem(values):.1f}"
        for values in (accuracies(agent=agent, round="3") for agent in ("psp", "badge_pcb"))
    ]
    assert f"3 12 {cells[0]} {cells[1]}" in " ".join(output.split())


@pytest.mark.usefixtures("undrawn_figures")
@pytest.mark.parametrize(
    ("flags", "expected", "caution"),
    [
        (
            "psp,badge --self-training published",
            [("default", True), ("default", False)],
            "badge: self-training off, not on",
        ),
        ("psp_published,random_pcb_published", [("paper", True), ("paper", False)], "_published: self-training off"),
        ("psp,psp_published", [("default", True), ("paper", True)], "psp_published: preset paper, not default"),
        ("psp_published,badge_published --self-training on", [("paper", True), ("paper", True)], None),
        ("psp_published,badge --self-training off --preset default", [("default", False), ("default", False)], None),
    ],
)
def test_a_published_system_is_asked_for_by_name_and_a_mismatch_is_said(flags, expected, caution):
    outputs = [compare(f"--seeds 1 {SMALL_PSP} --agents {flags}")]
    last = results(round="3")
    assert [row["agent"] for row in last] == flags.split()[0].split(",")
    assert [(row["preset"], row["pseudo_labels"] != "0") for row in last] == expected
    if "preset" in (caution or ""):
        outputs.append(apl("report"))
    for output in outputs:
        assert output.count("as the experiment asks, so a gap is not due to the queries alone") == bool(caution)
        assert not caution or caution in output
        assert "‡" not in output


def test_a_published_name_is_the_same_run_as_its_flags(played):
    compare("--agents badge_pcb_published --seeds 1 --set badge_pcb.proposal_size=9")
    [named] = results(round="3")
    flags = "--preset paper --self-training off --set badge_pcb.proposal_size=9"
    compare(f"--agents badge_pcb --seeds 1 {flags}")
    assert results(round="3")[0]["setup"] == named["setup"]
    assert played == [("badge_pcb", 0)]


def test_every_agent_runs_and_the_heuristics_share_their_first_query():
    names = [name + suffix for name in distinct_agents() for suffix in ("", "_pcb")]
    quick = f"--set gcnal.steps=2 --set gcnal_pcb.steps=2 {SMALL_PSP} --set psp_pcb.hidden=8"
    output = compare(f"--agents {','.join(names)} --seeds 2 --self-training off {quick}")
    assert all(name in output for name in names)
    choosy = ("psp", "herding", "learned")  # these choose their first query too
    first = {tuple(accuracies(agent=name, round="1")) for name in names if not name.startswith(choosy)}
    assert len(first) == 1
    assert len({tuple(accuracies(agent=name, round="3")) for name in names}) > 5


@pytest.mark.timed
def test_an_agents_results_do_not_depend_on_its_company():
    compare(f"--agents psp --seeds 2 {SMALL_PSP}")
    alone = accuracies()
    compare(f"--agents entropy,psp --seeds 2 --self-training on {SMALL_PSP}")
    assert accuracies(agent="psp") == alone


@pytest.mark.timed
def test_psp_learns_within_each_episode_and_starts_afresh(monkeypatch):
    seen, weights = [], PSP.weights

    def watched(self, state):
        seen.append(torch.cat([parameter.detach().flatten() for parameter in self.actor.parameters()]))
        return weights(self, state)

    monkeypatch.setattr(PSP, "weights", watched)
    monkeypatch.setattr("apl_bench.runner.estimate._agent_seconds", lambda _agent, _steps, rounds: [0.0] * rounds)
    compare("--agents psp --seeds 1")
    compare("--agents psp --seeds 1 --out again")
    assert not torch.equal(seen[0], seen[2])
    assert torch.equal(seen[0], seen[3])


def test_an_agent_that_learns_from_validation_labels_is_marked():
    assert "psp*" in compare("--agents psp,random --seeds 1 --reward accuracy")
    assert [row["learned_from_validation"] for row in results(round="0")] == ["True", "False"]


@pytest.mark.timed
def test_coop_runs_one_seed_on_a_cpu(tiny_clip):
    compare(f"--agents random --learner coop --backbone {tiny_clip} --device cpu --set prompt.steps=2")
    assert [(row["learner"], row["seed"]) for row in results(round="3")] == [("coop", "0")]


def test_a_terminal_that_knows_only_ascii_gets_its_table():
    words = ["compare", "--data", "things.npz", "--learner", "residual", "--agents", "random"]
    assert "half the 95% interval" in CliRunner(charset="ascii").invoke(app, words, catch_exceptions=False).output


def test_earlier_results_are_kept():
    compare("--agents random --seeds 1")
    first = Path("results/results.csv").read_bytes()
    assert "results-1.csv" in compare("--agents entropy --seeds 1 --rounds 2")
    assert Path("results/results-1.csv").read_bytes() == first
    assert {row["agent"] for row in results()} == {"entropy"}


def test_two_comparisons_never_write_in_one_folder():
    with Folder(Path("results")):
        assert "Another comparison is writing" in compare("--agents random", fails=True)
    compare("--agents random")


@pytest.mark.timed
def test_a_users_agent_that_observes_is_marked_too(folder):
    code = "import apl_agents.heuristics.simple as u\nclass Keen(u.Random):\n    def observe(self, *step): pass\n"
    (folder / "keen.py").write_text(code)
    compare("--agents keen:Keen,keen:Keen_pcb,random_pcb --seeds 1 --reward accuracy")
    assert [row["learned_from_validation"] for row in results(round="0")] == ["True", "True", "False"]


def test_names_stay_text_in_the_table_and_the_file():
    shutil.copy("things.npz", "=[red]é.npz")
    assert "=[red]é" in compare("--agents random --seeds 1 --data things.npz,=[red]é.npz")
    assert [row["data"] for row in results(round="0")] == ["things", "'=[red]é"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--agents random,bagde", "Did you mean 'badge'"),
        ("--agents random,random", "named twice"),
        ("--agents bagde_published", "Did you mean 'badge'"),
        ("--set self_training=publishd", 'true, false or "published"'),
        ("--agents ,", "at least one agent"),
        ("--agents random,nowhere:Agent", "no module 'nowhere'"),
        ("--agents random,psp --set psp.gama=1", "Did you mean 'gamma'"),
        ("--set psp.gama=1 --data absent.npz", "Did you mean 'gamma'"),
        ("--set psp.seed=1", "the comparison chooses it"),
        ("--set badge_pcb.proposal_shar=1", "Did you mean 'proposal_share'"),
        ("--set data=demo", "Give it as --data"),
        ("--set prompt.steps", "NAME=VALUE"),
        ("--set rounds.more=1", "not a group"),
        ("--data absent.npz", "absent.npz"),
        ("--out things.npz", "Cannot write results"),
        ("--shots few", "a number of labels for each class, or all"),
        ("--bounds 0,0", "named twice"),
        ("--baseline pps", "Did you mean 'psp'"),
        ("--noise pair", "needs `noise_rate`"),
        ("--training jopar", "joapr"),
    ],
)
def test_a_mistake_is_explained_before_anything_runs(flags, message):
    assert message in compare(flags, fails=True)
    assert not Path("results/results.csv").exists()


def test_without_a_network_the_error_points_to_the_residual_learner(monkeypatch):
    def offline(*_, **__):
        raise ConnectionError("no network")

    monkeypatch.setattr("apl_gym.backbones.from_open_clip.hf_hub_download", offline)
    backbones._load.cache_clear()
    assert "`--learner residual` needs no model and no network" in apl("compare", fails=True)
    apl("compare", "--learner", "residual", "--seeds", "1", *SMALL_PSP.split())
    assert [(row["agent"], row["data"]) for row in results(round="8")] == [
        ("psp", "demo-clip"),
        ("badge_pcb", "demo-clip"),
    ]


def test_the_example_agent_runs_from_the_current_folder(folder):
    shutil.copy(ROOT / "examples/own_agent.py", folder)
    forget_plugins()
    apl("compare", "--agents", "own_agent:Disagreement", "--learner", "residual", "--seeds", "1")
    assert [(row["data"], row["labels"]) for row in results(round="8")] == [("demo-clip", "80")]


def test_run_experiment_gives_what_the_command_does():
    experiment = Experiment(data="things.npz", agents=["psp", "random"], learners="residual", settings={"rounds": 3})
    by_hand = run_experiment(experiment, "by hand").results
    compare("--agents psp,random")
    assert [result.accuracy for result in by_hand] == accuracies() == accuracies(path="by hand/results.csv")
    released = results(ROOT / "tests/bench/released/results.csv")
    assert list(results()[0])[:19] == list(released[0])
    for name in ("data", "agent", "seed", "round", "labels", "split", "settings"):
        assert [row[name] for row in results()] == [row[name] for row in released]


def test_a_study_gives_its_bank_skips_runs_and_hears_of_the_others(played):
    noisy = {"rounds": 0, "shots": 6, "noise": "pair", "noise_rate": 0.4, "pool_share": 0.8}
    experiment = Experiment(data="in memory", agents="random", learners="residual", seeds=3, settings=noisy)
    heard, bank = [], made_up_bank(noise=0.1)
    keywords = {"banks": {"in memory": bank}, "on_record": lambda cell, record: heard.append(record)}
    run_experiment(experiment, "results", skip=lambda cell, seed: seed != 1, **keywords)
    assert [record.seed for record in heard] == [1]
    run_experiment(experiment, "results", **keywords)
    assert [record.seed for record in heard[1:]] == [seed for _, seed in played] == [1, 0, 2]

    env = made_up_env(bank, **noisy)
    observation, _ = env.reset(seed=1)
    features, labels = torch.tensor(observation["labelled_features"]), observation["labels"]
    trust = env.learner.logits(features).double().softmax(dim=1).numpy()[np.arange(24), labels]
    is_right = bank.pool_labels[env.labelled_rows] == labels
    assert heard[0].rounds[0]["auroc"] == pytest.approx((trust[is_right, None] > trust[~is_right]).mean())
    assert "auroc" not in results()[0]


def test_bounds_stand_beside_the_agents():
    output = compare(f"--agents psp --seeds 2 --bounds 0,2,all {SMALL_PSP}")
    bounds = [(row["agent"], row["round"], row["labels"]) for row in results(is_bound="True", seed="0")]
    assert bounds == [("zero-shot", "0", "0"), ("2-shot", "0", "8"), ("fully-labelled", "0", "96")]  # of 120
    assert accuracies(agent="zero-shot") == accuracies(agent="psp", round="0")
    assert f"fully-labelled 96 {100 * np.mean(accuracies(agent='fully-labelled')):.1f}" in " ".join(output.split())
    assert "Only some rows" not in output


def test_an_oracle_that_is_always_wrong_is_counted():
    compare("--agents random --seeds 1 --noise pair --noise-rate 1 --shots 2 --training gce")
    assert [(row["labels"], row["wrong_labels"]) for row in results()] == [(str(n), str(n)) for n in (8, 12, 16, 20)]


def test_overlap_balance_and_losses_are_recorded():
    compare(f"--agents entropy,badge,psp --seeds 2 --shots 1 {SMALL_PSP}")
    assert [row["overlap_entropy"] for row in results(agent="entropy", seed="0")] == ["", "1.0", "1.0", "1.0"]
    assert {row["overlap_badge"] for row in results(agent="badge", seed="0")} == {"", "1.0"}
    assert min(float(row["overlap_entropy"] or 1) for row in results(agent="psp", seed="0")) < 0.5
    assert {row["overlap_entropy"] for row in results(seed="1")} == {""}
    assert [bool(row["q_loss"]) for row in results(agent="psp", seed="1")] == [False, False, True, True]
    assert {row["q_loss"] for row in results(agent="badge")} == {""}
    last = results(agent="entropy", seed="1", round="3")[0]
    rounds = json.loads(Path(f"results/runs/{last['setup']}/seed-1.json").read_text())["rounds"]
    classes = np.bincount([row // 30 for each in rounds for row in each["queried"]])
    assert float(last["class_balance"]) == pytest.approx(scipy.stats.entropy(classes, base=4))

    plain = accuracies(seed="1")
    compare(f"--agents entropy,badge,psp --seeds 2 --shots 1 --overlap-seeds 2 {SMALL_PSP}")
    assert results(agent="entropy", seed="1", round="3")[0]["overlap_entropy"] == "1.0"
    assert accuracies(seed="1") == plain


def test_an_agent_that_was_trained_on_validation_labels_is_marked(folder):
    code = "import apl_agents.heuristics.simple as u\nclass Old(u.Random):\n    learned_from_validation = True\n"
    (folder / "trained.py").write_text(code)
    assert "trained:Old_pcb*" in compare("--agents trained:Old_pcb --seeds 1")
