"""Learners that need more than embeddings: what the bank keeps for them, the refusals, and their exports."""

import copy
import itertools
import pickle
import shutil
from dataclasses import replace

import gymnasium
import numpy as np
import pytest
import torch
from commands import apl
from PIL import Image
from stand_in_device import StandIn, send_envs_elsewhere
from support import COLOURS, made_up_bank, made_up_env, paint_data_set, play

from apl_agents import Labeller
from apl_bench.runner.identity import bank_fingerprint
from apl_bench.runner.planning import locate_files
from apl_gym import Classifier, Learner, check_learner
from apl_gym.backbones.base import Backbone
from apl_gym.bank.bank import check_bank
from apl_gym.bank.npz import load_bank, save_bank
from apl_gym.core.pool import Samples
from apl_gym.errors import InputError
from apl_gym.learners.plot import PLOT

QUICK = {"prompt": {"steps": 2, "batch_size": 3}, "upl": {"prompts": 2}, "xpl": {"ratio": 1, "threshold": 0.4}}
LEARNERS = ["upl_star", "plot", "xpl"]


class Colours(Learner):
    """A plug-in that classifies pixels by each class's mean colour."""

    reads = "images"

    def fit(self, ids, targets, weights):
        colours = self.pool.inputs(ids, "images").mean(dim=(2, 3))
        self.means = (targets.T * weights) @ colours / (targets.T @ weights).clamp(min=1e-6)[:, None]

    def logits(self, features):
        return -torch.cdist(features.mean(dim=(2, 3)), self.means)


@pytest.fixture
def make(painted_env, tiny_siglip):
    def make(learner, **keywords):
        teachers = {"teachers": tiny_siglip} if learner == "upl_star" else {}
        return painted_env(learner, **QUICK | teachers | keywords)

    return make


@pytest.fixture
def full_bank(painted_env, tiny_siglip):
    return painted_env("residual", local_features=True, keep_images=True, teachers=tiny_siglip, train_views=2).bank


def test_a_plug_in_gets_the_images_that_it_declares(painted_env, tiny_clip):
    check_learner(Colours, backbone=tiny_clip)
    *_, (_, reward, info) = play(
        painted_env(Colours, shots=1, reward="accuracy", rules="margin", ust={"check_names": False})
    )
    assert (info["accuracy"], info["pseudo_accuracy"], reward) == (1, 1, 0)
    assert info["pseudo_labels"] > 0


@pytest.mark.parametrize(
    ("learner", "words"),
    [
        ("plot", "needs local features, which 'custom' lacks.*apl embed --local-features"),
        ("xpl", "needs the images themselves"),
        ("upl_star", "needs the logits of other backbones.*apl embed --teachers"),
        (Colours, "'Colours' needs the images"),
    ],
)
def test_a_bank_that_lacks_it_is_refused_before_the_model_is_loaded(learner, words):
    with pytest.raises(InputError, match=words):
        made_up_env(made_up_bank(backbone="/no/such/model"), learner=learner)


@pytest.mark.parametrize(
    ("declared", "words"),
    [
        ({"needs": ("image",)}, "'image'.*'images'"),
        ({"reads": "pixels"}, "'pixels'"),
        ({"reads": "embeddings"}, "must declare"),
    ],
)
def test_a_wrong_declaration_is_named(painted_env, declared, words):
    with pytest.raises(InputError, match=words):
        play(painted_env(type("Wrong", (Colours,), declared)))


@pytest.mark.parametrize("learner", LEARNERS)
def test_the_labelling_tool_says_why_it_cannot(learner, painted):
    with pytest.raises(InputError, match="the labelling tool keeps only embeddings"):
        Labeller(painted, list(COLOURS), learner=learner, store=":memory:")


def test_bare_embeddings_cannot_be_classified_by_such_a_learner(make):
    (env := make("plot", shots=1)).reset(seed=0)
    with pytest.raises(InputError, match="reads local_features"):
        env.episode.logits(Samples(*env.episode.pool.samples(np.arange(3))))


def test_local_features_take_one_pass_and_leave_the_embeddings_as_they_were(painted_env, tmp_path, monkeypatch):
    monkeypatch.setenv("APL_CACHE", str(tmp_path))
    plain, counts, encode = painted_env("residual", views=0).bank, [], Backbone.encode_local
    monkeypatch.setattr(Backbone, "encode_images", lambda *_: pytest.fail("a second pass"))
    monkeypatch.setattr(
        Backbone, "encode_local", lambda model, images: (counts.append(len(images)), -encode(model, images))[1]
    )
    painted_env("plot", views=0)
    bank = painted_env("plot", views=1).bank
    assert sum(counts) == 60 + 36
    np.testing.assert_array_equal(bank.pool, plain.pool)
    assert (plain.pool_local, bank.pool_views_local.shape) == (None, (36, 1, 16, 16))


@pytest.mark.parametrize(
    "keywords", [{}, {"pool_size": 20, "val_size": 0, "test_size": 7}, {"junk": 0.3, "long_tail": 2}, "tasks"]
)
def test_all_that_is_kept_stays_with_its_image(full_bank, tiny_clip, keywords):
    if keywords == "tasks":
        tasks = {"classes": 2, "pool_per_class": (6, 6), "families": "clean"}
        env = gymnasium.make("APL-Tasks-v0", data=full_bank, learner="plot", tasks=tasks, **QUICK)
    else:
        env = made_up_env(full_bank, learner="plot", precision="fp32", **keywords)
    env.reset(seed=0)
    env = env.unwrapped.current if keywords == "tasks" else env
    bank, pool, ids = env.bank, env.episode.pool, np.arange(6)
    model = pool.classes.backbone
    expected = model.encode_local(pool.inputs(ids, "images"))
    torch.testing.assert_close(pool.inputs(ids, "local_features").cpu(), expected, atol=0.02, rtol=0)
    rows = np.linalg.norm(pool.features(ids).cpu().numpy()[:, None] - full_bank.pool, axis=2).argmin(axis=1)
    classes = [full_bank.class_names.index(name) for name in bank.class_names]
    np.testing.assert_array_equal(pool.teacher_logits(ids).cpu(), full_bank.pool_teacher_logits[rows][..., classes])
    part = "val" if bank.test is None else "test"
    for (path, _), local, label in zip(
        *(bank.arrays[f"{part}_{name}"] for name in ("files", "local", "labels")), strict=True
    ):
        assert bank.class_names[label] in path
        np.testing.assert_allclose(
            model.encode_local(model.preprocess(Image.open(path))[None])[0, 1:], local, atol=0.02
        )


def test_each_view_has_its_own_places(tmp_path, monkeypatch, painted_env):
    monkeypatch.setenv("APL_CACHE", str(tmp_path))
    monkeypatch.setattr(
        Backbone, "encode_local", lambda model, images: model.encode_images(images)[:, None].repeat(1, 3, 1)
    )
    bank = painted_env("plot", views=2, train_views=2, pool_size=4, val_size=0, test_size=2).bank
    for name in ("pool", "pool_views", "pool_train_views", "test"):
        np.testing.assert_array_equal(bank.arrays[f"{name}_local"][..., 0, :], bank.arrays[name], err_msg=name)


def test_a_drawn_task_treats_places_and_teachers_as_it_treats_embeddings_and_names(full_bank):
    vectors = {name: array for name, array in full_bank.arrays.items() if f"{name}_local" in full_bank.arrays}
    places = {f"{name}_local": array[..., None, :] for name, array in vectors.items()}
    bank = replace(full_bank, **places, pool_teacher_logits=np.tile(full_bank.text[:, 0], (36, 1, 1)))
    env = gymnasium.make("APL-Tasks-v0", data=bank, tasks={"classes": 3}, near_copies=0.3, misleading_names=1)
    env.reset(seed=0)
    task = env.unwrapped.current.bank
    np.testing.assert_allclose(task.pool_local[:, 0], task.pool, atol=1e-6)
    np.testing.assert_array_equal(task.pool_teacher_logits[0, 0], task.text[:, 0])
    assert not [name for name in env.unwrapped.sources[0].bank.arrays if name.startswith("test")]


@pytest.mark.parametrize("learner", ["plot", "xpl"])
@pytest.mark.parametrize("schedule", ["fast", "paper"])
def test_only_the_fast_schedule_carries_the_prompts_over(make, learner, schedule):
    prompt = {"schedule": schedule, "steps": 1, "epochs": 1, "learning_rate": 1e-5, "batch_size": 30}
    (env := make(learner, shots=1, prompt=prompt)).reset(seed=0)
    before = env.learner.snapshot()
    env.step(np.ones(36))
    after = env.learner.snapshot()
    assert all(torch.allclose(after[name], before[name], atol=1e-3) for name in before) == (schedule == "fast")


def test_no_images_are_an_empty_batch_and_a_misspelt_form_is_refused(full_bank):
    (env := made_up_env(full_bank)).reset(seed=0)
    assert env.episode.pool.inputs(np.arange(0), "images").shape == (0, 3, 32, 32)
    with pytest.raises(InputError, match=r"'local'.*local_features"):
        env.episode.pool.inputs(np.arange(2), "local")


def test_deep_images_are_predicted_at_the_scale_of_training(make, tmp_path):
    rng = np.random.default_rng(0)
    for part, name, number in itertools.product(("train", "test"), ("dark", "light"), range(3)):
        (folder := tmp_path / "deep" / part / name).mkdir(parents=True, exist_ok=True)
        values = rng.integers(200, size=(8, 8)) + 3000 * (name == "light")
        Image.fromarray(values.astype(np.uint16)).save(folder / f"{number}.png")
    (env := make("xpl", data=tmp_path / "deep", shots=3, rounds=0)).reset(seed=0)
    expected = env.episode.logits(env.episode.pool.samples(env.episode.answers.ids)).softmax(dim=1).amax(dim=1)
    found = Classifier.of(env).predict(env.bank.pool_files[env.labelled_rows, 0].tolist())
    np.testing.assert_allclose([each.confidence for each in found], expected, atol=1e-4)


def test_the_commands_embed_show_and_study_what_a_learner_needs(painted, tiny_clip, tiny_siglip, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    flags = f"--backbone {tiny_clip} --local-features --teachers {tiny_siglip} --views 0 --out all.npz"
    apl("embed", str(painted), *flags.split())
    shown = " ".join(apl("data", "all.npz").split())
    assert "16 local features of each image" in shown
    assert "the logits of the teachers" in shown
    monkeypatch.setattr(PLOT, "default_settings", lambda preset: {"prompt": {"context": "shared", "steps": 31}})
    flags = "--data all.npz --learner plot --training plain --noise symmetric --noise-rate 0 --shots 1 --seeds 1"
    apl("noise", *flags.split())
    assert '""prompt.steps"": 31' in next(tmp_path.rglob("noise.csv")).read_text()


def test_teachers_are_found_beside_an_experiments_file(tmp_path):
    (tmp_path / "mine").mkdir()
    located, _ = locate_files({"teachers": ["./mine", "ViT-B/16"]}, tmp_path / "experiment.toml")
    assert located == {"teachers": [str(tmp_path / "mine"), "ViT-B/16"]}


def test_a_near_copy_mixes_its_places_as_it_mixes_its_embedding(full_bank):
    (env := made_up_env(full_bank)).reset(seed=0)
    pool = env.episode.pool.drawn(np.array([0, 20, 0]), np.array([0, 20, 20]), np.array([0, 0, 0.25]))
    first, second, mixed = pool.inputs(np.arange(3), "local_features")
    torch.testing.assert_close(mixed, torch.nn.functional.normalize(0.75 * first + 0.25 * second, dim=-1))
    assert pool.images(np.array([2])) == pool.images(np.array([0]))


def test_an_embedding_file_keeps_all_but_the_paths(full_bank, tmp_path):
    save_bank(full_bank, tmp_path / "full.npz")
    loaded = load_bank(tmp_path / "full.npz")
    assert loaded.teachers == full_bank.teachers
    assert full_bank.arrays.keys() - loaded.arrays.keys() == {"pool_files", "val_files", "test_files"}
    for name, array in loaded.arrays.items():
        np.testing.assert_array_equal(array, full_bank.arrays[name], err_msg=name)


@pytest.mark.parametrize(
    ("name", "change", "words"),
    [
        ("test_local", lambda _: None, "'test' and 'test_local' go together"),
        ("pool_views", lambda _: None, "'pool_views' and 'pool_views_local' go together"),
        ("val_local", lambda array: array[:, :3], r"'val_local' has shape \(9, 3, 16\), but must have \(9, 16, 16\)"),
        ("pool_local", lambda array: array[:, 0], "'pool_local' has shape"),
        ("pool_local", np.zeros_like, "Row 0 of 'pool_local' is all zeros"),
        ("teachers", lambda _: (), "'teachers' and 'pool_teacher_logits' go together"),
        ("pool_teacher_logits", lambda array: array[:, 0], "must have \\(36, 1, 3\\)"),
        ("pool_teacher_logits", lambda array: array * np.nan, "must hold finite"),
    ],
)
def test_arrays_that_do_not_fit_are_refused_in_a_bank_and_in_a_file(full_bank, tmp_path, name, change, words):
    save_bank(bank := replace(full_bank, **{name: change(vars(full_bank)[name])}), tmp_path / "bad.npz")
    for use in (lambda: check_bank(bank), lambda: load_bank(tmp_path / "bad.npz")):
        with pytest.raises(InputError, match=words):
            use()


def test_a_run_is_identified_by_what_the_bank_keeps_and_not_by_where_the_images_lie(
    full_bank, painted_env, painted, tmp_path
):
    changed = [{}, {"test_local": -full_bank.test_local}, {"pool_teacher_logits": -full_bank.pool_teacher_logits}]
    changed.append({"pool_files": full_bank.pool_files[::-1]})
    assert len({bank_fingerprint(replace(full_bank, **each)) for each in changed}) == 4
    here, moved = (
        painted_env("xpl", data=data).bank for data in (painted, shutil.copytree(painted, tmp_path / "moved"))
    )
    assert bank_fingerprint(here) == bank_fingerprint(moved)


def test_an_image_that_changes_meanwhile_is_named(make, painted, tmp_path):
    env = make("xpl", data=shutil.copytree(painted, tmp_path / "copy"), shots=1)
    shutil.copy(painted / "test/blue/0.png", tmp_path / "copy/test/red/0.png")
    with pytest.raises(InputError, match=r"red.0\.png changed"):
        env.reset(seed=0)


@pytest.mark.parametrize("learner", LEARNERS)
def test_neither_the_test_images_nor_unpaid_labels_reach_it(make, full_bank, learner):
    def course(bank):
        steps = play(env := make(learner, data=bank, rounds=1))
        return [(obs["probabilities"].tolist(), reward) for obs, reward, _ in steps], env.labelled_rows

    seen, paid = course(full_bank)
    labels = np.where(np.isin(np.arange(36), paid), full_bank.pool_labels, (full_bank.pool_labels + 1) % 3)
    other = {name.replace("val", "test"): array for name, array in full_bank.arrays.items() if name.startswith("val")}
    with pytest.warns(UserWarning, match="in the test set too"):
        assert course(replace(full_bank, pool_labels=labels, **other))[0] == seen


@pytest.mark.parametrize("learner", LEARNERS)
def test_copies_and_other_devices_play_the_same_episode(make, learner, monkeypatch):
    def last_round(env):
        return env.step(np.ones(36))[0]["probabilities"]

    (env := make(learner, shots=1)).reset(seed=0)
    twins = copy.deepcopy(env), pickle.loads(pickle.dumps(env))
    expected = last_round(env)
    for twin in twins:
        np.testing.assert_allclose(last_round(twin), expected, atol=1e-5)
    send_envs_elsewhere(monkeypatch)
    with StandIn() as device:
        (env := make(learner, shots=1, device="auto", data=env.bank)).reset(seed=0)
        np.testing.assert_allclose(last_round(env), expected, atol=0.02)
    assert device.operations > 100


@pytest.mark.parametrize("learner", LEARNERS)
@pytest.mark.parametrize("has_junk", [False, True])
def test_an_export_predicts_from_images_what_the_learner_does(make, painted, tmp_path, learner, has_junk):
    data = (
        paint_data_set(tmp_path / "data", COLOURS | {"(none of these)": (128, 128, 128)}, [("train", 12)])
        if has_junk
        else painted
    )
    if has_junk:
        shutil.copytree(painted / "test", data / "test")
    (env := make(learner, data=data, initial_labels=30, rounds=1)).reset(seed=0)
    Classifier.of(env).save(tmp_path / "model.safetensors")
    classifier = Classifier.load(tmp_path / "model.safetensors", device="cpu")
    labelled = env.episode.labelled.ids[:5]
    rows = env.labelled_rows[env.episode.answers.labels >= 0][:5]
    files = [data / name for name in env.bank.pool_names[rows]]
    confidence, labels = env.episode.logits(env.episode.pool.samples(labelled)).softmax(dim=1).max(dim=1)
    found = classifier.predict([*files[:4], Image.open(files[4])])
    assert [(each.path, each.label) for each in found] == [
        (path, env.bank.class_names[label]) for path, label in zip([*map(str, files[:4]), None], labels, strict=True)
    ]
    np.testing.assert_allclose([each.confidence for each in found], confidence, atol=0.1 if has_junk else 0.01)
    if has_junk:
        assert classifier.predict(data / "train/(none of these)/0.png")[0].label == "(none of these)"
    elif learner != "upl_star":
        with pytest.raises(InputError, match=r"not embeddings\. Give the images to `predict`"):
            classifier.probabilities(env.bank.test)
