import shutil

import numpy as np
import pytest
import typer
from data.trees import class_folders, named_set, write_lines
from support import made_up_bank
from typer.testing import CliRunner

from apl_app.commands.datasets import data, embed
from apl_gym.bank.npz import load_bank, save_bank
from apl_gym.errors import InputError

app = typer.Typer()
app.command()(data)
app.command()(embed)


def run(*words):
    result = CliRunner().invoke(app, list(map(str, words)), env={"COLUMNS": "250"})
    return " ".join(result.stdout.split()), result.exception


def test_data_shows_what_it_understood_without_a_model(tmp_path, model):
    folder = class_folders(tmp_path / "zoo", ("[bold]cat", ":dog:"))
    write_lines(folder / "[red]notes.txt", ["x"])
    output, error = run("data", folder)
    assert (error, model.loads) == (None, 0)
    assert "zoo: 2 classes; pool 8, val 7, test 5 Split: by content" in output
    assert ":dog: 3 3 4 [bold]cat 5 4 1" in output
    assert "Skipped, not images: [red]notes.txt" in output
    assert "Copies" not in output
    shutil.copy(folder / ":dog:/0.png", folder / ":dog:/again.png")
    assert "Copies and near copies of other images: 1 " in run("data", folder)[0]
    (folder / ":dog:/bad.jpg").touch()
    output, error = run("data", folder)
    assert "Unreadable: 1 :dog:/bad.jpg: the file is empty" in output
    assert isinstance(error, InputError)


def test_data_describes_an_embedding_file(tmp_path):
    bank = made_up_bank()
    bank.test[0] = bank.pool[7]
    save_bank(bank, tmp_path / "mine.npz")
    output, _ = run("data", tmp_path / "mine.npz")
    assert "mine: 4 classes; pool 120, val 120, test 120" in output
    assert "16 dimensions, 2 views, 0 training views" in output
    assert "in the test set too, which flatters accuracy: 7." in output


def test_embed_fills_the_cache_that_the_environment_reads(tmp_path, model, opened, assert_same):
    root = named_set(tmp_path / "root", "dtd")
    flags = ("--data-root", root, "--backbone", "some/model", "--views", 1, "--pool-size", 9)
    output, error = run("embed", "--data", "dtd", *flags, "--out", tmp_path / "out.npz")
    assert error is None
    assert "not the published one" in output
    model.loads = 0
    with pytest.warns(UserWarning, match="not the published one|has 3 classes"):
        bank = opened("dtd", data_root=root, backbone="some/model", views=1, pool_size=9)
    assert (model.loads, bank.template) == (0, "{} texture.")
    assert_same(load_bank(tmp_path / "out.npz"), bank, but=("name", "notes"))
    assert "is our own, not the published one" in bank.notes[0]
    output, _ = run("data", "--data-root", root)
    assert f"dtd 47 {root / 'dtd/images'} pets 37 absent" in output
    assert "dtd some/model 9 1" in output


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([], "Give the data once"),
        (["zoo", "--out", "bank.csv"], "ends in .npz"),
        (["zoo", "--out", "mine.npz/bank.npz"], "not a folder"),
        (["mine.npz", "--pool-size", 5, "--out", "mine.npz"], "overwrite the data itself"),
        (["mine.npz", "--backbone", "RN50"], "embedded already"),
        (["zoo", "--views", -1], "views=-1"),
        (["zoo", "--template", "a photo"], "needs one"),
    ],
)
def test_embed_refuses_before_the_long_work(tmp_path, model, monkeypatch, words, message):
    monkeypatch.chdir(tmp_path)
    class_folders(tmp_path / "zoo", count=2)
    save_bank(made_up_bank(), "mine.npz")
    _, error = run("embed", *words)
    assert isinstance(error, InputError)
    assert message in str(error)
    assert model.loads == 0


@pytest.mark.parametrize(("file", "images"), [("dtd-72px", "dtd/images"), ("eurosat-20pct", "eurosat/2750")])
def test_real_images_give_the_reference_vectors(shared_data, siglip, tmp_path, file, images):
    reference = load_bank(shared_data / f"{file}.npz")
    rows = [0, 700, 1400, 1800]
    labels = reference.pool_labels[rows]
    lines = [
        f"{name},{reference.class_names[n]},train" for name, n in zip(reference.pool_names[rows], labels, strict=True)
    ]
    in_test = f"{reference.pool_names[1]},{reference.class_names[0]},test"
    write_lines(tmp_path / "part.csv", ["path,label,split", *lines, in_test])
    flags = ("--data-root", shared_data / images, "--backbone", siglip, "--template", reference.template, "--views", 0)
    assert run("embed", tmp_path / "part.csv", *flags, "--out", tmp_path / "part.npz")[1] is None
    bank = load_bank(tmp_path / "part.npz")
    assert np.einsum("nd,nd->n", bank.pool, reference.pool[rows], dtype=float).min() > 0.99
    assert np.einsum("kd,kd->k", bank.text, reference.text[labels]).min() > 0.99
