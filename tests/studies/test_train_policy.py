"""`apl train --agent module:Class`, and the tasks that a `CandidatePolicy` trains on."""

import dataclasses
import json
import runpy
import shutil
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
from commands import EXAMPLES, results
from support import made_up_bank, made_up_env

import apl_agents
from apl_agents.learned import policy
from apl_bench.studies.train import TrainingRun
from apl_gym.bank.npz import save_bank

NETWORKS = """
import dataclasses

import torch
from torch import nn

import apl_agents
from apl_agents.learned.policy import Learned
from apl_agents.settings import LearnedSettings


@dataclasses.dataclass(frozen=True, kw_only=True)
class Settings(LearnedSettings):
    width: int = 16


class Attentive(apl_agents.CandidatePolicy):
    @classmethod
    def default_settings(cls, task):
        return Settings()

    def make_network(self, n_features):
        width = self.settings.width
        attend = nn.TransformerEncoderLayer(width, 2, width, dropout=0.2, batch_first=True)
        return nn.ModuleList([nn.BatchNorm1d(n_features), nn.Linear(n_features, width), attend, nn.Linear(width, 1)])

    def score(self, features, free):
        norm, embed, attend, head = self.network
        return head(attend(embed(norm(features.mT).mT), src_key_padding_mask=~free))


class Plain(apl_agents.CandidatePolicy):
    def make_network(self, n_features):
        return nn.Linear(n_features, 1)


class Tuned(Learned):
    pass


class Misfit(Learned):
    make_network = Plain.make_network


class Rule(apl_agents.CandidatePolicy):
    def make_network(self, n_features):
        return nn.Identity()

    def score(self, features, free):
        return features[:, :, self.FEATURES.index("doubt")]


class Wide(apl_agents.CandidatePolicy):
    def make_network(self, n_features):
        return nn.Linear(n_features, 2)


class Lazy(apl_agents.CandidatePolicy):
    def make_network(self, n_features):
        return nn.LazyLinear(1)


class Stray(Plain):
    def __init__(self, *arguments, **settings):
        super().__init__(*arguments, **settings)
        self.extra = nn.Linear(1, 1)


class Bare(Plain):
    @classmethod
    def default_settings(cls, task):
        return None


class Clash(Plain):
    @classmethod
    def default_settings(cls, task):
        return dataclasses.make_dataclass("S", [("passes", int, 1)], bases=(LearnedSettings,), frozen=True)()


class Ordinary(apl_agents.Agent):
    def weights(self, state):
        return state.indices
"""
PLAIN = """
import torch

import apl_agents


class Plain(apl_agents.CandidatePolicy):
    def make_network(self, n_features):
        return torch.nn.Linear(n_features, 1)
"""
IMPATIENT = """
import gymnasium as gym

EPISODES = []


class Impatient(gym.Wrapper):
    def reset(self, **options):
        EPISODES.append(1)
        return self.env.reset(**options)

    def step(self, action):
        observation, reward, terminated, _, info = self.env.step(action)
        return observation, reward, terminated, len(EPISODES) % 2 == 0, info
"""
SMALL = "--data a.npz --set tasks.pool_per_class=12 --rounds 2 --check-every 0"
COMPARE = "--data a.npz --learner residual --seeds 1 --rounds 1 --jobs 1"


@pytest.fixture
def networks(write_module):
    write_module("nets", NETWORKS)


def train(name, *settings):
    own = " ".join(f"--set {name}.{each}" for each in ("tasks_per_update=2", *settings))
    return f"train --agent {name} {SMALL} {own}"


def tensors(folder):
    return safetensors.numpy.load_file(f"{folder}/agent.safetensors")


@pytest.mark.parametrize("algorithm", ["auto", "ppo"])
def test_a_network_with_attention_dropout_and_batch_norm_resumes_to_the_same_weights(apl, networks, algorithm):
    command = train("nets:Attentive", "width=8", f"algorithm={algorithm}")
    apl(f"{command} --episodes 8 --out whole")
    apl(f"{command} --episodes 4 --out broken")
    early = tensors("broken")
    apl(f"{command} --episodes 8 --out broken")
    np.testing.assert_equal(tensors("broken"), tensors("whole"))
    assert (early["weights.network.1.weight"] != tensors("whole")["weights.network.1.weight"]).any()


def test_a_policy_in_a_package_is_trained_compared_and_refused_once_edited(apl, write_module):
    Path("lab").mkdir()
    write_module("lab/nets", NETWORKS)
    write_module("lab.nets", "")  # so that it is forgotten
    write_module("lab", "")
    Path("lab.py").rename("lab/__init__.py")
    command = train("lab.nets:Attentive", "width=8")
    printed = apl(f"{command} --episodes 4").splitlines()[-1].strip()
    assert [folder.name for folder in Path("trained").iterdir()] == ["lab-nets-Attentive"]
    output = apl(f"{printed.removeprefix('apl')} {COMPARE}")
    assert "untrained" not in output
    assert results(agent="lab.nets:Attentive")[0]["learned_from_validation"] == "True"
    unsized = printed.removeprefix("apl").removesuffix("--set lab.nets:Attentive.width=8")
    assert "the settings that it was trained with" in apl(f"{unsized} {COMPARE}", status=1)
    assert "lab.nets:Attentive.width was 8" in apl(f"{command} --set lab.nets:Attentive.width=4", status=1)
    write_module("lab/nets", NETWORKS.replace("0.2", "0.3"))
    assert "lab/nets.py changed" in apl(f"{command} --episodes 8", status=1)


def test_an_untrained_policy_says_so_in_a_comparison(apl, networks):
    assert "Plain is untrained" in apl(f"compare --agents nets:Plain {COMPARE}")


def test_a_results_folder_does_not_reuse_the_runs_of_other_weights(apl, monkeypatch):
    apl(f"{train('learned')} --episodes 4 --out run")
    for _ in range(2):
        apl(f"compare --agents learned,learned_pcb {COMPARE}")
    assert len(list(Path("results/runs").iterdir())) == 2
    monkeypatch.setattr(policy, "SHIPPED", Path("run/agent.safetensors"))  # as a later release might ship
    apl(f"compare --agents learned,learned_pcb {COMPARE}")
    assert len(list(Path("results/runs").iterdir())) == 4


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("Ordinary", [], "must be a subclass of apl_agents.CandidatePolicy"),
        ("Plane", [], "Did you mean 'Plain'"),
        ("Plain", ["network_rat=1"], "Did you mean 'network_rate'"),
        ("Attentive", ["widht=1"], "Did you mean 'width'"),
        ("Plain", ["algorithm=linear"], "Bad setting algorithm"),
        (
            "Tuned",
            [f"checkpoint={Path(__file__).parents[1].as_posix()}/agents/learned-version-1.safetensors"],
            "linear",
        ),
        ("Rule", [], "no parameters to train"),
        ("Wide", [], "one score for each candidate"),
        ("Lazy", [], "lazy layer"),
        ("Stray", [], "extra.weight would not be trained"),
        ("Misfit", [], "Extend apl_agents.CandidatePolicy"),
        ("Bare", [], "subclass of apl_agents.settings.LearnedSettings"),
        ("Clash", [], "`passes` has the name of a setting of the training"),
    ],
)
def test_a_bad_policy_is_named_and_leaves_no_folder(apl, networks, name, settings, message):
    assert message in apl(train(f"nets:{name}", *settings), status=1)
    assert not Path("trained").exists()


def test_a_rule_without_parameters_has_its_bonus_tuned(apl, networks):
    apl(f"{train('nets:Rule', 'algorithm=pgpe')} --episodes 4 --out run")
    assert tensors("run")["weights.bonus"].any()


def test_a_subclass_of_learned_starts_from_the_shipped_weights(apl, networks):
    apl(f"{train('nets:Tuned', 'network_rate=1e-6')} --episodes 4 --out run")
    shipped, key = safetensors.numpy.load_file(policy.SHIPPED), "weights.network.0.weight"
    assert 0 < abs(tensors("run")[key] - shipped[key]).max() < 1e-4


@pytest.mark.parametrize("algorithm", ["hindsight+pgpe", "ppo"])
@pytest.mark.parametrize(
    "flags",
    [
        "--set tasks.pool_per_class=1",
        "--query-size 500 --set tasks.pool_per_class=3",
        "--set tasks.pool_per_class=3 --query-size 5 --rounds 8 --set tasks.families=all",
        "--set tasks.classes=all --set initial_labels=3",
    ],
)
def test_awkward_tasks_train(apl, flags, algorithm):
    apl(f"{train('learned', f'algorithm={algorithm}')} {flags} --episodes 4 --out run")
    assert all(np.isfinite(values).all() for values in tensors("run").values())


@pytest.mark.parametrize(
    ("flags", "left_out"),
    [
        ("--data two.npz,a.npz", {"junk"}),
        ("--set noise=pair --set noise_rate=0.1", {"wrong_answers"}),
        ("--set tasks.pool_per_class=20 --set initial_labels=8", set()),
        ("--set noise_rate=0.1", set()),
    ],
)
def test_default_families_that_the_settings_rule_out_are_left_out(apl, flags, left_out):
    save_bank(made_up_bank(n_classes=2), "two.npz")
    output = apl(f"{train('learned')} {flags} --rounds 1 --episodes 4 --out run")
    families = json.loads(Path("run/training.json").read_text())["settings"]["tasks.families"]
    usual = {"clean", "long_tail", "junk", "near_copies", "wrong_answers", "misleading_names"}
    assert set(families) == usual - left_out
    assert {name for name in usual if f"leave out the family {name}" in output} == left_out
    assert ("trains by PPO" in output) == ("pair" in flags)


def test_a_wrapper_may_end_episodes_early(apl, write_module):
    write_module("impatient", IMPATIENT)
    assert "episode 4 of 4, step 6" in apl(f"{train('learned')} --wrappers impatient:Impatient --episodes 4")


def test_an_update_has_fewer_tasks_if_they_are_huge():
    bank = made_up_bank(n_classes=100, per_class=40, dim=4, views=0)
    bank = dataclasses.replace(bank, test=None, test_labels=None)
    sizes = [
        TrainingRun("learned", [bank], 0, {"learned": own, "tasks": tasks}).settings()["learned.tasks_per_update"]
        for own, tasks in [
            ({"algorithm": "ppo"}, {}),
            ({"algorithm": "ppo"}, {"classes": "all"}),
            ({"algorithm": "ppo", "tasks_per_update": 9}, {"classes": "all"}),
        ]
    ]
    assert sizes == [32, 4, 9]


def test_a_folder_of_format_version_1_plays_as_it_did_and_goes_on(apl, write_module):
    """The command below wrote it, with `--episodes 4`. A change to the features or the belief needs a new version."""
    shutil.copytree(Path(__file__).with_name("policy-version-1"), "run")
    write_module("plain", "")
    Path("plain.py").write_bytes(PLAIN.encode())  # with the same line ends on every system
    env = made_up_env(initial_labels=6)
    agent = apl_agents.make("plain:Plain", env, checkpoint="run/checkpoint-00000004.safetensors")
    assert np.flatnonzero(agent.compute_action(env.reset(seed=0)[0])).tolist() == [40, 52, 86, 91]
    command = f"{train('plain:Plain')} --data demo --out run"
    assert "episode 8 of 8, step 16" in apl(f"{command} --episodes 8")
    assert tensors("run")["optimiser.0.0.step"] == 4


def test_the_example_has_forty_lines_at_most_and_trains_and_scores(capsys, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    assert len((EXAMPLES / "own_policy.py").read_text().splitlines()) <= 40
    runpy.run_path(str(EXAMPLES / "own_policy.py"))["main"](updates=1, tasks_per_update=1, episodes=1)
    assert [line.partition(":")[0] for line in capsys.readouterr().out.splitlines()] == ["update 0", "mine", "herding"]
