import csv
import io
import json
import shutil

import numpy as np
import pytest
import safetensors.numpy
import torch
from labelling.colours import answer_batch, swatch, truth
from PIL import Image
from safetensors import safe_open
from stand_in_device import ELSEWHERE, StandIn
from support import made_up_bank, made_up_env, play, unit
from typer.testing import CliRunner

from apl_app.cli import app
from apl_gym.backbones import loading
from apl_gym.backbones.loading import load_backbone
from apl_gym.core import pool
from apl_gym.errors import BackboneError, InputError
from apl_gym.labelling import embeddings
from apl_gym.learners import classifier
from apl_gym.learners.classifier import Classifier
from apl_gym.learners.registry import LEARNERS, declared_needs


def run(*words):
    return CliRunner().invoke(app, list(map(str, words)))


@pytest.fixture
def saved(start, tmp_path):
    labeller = start()
    answer_batch(labeller)
    return labeller.export(tmp_path / "out")[-1]


@pytest.mark.parametrize("learner", [name for name in LEARNERS if not declared_needs(name)])
def test_a_simulated_episodes_learner_gives_the_same_probabilities_after_saving(tiny_clip, tmp_path, learner):
    bank = made_up_bank(per_class=6)
    text = load_backbone(tiny_clip).encode_text([f"a photo of a {name}." for name in bank.class_names]).numpy()
    env = made_up_env(bank := made_up_bank(per_class=6, text=text, backbone=tiny_clip), learner=learner, rounds=1)
    info = play(env)[-1][-1]
    Classifier.of(env).save(tmp_path / "model.safetensors")
    loaded = Classifier.load(tmp_path / "model.safetensors")
    with torch.no_grad():
        expected = env.learner.logits(torch.tensor(bank.test)).softmax(dim=1)
    np.testing.assert_allclose(loaded.probabilities(3 * bank.test), expected, atol=1e-4)
    assert np.mean(loaded.probabilities(bank.test).argmax(axis=1) == bank.test_labels) == pytest.approx(
        info["accuracy"]
    )
    assert (loaded.class_names, loaded.backbone) == (bank.class_names, tiny_clip)


def test_prompts_go_on_from_their_last_fit_after_a_restart(start, tiny_clip, tmp_path):
    """So an export in another process is the classifier that the page was using."""
    keywords = {"learner": "coop", "backbone": tiny_clip, "prompt": {"steps": 2}}
    steady = start(store=tmp_path / "steady.sqlite", **keywords)
    for _ in range(3):
        assert answer_batch(steady) == answer_batch(start(**keywords))
    assert start(None).predictions() == steady.predictions() == start(None).predictions()
    at_once = start(store=tmp_path / "once.sqlite", labels=steady.export(tmp_path)[0], **keywords)
    assert at_once.predictions() != steady.predictions()


def test_prompts_of_another_revision_are_learned_again_from_the_answers(start, tiny_clip, tmp_path, monkeypatch):
    keywords = {"learner": "coop", "backbone": tiny_clip, "prompt": {"steps": 2}}
    with monkeypatch.context() as earlier:
        earlier.setattr("apl_gym.labelling.fitting.REVISION", 1)
        old = start(**keywords)
        for _ in range(2):
            answer_batch(old)
        before, labels = old.predictions(), old.export(tmp_path)[0]
    afresh = start(store=tmp_path / "afresh.sqlite", labels=labels, **keywords).predictions()
    confidences = [[each.confidence for each in some] for some in (start(**keywords).predictions(), afresh, before)]
    assert confidences[0] == pytest.approx(confidences[1], abs=1e-4) != confidences[2]


def test_the_commands_agree_with_the_labeller(start, photos, tmp_path, monkeypatch):
    labeller = start(learner="residual", template="so {}.")
    answer_batch(labeller)
    before = [[each.path, each.label, str(round(each.confidence, 4))] for each in labeller.predictions()]
    assert "4 of 36 images" in run("export", photos, "--out", tmp_path / "out").stdout
    table = list(csv.reader(io.StringIO((tmp_path / "out/predictions.csv").read_text(encoding="utf-8-sig"))))
    assert [row[:3] for row in table[1:]] == before
    assert {row[0]: row[3] for row in table[1:] if row[3]} == labeller.labels()
    monkeypatch.setenv("APL_CACHE", str(tmp_path / "another machine"))
    monkeypatch.chdir(photos)
    printed = list(csv.reader(io.StringIO(run("predict", tmp_path / "out", ".").stdout)))
    assert printed == [["path", "prediction", "confidence"], *before]
    (mine := tmp_path / "mine.csv").write_text("my notes")
    assert "is kept as" in run("predict", tmp_path / "out", ".", "--out", mine).stderr
    assert (tmp_path / "mine-1.csv").read_text() == "my notes"
    assert "no module 'absent'" in run("predict", tmp_path / "out", ".", "--head", "absent:Mine").stderr
    assert "no answers" in run("export", tmp_path / "out").stderr
    assert not list((tmp_path / "out").glob("*.sqlite"))


def test_the_labels_are_exported_even_without_the_model(start, photos, tmp_path, monkeypatch):
    def no_model(*_):
        raise BackboneError("It is not here.")

    start().tell("red-0.png", "red")
    monkeypatch.setenv("APL_CACHE", str(tmp_path / "another machine"))
    monkeypatch.setattr(loading, "load_backbone", no_model)
    result = run("export", photos, "--out", tmp_path / "out")
    assert (result.exit_code, "labels.csv is written" in result.stderr) == (1, True)
    assert '"red-0.png","red"' in (tmp_path / "out" / "labels.csv").read_text(encoding="utf-8")


def test_predict_takes_files_folders_and_pictures_in_order(saved, photos):
    model, file = Classifier.load(saved.parent), photos / "blue-1.png"
    first, second, third, *rest = model.predict([file, swatch("red", 0), Image.open(file), photos])
    assert (first.path, first.label, second.path, second.label) == (str(file), "blue", None, "red")
    assert third.confidence == pytest.approx(first.confidence)
    assert [each.label for each in rest] == [truth(each.path) for each in rest]
    assert (len(rest), len(model.predict(file)), model.predict([])) == (36, 1, [])
    with pytest.raises(InputError, match=r"missing\.png: No such file"):
        model.predict([file, photos / "missing.png"])
    with pytest.raises(InputError, match=r"shape \(n, 12\)"):
        model.probabilities(np.ones((2, 5)))


def test_a_moved_backbone_is_taken_and_another_is_refused(start, photos, tiny_clip, tiny_siglip, tmp_path):
    moved = shutil.copytree(tiny_clip, tmp_path / "moved")
    labeller = start(backbone=tiny_clip)
    answer_batch(labeller)
    saved = labeller.export(tmp_path)[-1]
    labels = [each.label for each in Classifier.load(saved, backbone=str(moved)).predict(photos)]
    assert labels == [each.label for each in labeller.predictions()]
    with pytest.raises(InputError, match="not that model"):
        Classifier.load(saved, backbone=tiny_siglip).predict(photos)


@pytest.mark.parametrize(
    ("facts", "tensors", "message"),
    [
        ({"format": "other"}, {}, "not a classifier"),
        ({"version": "2"}, {}, "later apl-gym"),
        ({"head": "cubic"}, {}, "not known here"),
        ({"class_names": '["one", "two"]'}, {}, "damaged"),
        ({"facts": "{"}, {}, "damaged"),
        ({}, {"head.bias": np.full(3, np.nan, np.float32)}, "damaged"),
        ({}, {"head.mean": np.zeros(5, np.float32)}, "damaged"),
    ],
)
def test_a_faulty_file_is_refused(saved, facts, tensors, message):
    with safe_open(saved, "np") as file:
        metadata = file.metadata()
    content = safetensors.numpy.save(safetensors.numpy.load(saved.read_bytes()) | tensors, metadata | facts)
    saved.write_bytes(content)
    with pytest.raises(InputError, match=message):
        Classifier.load(saved)
    saved.write_bytes(content[:-9])
    with pytest.raises(InputError, match="Cannot read"):
        Classifier.load(saved)


def test_version_1_as_documented_opens(tmp_path):
    text = unit(np.eye(2, 3))
    metadata = {"format": "apl-gym classifier", "version": "1", "head": "text", "facts": "{}", "precision": "auto"}
    metadata |= {"class_names": json.dumps(["a", "b"]), "backbone": "", "template": ""}
    safetensors.numpy.save_file({"text": text, "head.weights": np.log(np.float32(3)) * text}, tmp_path / "m", metadata)
    model = Classifier.load(tmp_path / "m")
    np.testing.assert_allclose(model.probabilities([[0, 2, 0]]), [[0.25, 0.75]], atol=1e-6)
    with pytest.raises(InputError, match="Cannot read"):
        Classifier.load("~no such user/m")
    with pytest.raises(InputError, match="--backbone"):
        model.predict(swatch("red", 0))


def test_on_a_stand_in_device_the_questions_and_the_export_are_the_cpus(start, tmp_path, monkeypatch):
    def session(name):
        labeller = start(None, made_up_bank(), learner="residual")
        for _ in range(2):
            *batch, stray = labeller.ask()
            labeller.none_of_these(stray)
            for question in batch:
                labeller.tell(question, f"thing {int(question.name) // 30}")
        labeller.review()
        return labeller.labels(), Classifier.load(labeller.export(tmp_path / name)[-1]).probabilities(np.eye(16))

    labels, probabilities = session("here")
    monkeypatch.setitem(pool._RESIDENT_BYTES, ELSEWHERE.type, 1 << 30)
    for module in (embeddings, classifier):
        monkeypatch.setattr(module, "choose_device", lambda _: ELSEWHERE)
    for name in ("tensor", "as_tensor"):  # asked for a meta tensor, they would drop a list's values
        make = getattr(torch, name)
        monkeypatch.setattr(torch, name, lambda data, device=None, make=make, **more: make(data, **more).to(device))
    monkeypatch.setattr(torch.Tensor, "new_tensor", lambda old, data: torch.tensor(data, old.device, dtype=old.dtype))
    with StandIn() as device:
        found = session("elsewhere")
    assert (device.operations > 100, found[0]) == (True, labels)
    np.testing.assert_allclose(found[1], probabilities, atol=1e-3)
