"""A user's own learner or agent, and the files that must never make us import one."""

import sys
from pathlib import Path

import pytest
import safetensors.numpy
from commands import apl
from labelling.colours import answer_batch, truth
from safetensors import safe_open
from support import made_up_bank, made_up_env

from apl_app.page import server
from apl_gym.backbones.loading import load_backbone
from apl_gym.core.learner import Learner
from apl_gym.errors import AplError, InputError
from apl_gym.learners.classifier import Classifier
from apl_gym.learners.prompts import Prompts
from apl_gym.utils.plugins import load_plugin

LEARNER = """
import apl_gym
from own_scale import SCALE

FITS = []

class Means(apl_gym.Learner):
    def fit(self, ids, targets, weights):
        FITS.append(len(ids))
        self.means = SCALE * targets.T @ self.pool.features(ids) / targets.sum(0).clamp(min=1)[:, None]

    def logits(self, features):
        return features @ self.means.T

    def snapshot(self):
        return {"means": self.means}

    def restore(self, snapshot):
        self.means = snapshot["means"]

class Exported(Means):
    def head(self):
        return apl_gym.TextHead(weights=self.means)
"""
AGENT = """
from apl_agents.heuristics.simple import Entropy

class Mine(Entropy):
    pass
"""
MODULES = {
    "own_means": LEARNER,
    "own_scale": "SCALE = 5.0",
    "own_picker": AGENT,
    "unwanted": "open('ran', 'w').close()",
}


def forget_modules():
    for name in MODULES:
        sys.modules.pop(name, None)


@pytest.fixture(autouse=True)
def own_modules(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)  # an edit within the second would go unnoticed
    for name, text in MODULES.items():
        Path(f"{name}.py").write_text(text)
    yield
    forget_modules()
    assert not Path("ran").exists()


def rewrite_metadata(file, **changes):
    with safe_open(file, "np") as opened:
        metadata = opened.metadata()
    file.write_bytes(safetensors.numpy.save(safetensors.numpy.load(file.read_bytes()), metadata | changes))


def test_the_commands_label_and_export_with_your_own_learner(start, photos, monkeypatch):
    monkeypatch.setattr(server, "serve", lambda *_: None)
    Path("known.csv").write_text("path,label\nred-0.png,red\ngreen-0.png,green\nblue-0.png,blue")
    start(store="other.sqlite").ask()  # fills the cache, or the first fit would have only some of the images
    own = ["--learner", "own_means:Exported"]
    printed = apl("label", "photos", "--import", "known.csv", *own, "--port", "0", "--no-browser")
    assert "apl export photos --learner own_means:Exported" in printed
    assert "Warning" not in apl("export", "photos", *own)
    assert sys.modules["own_means"].FITS == [3]  # the export took up the stored fit
    predictions = Classifier.load("export").predict(photos)
    assert [each.label for each in predictions] == [truth(each.path) for each in predictions]


def test_a_learner_without_a_head_exports_all_but_the_classifier(start, monkeypatch):
    monkeypatch.setattr("apl_gym.labelling.project._PREDICTION_BATCH", 10)
    labeller = start(learner="own_means:Means")
    answer_batch(labeller)
    labeller.none_of_these("red-0.png")
    with pytest.raises(AplError, match=r"labels.csv and predictions.csv are written.*needs a `head`"):
        labeller.export("out")
    assert sorted(file.name for file in Path("out").iterdir()) == ["labels.csv", "predictions.csv"]
    found, expected = labeller.predictions(), start(learner="own_means:Exported").predictions()
    assert [(each.path, each.label) for each in found] == [(each.path, each.label) for each in expected]
    assert [each.confidence for each in found] == pytest.approx([each.confidence for each in expected], abs=1e-3)


@pytest.mark.parametrize("edited", ["own_means.py", "own_scale.py"])
def test_an_edited_learner_does_not_take_up_its_stored_fit(start, edited):
    def after_a_restart():
        forget_modules()
        return start(learner="own_means:Exported").predictions(), sys.modules["own_means"].FITS

    answer_batch(labeller := start(learner="own_means:Exported"))
    before = labeller.predictions()
    assert after_a_restart() == (before, [])
    Path(edited).write_text(Path(edited).read_text() + "\nSCALE = 1.0\n")
    after, fits = after_a_restart()
    assert (after != before, fits) == (True, [4])


@pytest.mark.parametrize("as_object", [False, True])
def test_a_learner_given_as_a_class_or_an_object_takes_up_no_stored_fit(start, as_object):
    def opened():
        forget_modules()
        learner = load_plugin("own_means:Exported", "learner", Learner)
        return start(learner=learner() if as_object else learner)

    answer_batch(labeller := opened())
    before = labeller.predictions()
    Path("own_scale.py").write_text("SCALE = 1.0")
    assert (opened().predictions() != before, sys.modules["own_means"].FITS) == (True, [4])


def test_a_remembered_learner_is_not_loaded_and_an_export_says_so(start):
    labeller = start(learner="own_means:Exported")
    answer_batch(labeller)
    batch = labeller.ask()
    forget_modules()
    for _ in range(2):
        assert "The learner is 'transductive' now, not 'own_means:Exported'" in apl("export", "photos")
    assert "own_means" not in sys.modules
    assert labeller.batch() == batch  # a page that is open goes on undisturbed
    start(learner="residual")
    assert "Warning" not in apl("export", "photos")


def test_a_remembered_agent_is_not_loaded(start, recwarn):
    for _ in range(2):
        assert type(start(agent="own_picker:Mine").agent).__name__ == "Mine"
    assert not recwarn
    forget_modules()
    with pytest.warns(UserWarning, match="The agent is 'herding' now, not 'own_picker:Mine'.*--agent"):
        assert start().agent_name == "herding"
    assert "own_picker" not in sys.modules


@pytest.mark.filterwarnings("ignore:The .* now, not 'unwanted")
def test_a_store_cannot_name_a_module_to_import(start):
    database = start(query_size=3).database
    settings, name = database.fact("settings"), "unwanted:Anything"
    settings["choices"] |= {"learner": name, "reward": name, "oracle": name, "wrappers": [name], "rules": [name]}
    database.set_fact("settings", settings)
    database.set_fact("agent", [name, {}])
    apl("export", "photos")
    labeller = start(None, query_size=3)
    assert len(answer_batch(labeller)) == len(labeller.ask()) == 3
    used = labeller.settings
    assert (labeller.agent_name, used.learner, used.reward, used.oracle) == ("herding", "transductive", "hybrid", None)
    assert (used.wrappers, used.rules) == ((), ())


def test_a_classifier_or_prompts_file_cannot_name_a_module_to_import(start, tiny_clip, tmp_path):
    file = start().export("out")[-1]
    rewrite_metadata(file, head="unwanted:Head")
    with pytest.raises(InputError, match="unwanted:Head"):
        Classifier.load(file)

    texts = [f"a photo of a {name}." for name in made_up_bank().class_names]
    bank = made_up_bank(text=load_backbone(tiny_clip).encode_text(texts).numpy(), backbone=tiny_clip)
    env = made_up_env(bank, learner="coop", initial_labels=4, prompt={"steps": 1})
    env.reset(seed=0)
    env.learner.prompts.save(file := tmp_path / "prompts.safetensors")
    rewrite_metadata(file, backbone="unwanted:Model")
    with pytest.raises(AplError, match="no pretrained model called 'unwanted'"):
        Prompts.load(file)
