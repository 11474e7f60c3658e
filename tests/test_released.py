"""What a release promised: its files open, and the names in its docs work.

Release 214020c wrote the files in released/214020c, and expected.json is what it read from them. Never write them
again. Class descriptions, PSP's checkpoint and results.csv version 1 have their fixtures beside their own tests.
"""

import json
import pkgutil
import shutil
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from commands import apl, results

import apl_agents
import apl_gym
import apl_gym.wrappers
from apl_gym.backbones.base import Backbone
from apl_gym.bank.cache import cached_banks
from apl_gym.bank.npz import load_bank

RELEASED = Path(__file__).parent / "released" / "214020c"
EXPECTED = json.loads((RELEASED / "expected.json").read_text())
NAMES = {
    "apl_gym": """ActivePromptEnv Annotator Bank Classifier.load Classifier.of Classifier.predict Classifier.save
        Classifier.probabilities DistilledSettings GradientLearner.descend HybridSettings Learner.fit Learner.head
        Learner.logits Learner.logits_given Learner.needs_labels Learner.reset Learner.restore Learner.snapshot
        Learner.takes_pseudo_labels PromptSettings Prompts.load Prompts.logits Prompts.save ResidualSettings
        RobustSettings SelfTrainingSettings State TransductiveSettings UPLSettings ViewSettings gradient_embeddings""",
    "apl_gym.errors": "AplError InputError",
    "apl_gym.learners": "LEARNERS",
    "apl_gym.wrappers": """DenseState Shortlist.slots Shortlist.SLOT_FEATURES Shortlist.ROUND_FEATURES TaskRanges
        TaskSampler""",
    "apl_gym.training.warm_up": "WarmUp",
    "apl_gym.training.partition": "Partition fit_gaussians",
    "apl_gym.training.joapr": "JoAPR refurbish",
    "apl_agents": """make resolve for_tianshou PCB Agent.compute_action Agent.default_settings Agent.observe Agent.reset
        Agent.self_training Agent.weights Labeller.add_class Labeller.ask Labeller.confirm Labeller.export
        Labeller.import_labels Labeller.labels Labeller.none_of_these Labeller.progress Labeller.remove_class
        Labeller.review Labeller.skip Labeller.tell Labeller.undo Labeller.unskip""",
    "apl_agents.psp.networks": "Rows",
    "apl_agents.psp.actor": "reparameterise",
    "apl_agents.psp.agent": "PSP.save PSP.load",
    "apl_agents.psp.sac": "VectorisedSAC q_target",
    "apl_agents.psp.soft_dtw": "soft_dtw_path",
    "apl_agents.psp.alignment": "align",
    "apl_bench.experiment": "Experiment",
    "apl_bench.runner.session": "run_experiment",
}


@pytest.fixture(autouse=True)
def copy_of_the_files(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(RELEASED, tmp_path / "released"))
    monkeypatch.setenv("APL_CACHE", str(Path("cache").absolute()))


def refuse(*_, **__):
    pytest.fail("the cache should have spared this work")


@pytest.fixture
def no_embedding(clip, monkeypatch):
    """Allows only the check of two cached vectors against the model."""
    encode, counts = Backbone.encode_images, []

    def counted(self, images):
        counts.append(len(images))
        return encode(self, images) if sum(counts) <= 2 else refuse()

    monkeypatch.setattr("apl_gym.bank.vectors._CHECKED_IMAGES", 2)
    monkeypatch.setattr(Backbone, "encode_images", counted)


def features():
    return torch.tensor(np.load("embeddings.npz")["pool"]).float()


@pytest.mark.parametrize("module", NAMES)
def test_the_documented_names_are_where_they_were(module):
    for name in NAMES[module].split():
        assert pkgutil.resolve_name(f"{module}:{name}") is not None


def test_the_documented_members_are_where_they_were():
    env = gym.make("APL-Demo-v0", learner="residual", training="joapr", residual={"steps": 2})
    env.step(np.ones(len(env.reset(seed=0)[0]["indices"])))
    inner = env.unwrapped
    assert inner.is_running
    assert len(inner.labelled_rows) == len(inner.episode.labelled) == inner.task.n_classes
    assert len(inner.learner.clean_probabilities) >= len(inner.labelled_rows)
    assert inner.clone().bank is inner.bank
    assert apl_agents.make("psp_pcb", env).base.algorithm is not None
    sampler = apl_gym.wrappers.TaskSampler(["demo"])
    sampler.reset(seed=0)
    assert sampler.current.task == sampler.task
    assert sampler.task.pool_size <= sampler.largest_task.pool_size


def test_a_cached_bank_still_opens():
    ((_, cached),), stored = cached_banks(), load_bank("embeddings.npz")
    assert (cached.class_names, cached.split, cached.test_copies) == (("blue", "red"), "seeded", 0)
    for name, array in stored.arrays.items():
        np.testing.assert_array_equal(cached.arrays[name], array)


def test_a_folder_gets_the_new_split_from_its_cached_vectors(no_embedding):
    new = gym.make("APL-Custom-v0", data="photos", learner="residual", views=0, precision="fp32").unwrapped.bank
    old = load_bank("embeddings.npz")
    assert (new.class_names, new.split) == (old.class_names, "by content")
    assert set(new.pool_names) != set(old.pool_names)
    assert labelled_vectors(new) == labelled_vectors(old)


def labelled_vectors(bank):
    return sorted((bank.labels[part][row], *x) for part, some in bank.embeddings.items() for row, x in enumerate(some))


@pytest.mark.parametrize("name", ["classifier-coop", "classifier-residual"])
def test_a_classifier_gives_its_probabilities(name):
    found = apl_gym.Classifier.load(f"{name}.safetensors").probabilities(features())
    np.testing.assert_allclose(found, EXPECTED[name], atol=1e-4)


def test_prompts_give_their_logits(clip):
    prompts = apl_gym.Prompts.load("prompts.safetensors")
    np.testing.assert_allclose(prompts.logits(features()).detach().cpu(), EXPECTED["prompts"], atol=0.2)


def test_a_labelling_project_keeps_its_answers_settings_and_open_batch(no_embedding):
    with apl_agents.Labeller("photos", store="apl-labels.sqlite") as labeller:
        found = {"answers": dict(labeller.labels()), "open": [question.name for question in labeller.ask()]}
        assert found | {"classes": list(labeller.classes)} == EXPECTED["labels"]
        assert (labeller.agent_name, labeller.settings.learner) == ("margin", "residual")
        assert labeller.settings.backbone == "ViT-B-32:openai"  # not the default
        assert labeller.progress().skipped == 1


def test_trained_weights_open():
    env = gym.make("APL-Demo-v0", learner="residual", initial_labels=10)
    obs, _ = env.reset(seed=0)
    trained, shipped = (
        apl_agents.make("learned", env, seed=0, **settings).compute_action(obs)
        for settings in ({"checkpoint": "trained/agent.safetensors"}, {})
    )
    assert (trained > 0).sum() == 10
    assert not np.array_equal(trained, shipped)


def test_a_training_folder_goes_on():
    command = "train --agent learned --data demo --episodes 64 --check-every 0 --rounds 2 --out trained"
    apl(*command.split())
    assert sorted(path.name for path in Path("trained").glob("checkpoint-*")) == [
        "checkpoint-00000032.safetensors",
        "checkpoint-00000064.safetensors",
    ]


def test_a_results_folder_is_reported():
    apl("report", "results")
    page = Path("results/report/index.html").read_text(encoding="utf-8")
    for row in results(round="1"):
        assert row["agent"] in page
        assert f"{100 * float(row['accuracy']):.1f}" in page


def test_a_noise_study_keeps_its_rows():
    command = "noise --noise pair --noise-rate 0.25 --shots 1 --training plain --seeds 1"
    apl(*command.split())
    *kept, new = results("results/noise.csv")
    assert kept == results(RELEASED / "results" / "noise.csv")
    assert new["shots"] == "1"


def test_an_experiment_file_runs():
    command = "compare experiment.toml --data demo --learner residual --rounds 1 --seeds 1 --out again"
    apl(*command.split())
    assert {row["round"] for row in results("again/results.csv")} == {"0", "1"}
