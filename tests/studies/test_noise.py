import csv
import shutil
from collections import Counter

import numpy as np
import pytest
from support import made_up_bank, made_up_env
from typer.testing import CliRunner

from apl_app.cli import app
from apl_bench.studies.noise import NoiseFile
from apl_bench.studies.noise_grid import noise_grid

BANK = made_up_bank()
PARTS = ("pool", "pool_labels", "test", "test_labels", "text", "class_names", "logit_scale")


@pytest.fixture
def study(tmp_path):
    np.savez(data := tmp_path / "=things.npz", **{name: getattr(BANK, name) for name in PARTS})

    def run(*more):
        narrow = "--noise pair --noise-rate 0,50% --shots 6 --training plain,joapr --seeds 1 --set residual.steps=4"
        return CliRunner().invoke(app, ["noise", "--data", str(data), "--out", str(tmp_path), *narrow.split(), *more])

    return run


def rows(folder):
    return list(csv.DictReader((folder / "noise.csv").read_text(encoding="utf-8-sig").splitlines()))


def test_the_default_grid_is_the_supplements():
    noisy = [(eighths / 8, 16) for eighths in (1, 2, 3, 4, 5, 6, 8)] + [(0.5, 2), (0.5, 4), (0.5, 8)]
    expected = [("none", 0, 16)] + [(kind, *rest) for kind in ("symmetric", "pair") for rest in noisy]
    assert sorted(noise_grid()) == sorted(expected)
    assert noise_grid(["pair"], [0.25]) == [("pair", 0.25, 16)]


def test_a_row_is_what_the_env_gives_with_the_auroc_counted_by_pairs(study, tmp_path):
    result = study()
    assert result.exit_code == 0, result.output
    found = rows(tmp_path)
    assert [(row["noise"], row["training"], bool(row["auroc"])) for row in found] == [
        (noise, training, noise == "pair") for noise in ("none", "pair") for training in ("plain", "joapr")
    ]
    for row in found[2:]:
        keywords = {"noise": "pair", "noise_rate": 0.5, "residual": {"steps": 4, "by_gradient": True}}
        env = made_up_env(BANK, training=row["training"], shots=6, rounds=0, **keywords)
        observation, info = env.reset(seed=0)
        trust, labels = env.learner.clean_probabilities, observation["labels"]
        if trust is None:
            features = env.episode.pool.features(observation["labelled_indices"])
            trust = env.learner.logits(features).softmax(dim=1).cpu().numpy()[np.arange(24), labels]
        is_right = BANK.pool_labels[env.labelled_rows] == labels
        assert float(row["auroc"]) == pytest.approx((1 + np.sign(trust[is_right, None] - trust[~is_right]).mean()) / 2)
        assert (float(row["accuracy"]), int(row["wrong_labels"])) == (info["accuracy"], (~is_right).sum())
        assert f"{100 * info['accuracy']:.1f}" in result.output.split("accuracy in %")[1]
    assert float(row["zero_shot"]) == ((BANK.test @ BANK.text.T).argmax(axis=1) == BANK.test_labels).mean()
    assert (row["data"], row["format_version"]) == ("'=things", "1")


def test_a_rerun_adds_only_what_is_missing_also_after_the_file_was_saved_again(study, tmp_path):
    first, file = study(), tmp_path / "noise.csv"
    file.write_bytes(before := b"\xef\xbb\xbf" + file.read_bytes().replace(b"\r\n", b"\n").rstrip())
    again = study().output
    assert again.startswith("0 runs to do")
    assert again.split("\n\n", 1)[1] == first.output.split("\n\n", 1)[1]
    assert study("--seeds", "2").output.startswith("4 runs to do")
    assert study("--set", "robust.warm_up=1").output.startswith("4 runs to do")
    assert file.read_bytes().startswith(before)
    assert len(rows(tmp_path)) == 12


@pytest.mark.filterwarnings("always")
def test_a_warning_that_every_trial_gives_is_shown_once(study):
    result = study("--set", "view_recipe.flip=0")
    assert result.output.count("view_recipe has no effect") == 1


def test_a_file_that_cannot_be_continued_is_left_as_it_is(study, tmp_path):
    study()
    good = (file := tmp_path / "noise.csv").read_bytes()
    for content, message in (
        (b"my,own,notes\n", "its first line"),
        (good.replace(b",1\r\n", b",2\r\n"), "format version '2'"),
        (good.replace(b",24,", b",many,"), "row 2 has 'many' for labels"),
        (good.decode().encode("utf-16"), "UTF-8"),
    ):
        file.write_bytes(content)
        assert message in study().output
        assert file.read_bytes() == content
    file.write_bytes(good)
    with NoiseFile(tmp_path):
        assert "Another study" in study().output


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--noise pairs", "Did you mean 'pair'"),
        ("--noise-rate 50", "from 0 to 1"),
        ("--noise-rate nan", "from 0 to 1"),
        ("--shots 0", "at least one label"),
        ("--shots two", "--shots takes numbers"),
        ("--training jopar", "training='jopar'"),
        ("--learner transductive", "takes gradient steps"),
        ("--set rounds=3", "chooses `rounds` itself"),
        ("--set rules=margin", "chooses `rules` itself"),
    ],
)
def test_a_wrong_flag_is_named_before_anything_is_written(study, tmp_path, flags, message):
    result = study(*flags.split())
    assert (result.exit_code, message in result.output) == (1, True)
    assert not (tmp_path / "noise.csv").exists()


def test_rows_without_a_record_count_as_done(study, tmp_path):
    study()
    before = rows(tmp_path)
    shutil.rmtree(tmp_path / "noise-runs")
    assert study("--seeds", "2").output.startswith("4 runs to do")
    assert [path.name for path in tmp_path.glob("noise-runs/runs/*/seed-*.json")] == ["seed-1.json"] * 4
    assert rows(tmp_path)[:4] == before
    assert [row["seed"] for row in rows(tmp_path)[4:]] == ["1"] * 4


def test_a_stopped_study_keeps_its_rows_and_a_lost_row_comes_from_its_record(study, tmp_path, monkeypatch):
    add = NoiseFile.add

    def stop_at_the_third(file, trial):
        if len(file.trials) == 2:
            raise KeyboardInterrupt
        add(file, trial)

    with monkeypatch.context() as patch:
        patch.setattr(NoiseFile, "add", stop_at_the_third)
        assert study().exit_code != 0
    assert len(rows(tmp_path)) == 2
    records = {path: path.read_bytes() for path in tmp_path.glob("noise-runs/runs/*/seed-0.json")}
    assert len(records) == 3
    assert study().output.startswith("2 runs to do")
    assert len({(row["noise"], row["training"]) for row in rows(tmp_path)}) == len(rows(tmp_path)) == 4
    assert records == {path: path.read_bytes() for path in records}


def test_each_data_set_gets_its_own_rows_and_a_repeated_one_is_played_once(study, tmp_path):
    other = made_up_bank(n_classes=3, seed=1)
    np.savez(tmp_path / "other.npz", **{name: getattr(other, name) for name in PARTS})
    names = ("=things.npz", "other.npz", "=things.npz")
    assert study("--data", ",".join(str(tmp_path / name) for name in names)).output.startswith("8 runs to do")
    assert Counter((row["data"], row["labels"]) for row in rows(tmp_path)) == {
        ("'=things", "24"): 4,
        ("other", "18"): 4,
    }


LEARNER = """
import apl_gym
from apl_gym.learners.residual import GradientResidual


class Mine(GradientResidual):
    def __init__(self):
        super().__init__(apl_gym.ResidualSettings(steps=4))

    def fit(self, ids, *more):
        {}
        super().fit(ids, *more)
"""


def test_an_edited_learner_is_played_again_and_a_failure_is_named(study, tmp_path, write_module):
    flags = ("--learner", "my_learner:Mine", "--training", "gce", "--noise-rate", "0.5")
    write_module("my_learner", LEARNER.format("pass"))
    assert study(*flags).exit_code == 0
    assert study(*flags).output.startswith("0 runs to do")
    write_module("my_learner", LEARNER.format("raise ValueError('my fault')"))
    result = study(*flags)
    assert result.output.startswith("1 runs to do")
    assert (result.exit_code, "gce, seed 0 failed: ValueError: my fault" in result.output) == (1, True)
    assert [row["learner"] for row in rows(tmp_path)] == ["my_learner:Mine"]
