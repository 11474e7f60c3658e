"""A learner, reward, oracle, wrapper and rule plug in as an agent does. test_parallel.py has them in workers."""

import importlib.metadata
import json
import sys
from pathlib import Path

import pytest
from commands import ENV_PLUGINS, PLUGIN_FLAGS, apl, compare, edit_plugin, forget_plugins, results, write_plugins

import apl_agents
from apl_bench.experiment import Experiment
from apl_bench.runner.session import run_experiment
from apl_gym.envs.active_prompt import make_env
from apl_gym.learners import LEARNERS

STUDY = """
data = "things.npz"
agents = ["random"]
learners = ["residual", "own_learner:ClassMeans"]
seeds = 1

[settings]
rounds = 2
reward = "own_reward:WorstClassGain"

[grid]
oracle = ["none", "own_oracle:Hasty"]

[[variants]]
name = "novel"
agent = "own_agent:Novel"
settings.wrappers = ["own_wrapper:Novelty"]
settings.rules = "own_rule:DenseDoubt"
"""


@pytest.fixture(autouse=True)
def plugins(folder):
    write_plugins()


def setup_of(row):
    return json.loads(Path("results/runs", row["setup"], "setup.json").read_text())


def test_the_flags_play_the_episode_that_the_same_keywords_give():
    output = compare(f"{PLUGIN_FLAGS} --seeds 2")
    env = make_env(
        data="things.npz",
        rounds=3,
        learner="own_learner:ClassMeans",
        reward="own_reward:WorstClassGain",
        oracle="own_oracle:Hasty",
        wrappers=["own_wrapper:Novelty"],
        rules=["own_rule:DenseDoubt", "random"],
        shortlist_size=20,
        pool_share=0.8,
    )
    agent, (observation, _) = apl_agents.make("own_agent:Novel", env, 1), env.reset(seed=1)
    for row in results(seed="1")[1:]:
        observation, reward, *_, info = env.step(agent.compute_action(observation))
        expected = [reward, info["accuracy"], info["wrong_labels"]]
        assert [float(row[name]) for name in ("reward", "accuracy", "wrong_labels")] == expected
    assert (len(observation["indices"]), info["wrong_labels"] > 0) == (20, True)
    assert (row["learner"], row["learned_from_validation"]) == ("own_learner:ClassMeans", "True")
    assert "things, own_learner:ClassMeans: test accuracy" in output
    assert set(setup_of(row)["modules"]) == {f"own_{kind}.py" for kind in (*ENV_PLUGINS, "agent")}
    assert "0 to play; 2 finished" in compare(f"{PLUGIN_FLAGS} --seeds 2 --dry-run")


def test_only_a_reward_on_validation_labels_marks_the_agents_that_learn():
    Path("free.py").write_text("import apl_gym\nclass Free(apl_gym.Reward):\n    def score(self, outcome): return 1")
    for reward, marks in (("own_reward:WorstClassGain", ["True", "False"]), ("free:Free", ["False", "False"])):
        compare(f"--agents psp,random --seeds 1 --rounds 1 --reward {reward}")
        assert [row["learned_from_validation"] for row in results(round="1")] == marks


@pytest.mark.parametrize("kind", ENV_PLUGINS)
def test_an_edited_plugin_is_played_again_and_shares_no_table_with_its_earlier_runs(kind, played):
    flags = f"{PLUGIN_FLAGS} --seeds 1 --rounds 1 --overlap-seeds 0"
    compare(flags)
    compare(flags)
    first = results()
    assert len(played) == 1
    edit_plugin(f"own_{kind}", "\nif __name__", "\nEDITED = 1\nif __name__")
    assert "results-1.csv" in compare(f"{flags} --agents random")
    compare(flags)
    assert len(played) == 3
    assert results(agent="own_agent:Novel")[0]["setup"] != first[0]["setup"]
    edit_plugin(f"own_{kind}", "EDITED = 1\n", "# a comment\n")
    compare(flags)
    assert (results(), len(played)) == (first, 3)


def test_a_module_that_a_plugin_imports_counts_too(played):
    edit_plugin("own_oracle", "import apl_gym\n", "import apl_gym\nimport rates\n")
    for rate in (0.1, 0.2):
        Path("rates.py").write_text(f"RATE = {rate}")
        sys.modules.pop("rates", None)
        compare("--agents random --seeds 1 --oracle own_oracle:Hasty")
    assert len(played) == 2


def test_a_file_names_plugins_beside_it_in_its_settings_grid_and_variants(monkeypatch):
    Path("study.toml").write_text(STUDY)
    Path("elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    path = list(sys.path)
    apl("compare", "../study.toml")
    assert sys.path == path
    last = results(round="2")
    assert len({row["setup"] for row in last}) == 8
    for row in last:
        env = setup_of(row)["env"]
        assert f"learner={row['learner']}, oracle={env['oracle'] or 'null'}" == row["condition"]
        assert env["wrappers"] == ["own_wrapper:Novelty"] * (row["agent"] == "novel")
        assert env["rules"] == ["own_rule:DenseDoubt"] * (row["agent"] == "novel")
        assert (env["reward"], env["learner"]) == ("own_reward:WorstClassGain", row["learner"])
    apl("compare", "../study.toml", "--agents", "random", "--learner", "residual", "--oracle", "none")
    assert [(row["condition"], setup_of(row)["env"]["oracle"]) for row in results(round="2")] == [("", None)]


def test_variants_with_rules_of_their_own_share_the_shortlists_size():
    variants = [{"name": rule, "settings": {"rules": rule}} for rule in ("margin", "own_rule:DenseDoubt")]
    for size, earlier in ((4, None), (5, Path("results/results-1.csv"))):
        settings = {"learner": "residual", "rounds": 1, "shortlist_size": size}
        experiment = Experiment(data="things.npz", variants=variants[size - 4 :], seeds=1, settings=settings)
        assert run_experiment(experiment, "results").earlier == earlier
        assert {setup_of(row)["env"]["shortlist_size"] for row in results()} == {size}


@pytest.mark.usefixtures("undrawn_figures")
def test_a_report_names_the_learner_and_imports_no_plugin():
    compare(f"{PLUGIN_FLAGS} --seeds 1 --rounds 1")
    forget_plugins()
    apl("report")
    assert not [name for name in sys.modules if name in {f"own_{kind}" for kind in (*ENV_PLUGINS, "agent")}]
    assert "own_learner:ClassMeans" in Path("results/report/index.html").read_text(encoding="utf-8")


def test_a_replay_needs_the_same_plugins_and_runs_the_folders_copies_only_if_asked():
    compare(f"{PLUGIN_FLAGS} --seeds 2")
    Path("own_agent.py").unlink()
    forget_plugins()
    assert "2 of 2 runs came out the same" in apl("replay")
    edit_plugin("own_oracle", "< 0.", "< 0.9 + 0.")
    assert "own_oracle.py has changed since these runs were played" in apl("replay", fails=True)
    edited = sys.modules["own_oracle"]
    assert "2 of 2 runs came out the same" in apl("replay", "--stored-plugins")
    assert sys.modules["own_oracle"] is edited
    for kind in ENV_PLUGINS:
        Path(f"own_{kind}.py").unlink()
    forget_plugins()
    output = apl("replay", fails=True)
    assert "no module 'own_learner'" in output
    assert "--stored-plugins" in output
    assert "2 of 2 runs came out the same" in apl("replay", "--stored-plugins")
    assert "own_learner" not in sys.modules


def test_a_learner_that_python_code_has_named_runs_in_an_experiment(monkeypatch):
    monkeypatch.setitem(LEARNERS, "mine", LEARNERS["residual"])
    experiment = Experiment(data="things.npz", agents="random", learners="mine", seeds=1, settings={"rounds": 1})
    assert [result.learner for result in run_experiment(experiment, "results").results] == ["mine", "mine"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--learner own_learner:ClassMean", "Did you mean 'ClassMeans'"),
        ("--learner own_reward:WorstClassGain", "subclass of apl_gym.Learner"),
        ("--reward own_oracle:Hasty", "subclass of apl_gym.Reward"),
        ("--oracle own_oracle:Hasti", "Did you mean 'Hasty'"),
        ("--oracle Hasty", "module:Class"),
        ("--wrappers own_wrapper:Novelty,own_learner:ClassMeans", "subclass of gymnasium.Wrapper"),
        ("--rules margin,own_rule:DenseDout", "Did you mean 'DenseDoubt'"),
    ],
)
def test_a_wrong_plugin_is_named_before_any_data_is_opened(flags, message):
    assert message in compare(f"{flags} --data absent.npz", fails=True)
    assert not Path("results").exists()


def test_strategies_of_scikit_activeml_take_settings_and_count_by_the_librarys_version(played, monkeypatch):
    pytest.importorskip("skactiveml")
    flags = "--agents skactiveml:TypiClust,skactiveml:UncertaintySampling,entropy --seeds 1 --shots 1"
    flags += " --set skactiveml:UncertaintySampling.method=entropy"
    compare(flags)
    typiclust, theirs, ours = results(round="3")
    assert typiclust["labels"] == "16"
    assert (setup_of(theirs)["agent_changes"], setup_of(theirs)["modules"]) == ({"method": "entropy"}, {})
    queried = [
        [set(each["queried"]) for each in json.loads(Path(f"results/runs/{setup}/seed-0.json").read_text())["rounds"]]
        for setup in (theirs["setup"], ours["setup"])
    ]
    assert queried[0] == queried[1]
    compare(flags)
    assert len(played) == 3
    version = importlib.metadata.version
    monkeypatch.setattr(importlib.metadata, "version", lambda name: "99" if "activeml" in name else version(name))
    compare(flags)
    assert [agent for agent, _ in played[3:]] == ["skactiveml:TypiClust", "skactiveml:UncertaintySampling"]
