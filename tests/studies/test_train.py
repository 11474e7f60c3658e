import dataclasses
import json
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import safetensors
import safetensors.numpy
from commands import edit_built_in
from rich.console import Console
from support import made_up_bank, made_up_env
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tianshou.algorithm.algorithm_base import TrainingStats

import apl_agents
from apl_agents.learned.linear import NAMES, STAGES, save_weights
from apl_agents.rl import per_candidate
from apl_agents.rl.pgpe import advantages, episode_return
from apl_bench.studies import train as training
from apl_bench.studies.train import TrainingFolder, TrainingRun
from apl_gym.bank.npz import save_bank
from apl_gym.errors import InputError

SMALL = "--set tasks.pool_per_class=12 --rounds 2 --check-every 0"
LEARNED = f"--data a.npz,b.npz {SMALL} --query-size 2 --set learned.tasks_per_update=2 --set learned.pairs_per_task=1"
LINEAR = f"{LEARNED} --set learned.algorithm=linear"  # quicker, where only the folder is tested
PSP = f"--agent psp --data a.npz {SMALL} --set psp.hidden=8 --set psp.updates_per_round=1"


def same_tensors(one, other):
    one, other = (safetensors.numpy.load_file(f"{folder}/agent.safetensors") for folder in (one, other))
    return all(np.array_equal(one[key], other[key]) for key in one)


def logged(folder, tag):
    for file in list(Path(folder, "logs").iterdir()):  # they are read by name, which puts .10 before .9
        file.rename(file.with_suffix(f".{int(file.suffix[1:]):06}"))
    return [event.step for event in EventAccumulator(f"{folder}/logs").Reload().Scalars(tag)]


def test_returns_are_areas_and_are_compared_within_a_task():
    assert episode_return(np.array([0.3, 0.0, -0.15])) == pytest.approx((0.3 + 0.3 + 0.15) / 3)
    np.testing.assert_allclose(advantages(np.array([[10, 12], [0.2, 0.1], [5, 5]])), [[-1, 1], [1, -1], [0, 0]], 1e-4)


def test_training_mends_a_linear_policy_that_picks_badly(tmp_path, monkeypatch):
    """It starts by piling its labels on one class, where the zero-shot classifier has every name wrong."""
    monkeypatch.setattr(training, "EVALUATION_TASKS", 16)
    bank = made_up_bank(noise=0.1)
    bank = dataclasses.replace(bank, text=np.roll(bank.text, 1, axis=0))
    table = np.zeros((len(STAGES), len(NAMES)), np.float32)
    table[:2, NAMES.index("batch_count")] = 0.25
    save_weights(tmp_path / "bad", {"weights": table}, "")
    own = {"checkpoint": tmp_path / "bad", "tasks_per_update": 4}
    run = TrainingRun("learned", [bank], 0, {"learned": own, "rounds": 1, "reward": "accuracy"})
    before = training.evaluate(run).mean()
    training.train(run, 64, tmp_path / "run", Console(quiet=True), check_every=0)
    assert training.evaluate(run).mean() > before + 0.1


def test_perturbations_come_in_opposite_pairs_that_share_a_task_and_last_an_episode(monkeypatch):
    trainer = TrainingRun(
        "learned", [made_up_bank()], 0, {"learned": {"algorithm": "linear", "tasks_per_update": 3, "pairs_per_task": 1}}
    ).trainer
    monkeypatch.setattr(trainer, "update", lambda _: TrainingStats())
    trainer.train_step(1)
    steps = trainer.collector.buffer.sample(0)[0]
    starts = np.flatnonzero([state.round == 0 for state in steps.obs])
    assert len(starts) == 6
    assert len(set(np.diff(starts))) > 1  # so some episodes went on after others had ended
    noise = steps.policy.hidden_state
    np.testing.assert_array_equal(noise, noise[starts].repeat(np.diff([*starts, len(steps)]), axis=0))
    np.testing.assert_array_equal(noise[starts[::2]], -noise[starts[1::2]])
    pools = [steps.obs[start].features.tobytes() for start in starts]
    assert pools[::2] == pools[1::2]
    assert len(set(pools)) == 3


@pytest.mark.parametrize("where", ["while playing", "while saving"])
def test_a_stopped_run_goes_on_to_the_weights_of_an_unbroken_one(apl, monkeypatch, where):
    apl(f"train {LEARNED} --episodes 16 --out whole")
    owner, name = (per_candidate.CandidateTrainer, "collect") if "playing" in where else (per_candidate, "save_tensors")
    real, calls = getattr(owner, name), []

    def stop_at_the_third(*arguments):
        calls.append(1)
        if len(calls) == 3:
            raise KeyboardInterrupt
        return real(*arguments)

    monkeypatch.setattr(owner, name, stop_at_the_third)
    assert "same command" in apl(f"train {LEARNED} --episodes 16 --out broken", status=130)
    assert not same_tensors("whole", "broken")
    output = apl(f"train {LEARNED} --episodes 16 --out broken")
    assert "from episode 8" in output
    assert "episode 16 of 16, step 32" in output
    assert same_tensors("whole", "broken")
    assert logged("broken", "train/return") == [4, 8, 12, 16]
    assert "already" in apl(f"train {LEARNED} --episodes 16 --out broken")


def test_the_linear_form_resumes_too_and_steps_are_counted_across_a_stop(apl):
    command = f"train {LINEAR} --set rounds=[1,4] --episodes"
    whole = apl(f"{command} 8 --out whole --check-every 8")
    apl(f"{command} 4 --out broken")
    broken = apl(f"{command} 8 --out broken --check-every 8")
    assert same_tensors("whole", "broken")
    (check,) = (line for line in whole.splitlines() if line.startswith("episode 8, step "))
    assert check in broken
    assert "step 20:" not in check  # which an estimate would give


def test_the_command_in_the_file_makes_the_same_weights_whatever_the_test_set(apl):
    apl(f"train {LEARNED} --episodes 8 --seed 3 --out first --check-every 4")
    assert logged("first", "check/area") == [0, 4, 8]
    with safetensors.safe_open("first/agent.safetensors", "np") as file:
        command = file.metadata()["command"]
    save_bank(made_up_bank(test=None, test_labels=None), "a.npz")
    apl(f"{command.removeprefix('apl')} --out second --check-every 0")
    assert same_tensors("first", "second")


def test_other_settings_or_data_never_mix_into_a_folder_but_a_moved_bank_is_the_same(apl, tmp_path):
    apl(f"train {LEARNED} --episodes 4")
    files = {file: file.read_bytes() for file in tmp_path.glob("trained/learned/*.*")}
    for change, message in {
        "--seed 1": "seed was 0, and is now 1",
        "--reward likelihood": "reward was accuracy",
        "--set tasks.imbalance=9": "tasks.imbalance was",
        "--set learned.learning_rate=2": "learned.learning_rate was",
        "--data a.npz": "data was",
    }.items():
        assert message in apl(f"train {LEARNED} --episodes 8 {change}", status=1)
    assert "agent was learned" in apl(f"train {PSP} --out trained/learned", status=1)
    assert files == {file: file.read_bytes() for file in files}
    (tmp_path / "a.npz").rename("moved.npz")
    assert "from episode 4" in apl(f"train {LEARNED} --episodes 8 --data moved.npz,b.npz")


def test_a_damaged_checkpoint_is_named_and_the_spare_serves(apl, tmp_path):
    apl(f"train {LINEAR} --episodes 12 --out run")
    _, latest = sorted(tmp_path.glob("run/checkpoint-*"))
    latest.write_bytes(b"damaged")
    assert latest.name in apl(f"train {LINEAR} --episodes 12 --out run", status=1)
    latest.unlink()
    assert "from episode 8" in apl(f"train {LINEAR} --episodes 12 --out run")
    (tmp_path / "run/training.json").write_text(json.dumps([]))
    assert "missing or damaged" in apl(f"train {LINEAR} --out run", status=1)


def test_a_folder_in_use_or_with_someone_elses_agent_is_refused(tmp_path):
    with TrainingFolder(tmp_path), pytest.raises(InputError, match="Another training"):
        TrainingFolder(tmp_path).__enter__()
    (tmp_path / "agent.safetensors").write_bytes(b"precious")
    with TrainingFolder(tmp_path) as folder, pytest.raises(InputError, match="would be lost"):
        folder.claim(TrainingRun("learned", [made_up_bank()], 0, {}))


def test_psp_trains_across_episodes_and_resumes_with_its_optimisers(apl):
    apl(f"train {PSP} --episodes 2")
    early = safetensors.numpy.load_file("trained/psp/agent.safetensors")
    apl(f"train {PSP} --episodes 6")
    late = safetensors.numpy.load_file("trained/psp/agent.safetensors")
    assert {int(value) for key, value in late.items() if key.endswith(".step")} == {6 * 2}
    assert logged("trained/psp", "train/q_loss") == [2, 4, 6]
    agent = apl_agents.make("psp", made_up_env(), checkpoint="trained/psp/agent.safetensors")
    for key, weight in agent.actor.named_parameters("actor"):
        np.testing.assert_array_equal(weight.detach(), late[key])
    assert any((early[key] != late[key]).any() for key, _ in agent.actor.named_parameters("actor"))


def test_psp_on_statistics_draws_some_of_the_classes():
    bank = made_up_bank(n_classes=30, per_class=4, views=0)
    for settings, counts in [({}, (30, 30)), ({"state": "statistics"}, (8, 24))]:
        run = TrainingRun("psp", [bank], 0, {"psp": {"hidden": 8, **settings}})
        assert run.sampler.sources[0].class_counts == counts


@pytest.mark.parametrize("flags", [LEARNED, PSP], ids=["learned", "psp"])
def test_the_printed_comparison_runs(apl, flags):
    printed = apl(f"train {flags} --episodes 2").splitlines()[-1].strip()
    assert "herding" in apl(f"{printed.removeprefix('apl')} --data a.npz --learner residual --seeds 1 --rounds 1")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--agent herding", "Choose from: learned, psp"),
        ("--agent psp --data a.npz,b.npz", "one number of classes"),
        ("--agent psp --set psp.updates_per_round=0", "nothing would be trained"),
        ("--reward hybrid", "Use accuracy or likelihood"),
        ("--set evaluate_on=test", "never looks at test data"),
        ("--set val_size=0", "needs `val`"),
        ("--set tasks=3", "groups of settings"),
        ("--set learned.learning_rat=1", "Did you mean 'learning_rate'"),
        ("--set learned.checkpoint=3", "Bad setting checkpoint"),
        ("--set learned.algorithm=hindsight --learner transductive", 'Hindsight needs learner="residual"'),
        ("--set tasks.families=all --set noise=pair --set noise_rate=0.1", "wrong_answers has symmetric noise"),
        ("--set initial_labels=900", "initial_labels must be below"),
        ("--data absent.npz", "no file"),
        ("--out a.npz", "Cannot write"),
    ],
)
def test_bad_input_is_named_and_leaves_no_folder(apl, tmp_path, flags, message):
    assert message in apl(f"train --data a.npz {flags}", status=1)
    assert not (tmp_path / "trained").exists()


PLUGINS = """
import gymnasium as gym
import numpy as np
from my_constants import SCALE

import apl_gym
from apl_gym.learners.residual import Residual
from apl_gym.wrappers import Rule

USED = set()


class Learner(Residual):
    def __init__(self):
        super().__init__(apl_gym.ResidualSettings())

    def fit(self, *arguments):
        USED.add("learner")
        super().fit(*arguments)


class Reward(apl_gym.Reward):
    uses_validation = True

    def score(self, outcome):
        USED.add("reward")
        return SCALE * (outcome.validation.accuracy - outcome.validation_before.accuracy)


class Oracle(apl_gym.Annotator):
    def answer(self, rows, true_labels):
        USED.add("oracle")
        return true_labels


class Wrapper(gym.ObservationWrapper):
    def __init__(self, env):
        super().__init__(env)
        self.observation_space = gym.spaces.Dict({**env.observation_space, "mine": gym.spaces.Box(0, 1, (1,))})

    def observation(self, observation):
        USED.add("wrapper")
        return observation | {"mine": np.ones(1, np.float32)}


class First(Rule):
    def rank(self, candidates):
        USED.add("rule")
        return range(len(candidates))
"""
PLUGIN_FLAGS = [
    *("--learner mine:Learner", "--reward mine:Reward", "--oracle mine:Oracle"),
    *("--wrappers mine:Wrapper", "--rules mine:First"),
]
BY_FLAGS = " ".join(PLUGIN_FLAGS)


@pytest.fixture
def plugins(write_module):
    write_module("my_constants", "SCALE = 1\n")
    write_module("mine", PLUGINS)


@pytest.mark.usefixtures("plugins")
@pytest.mark.parametrize("flags", [LEARNED, PSP], ids=["learned", "psp"])
def test_plugins_take_part_and_the_stored_settings_name_them(apl, tmp_path, flags):
    output = apl(f"train {flags} {BY_FLAGS} --episodes 2 --out run")
    assert "--learner, --wrappers and --rules to:" in output
    assert "episode 4 of 2" not in output  # the last update may go beyond the goal
    assert {"learner", "reward", "oracle", "wrapper", "rule"} == sys.modules["mine"].USED
    stored = json.loads((tmp_path / "run/training.json").read_text())
    assert (stored["settings"]["reward"], stored["settings"]["wrappers"]) == ("mine:Reward", ["mine:Wrapper"])
    assert stored["sources"].keys() == {"mine.py", "my_constants.py"}


@pytest.mark.usefixtures("plugins")
def test_plugins_given_by_set_resume_a_run_begun_with_flags_and_the_agent_sees_their_keys(apl, monkeypatch):
    seen, as_batch = set(), apl_agents.CandidatePolicy.as_batch
    monkeypatch.setattr(
        apl_agents.CandidatePolicy, "as_batch", lambda self, state: seen.update(state.extras) or as_batch(self, state)
    )
    apl(f"train {LEARNED} --rounds 1 {BY_FLAGS} --episodes 4 --out run")
    assert seen == {"mine"}
    with safetensors.safe_open("run/agent.safetensors", "np") as file:
        command = file.metadata()["command"]
    assert "--set reward=mine:Reward" in command
    assert "from episode 4" in apl(f"{command.removeprefix('apl')} --episodes 8 --out run --check-every 0")
    assert "wrappers was ['mine:Wrapper']" in apl(
        f"train {LEARNED} --rounds 1 {BY_FLAGS} --wrappers '' --out run", status=1
    )


@pytest.mark.usefixtures("plugins")
@pytest.mark.parametrize("flag", PLUGIN_FLAGS)
def test_an_edited_plugin_stops_the_run_and_loses_nothing(apl, tmp_path, write_module, flag):
    command = f"train {LINEAR} {flag} --rounds 1 --out run"
    apl(f"{command} --episodes 4")
    files = {file: file.read_bytes() for file in tmp_path.glob("run/**/*.*")}
    write_module("my_constants", "SCALE = -1\n")
    assert "my_constants.py changed after the training in run began" in apl(f"{command} --episodes 8", status=1)
    assert files == {file: file.read_bytes() for file in tmp_path.glob("run/**/*.*")}
    write_module("my_constants", (tmp_path / "run/sources/my_constants.py").read_text())
    assert "from episode 4" in apl(f"{command} --episodes 8")


@pytest.mark.usefixtures("plugins")
def test_the_advice_for_an_edited_plugin_starts_a_new_run_from_the_weights(apl, write_module):
    command = f"train {LEARNED} --reward mine:Reward --episodes 4"
    apl(f"{command} --out run")
    write_module("mine", f"{PLUGINS}\n# a comment\n")
    apl(f"{command} --out run")
    write_module("mine", f"{PLUGINS}\nEDITED = 1\n")
    advice = apl(f"{command} --out run", status=1).strip().partition("weights, add ")[2].removesuffix(".")
    assert advice == "--set learned.checkpoint=run/agent.safetensors"
    apl(f"{command} --out next {advice}")


def test_a_run_goes_on_after_an_upgrade_but_not_after_an_edit_of_a_helper(apl, monkeypatch, write_module):
    command, upgraded = f"train {LINEAR} --rounds 1 --reward mine:Reward --out run --episodes", "apl-gym or a library"
    write_module("mine", f"{PLUGINS}\ndef later():\n    import helper\n")
    write_module("my_constants", "SCALE = 1.0")
    write_module("helper", "RATE = 1")
    assert upgraded not in apl(f"{command} 4")
    edit_built_in(monkeypatch, "apl_agents.rl.pgpe", "\nclass ", "\n@list\nclass ")
    output = apl(f"{command} 8")
    assert upgraded in output
    assert "from episode 4" in output
    assert upgraded not in apl(f"{command} 12")
    write_module("helper", "RATE = 2")
    assert "helper.py changed after the training in run began" in apl(f"{command} 16", status=1)


def test_a_plugin_may_import_from_the_current_folder_as_it_plays(apl, write_module):
    late = "class Late(Reward):\n    def __init__(self, *rest):\n        import late\n        super().__init__(*rest)\n"
    write_module("mine", f"{PLUGINS}\n{late}")
    write_module("my_constants", "SCALE = 1.0")
    write_module("late", "open('imported', 'w').close()")
    apl(f"train {LINEAR} --rounds 1 --reward mine:Late --out run --episodes 4")
    assert Path("imported").exists()


def test_weights_that_no_checkpoint_has_are_kept(apl, tmp_path):
    command, run = f"train {LINEAR} --rounds 1 --out run --episodes 8", tmp_path / "run"
    apl(command)
    latest = (run / "agent.safetensors").read_bytes()
    (run / "checkpoint-00000008.safetensors").unlink()
    apl(command)
    assert (run / "agent-1.safetensors").read_bytes() == latest


def test_a_run_keeps_the_defaults_that_it_began_with(apl, tmp_path):
    command, former = f"train {LINEAR} --episodes", "--set residual.ridge=2 --set learned.exploration=0.5"
    apl(f"{command} 8 {former} --out whole")
    apl(f"{command} 4 {former} --out run")
    assert "residual.ridge was 2.0, and is now 0.5" in apl(f"{command} 8 --out run", status=1)
    # As if those values had been the defaults then.
    stored = json.loads((file := tmp_path / "run/training.json").read_text())
    stored["given"] = sorted({*stored["given"]} - {"residual.ridge", "learned.exploration"})
    file.write_text(json.dumps(stored))
    assert "residual.ridge was" in apl(f"{command} 8 --out run --set residual.ridge=0.5", status=1)
    assert "tasks.rounds was" in apl(f"{command} 8 --out run --rounds 3", status=1)
    assert "keeps its own: residual.ridge=2.0, learned.exploration=0.5." in apl(f"{command} 8 --out run")
    assert same_tensors("whole", "run")


@pytest.mark.usefixtures("plugins")
def test_a_released_folder_keeps_its_defaults_and_refuses_other_settings(apl, tmp_path):
    shutil.copytree(Path(__file__).parents[1] / "released/214020c/trained", tmp_path / "old")
    command = "train --data demo --episodes 32 --out old"
    for change, message in {
        "": "tasks.rounds was [2, 2]",
        "--rounds 2 --set residual.prior=auto": "residual.prior was 0.3",
        "--rounds 2 --set residual.intercept=true": "residual.intercept was False",
        "--rounds 2 --wrappers mine:Wrapper": "wrappers was []",
    }.items():
        assert message in apl(f"{command} {change}", status=1)
    output = apl(f"{command} --rounds 2")
    assert all(words in output for words in ("residual.prior=0.3", "residual.intercept=false", "32 episodes already"))
    assert all(words in output for words in ("learned.algorithm=linear", "tasks.related=0.5", "balanced=false"))


def test_a_folder_without_an_algorithm_goes_on_as_the_linear_form_on_the_tasks_that_it_began_with(apl, monkeypatch):
    shutil.copytree(Path(__file__).with_name("linear-folder"), "old")
    began = json.loads(Path("old/training.json").read_text())["settings"]
    command = "train --rounds 2 --set learned.tasks_per_update=2 --set learned.pairs_per_task=1 --out old --episodes"
    assert "learned.algorithm was linear" in apl(f"{command} 8 --set learned.algorithm=ppo", status=1)
    assert "reward was likelihood" in apl(f"{command} 8 --reward accuracy", status=1)
    assert "balanced was False" in apl(f"{command} 8 --set balanced=true", status=1)
    used = {}
    monkeypatch.setattr(training, "evaluate", lambda run: used.update(run.settings()) or np.full(2, 0.5))
    assert "episode 8, step 16" in apl(f"{command} 8")
    assert began.items() <= used.items()
    assert (used["tasks.families"], used["tasks.neighbourhood"], used["balanced"]) == (["clean"], 1, False)
    assert "from episode 8" in apl(f"{command} 12")
    apl_agents.make("learned", made_up_env(), checkpoint="old/agent.safetensors")
