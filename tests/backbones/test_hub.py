"""Models that are replaced under their names, and downloads that fail, against a mock of the Hugging Face hub."""

import dataclasses
import hashlib
import json
import os
import shutil
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import gymnasium as gym
import huggingface_hub.constants
import numpy as np
import pytest
import torch
from commands import apl
from labelling.colours import CLASSES, answer_batch, paint, swatch
from PIL import Image
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from support import made_up_bank

from apl_agents.labeller import Labeller
from apl_gym import Classifier, Prompts
from apl_gym.backbones import hub as hub_module
from apl_gym.backbones import loading
from apl_gym.bank.build import open_bank
from apl_gym.bank.npz import save_bank
from apl_gym.config.env_settings import BankSettings
from apl_gym.errors import BackboneError, InputError
from apl_gym.learners.coop import CoOp


class Handler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.server.requests.append(self.path)
        repo, _, rest = self.path.lstrip("/").partition("/resolve/")
        status, headers, body = 404, {"X-Error-Code": "EntryNotFound"}, b""
        if not rest:  # the API, which transformers asks for optional files
            status, headers, body = 200, {}, b"[]" if "/tree/" in repo else json.dumps({"id": "any"}).encode()
        elif self.server.refusal:
            status, headers = self.server.refusal
        elif repo != "lab/model":
            status, headers = 401, {}  # what the hub tells a visitor who is not logged in
        else:
            files = {path.name: path.read_bytes() for path in sorted(self.server.folder.iterdir())}
            commit = {"X-Repo-Commit": hashlib.sha1(b"".join(files.values())).hexdigest()}
            headers |= commit
            if body := files.get(rest.partition("/")[2], b""):
                status, headers = 200, commit | {"ETag": hashlib.sha1(body).hexdigest()}
        self.send_response(status)
        for name, value in (headers | {"Content-Length": str(len(body))}).items():
            self.send_header(name, value)
        self.end_headers()
        return body

    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def log_message(self, *_):
        pass


def restart():
    """Forget what a process keeps."""
    loading._load.cache_clear()
    hub_module.latest_commit.cache_clear()


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """A hub whose one model, lab/model, has the files in `hub.folder`. No other host can be reached."""
    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.folder, server.requests, server.refusal = tmp_path / "model", [], None
    url, resolve = f"http://127.0.0.1:{server.server_port}", socket.getaddrinfo
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    # These clients keep the endpoint that they were made with, which must not outlive the mock.
    monkeypatch.setattr("huggingface_hub.hf_api.api.endpoint", url)
    monkeypatch.setattr("transformers.utils.hub._hf_api", None, raising=False)
    for name, value in {
        "ENDPOINT": url,
        "HUGGINGFACE_CO_URL_TEMPLATE": url + "/{repo_id}/resolve/{revision}/{filename}",
        "HF_HUB_CACHE": str(tmp_path / "downloads"),
        "HF_HUB_OFFLINE": False,
        "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
    }.items():
        monkeypatch.setattr(huggingface_hub.constants, name, value)
    monkeypatch.setattr("huggingface_hub.utils._http.time.sleep", lambda _: None)
    monkeypatch.setattr(
        socket, "getaddrinfo", lambda host, *rest: resolve(host, *rest) if host == "127.0.0.1" else pytest.fail(host)
    )
    monkeypatch.setenv("APL_CACHE", str(tmp_path / "cache"))
    server.stop = lambda: (server.shutdown(), server.server_close())
    restart()
    yield server
    server.stop()
    restart()


@pytest.fixture
def name(request, hub):
    """The name of a tiny model whose files are in `hub.folder`."""
    kind = getattr(request, "param", "open_clip")
    shutil.copytree(request.getfixturevalue("tiny_siglip" if kind == "transformers" else "tiny_clip"), hub.folder)
    return {"open_clip": "hf-hub:lab/model", "transformers": "lab/model", "folder": str(hub.folder)}[kind]


@pytest.fixture
def photos(tmp_path):
    for part, numbers in {"train": range(3), "test": range(3, 4)}.items():
        for colour in CLASSES:
            (folder := tmp_path / "photos" / part / colour).mkdir(parents=True)
            for number in numbers:
                swatch(colour, number).save(folder / f"{number}.png")
    return tmp_path / "photos"


def fine_tune(folder, towers=("vis",)):
    """Change the image encoder, which no text embedding shows. The file keeps its size and modification time."""
    (file,) = folder.glob("*.safetensors")
    weights, before = {key: value.clone() for key, value in load_file(file).items()}, file.stat()
    for key, value in weights.items():
        if key.startswith(towers) and value.ndim == 2:
            value += 0.3 * value.std() * torch.randn(value.shape, generator=torch.Generator().manual_seed(0))
    file.unlink()
    save_file(weights, file, {"format": "pt"} if file.name == "model.safetensors" else None)
    assert file.stat().st_size == before.st_size
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))


def embed(photos, name):
    return open_bank(BankSettings(data=photos, backbone=name, views=0, precision="fp32"))


def assert_made_by_the_present_model(bank, photos, name):
    model = loading.load_backbone(name, precision="fp32")
    pixels = torch.stack([model.preprocess(Image.open(photos / file)) for file in bank.pool_names])
    np.testing.assert_allclose(bank.pool, model.encode_images(pixels), atol=1e-3)
    assert bank.weights_digest == model.identity.weights


def refuse(*_):
    pytest.fail("the cache should have spared this work")


@pytest.mark.parametrize("name", ["open_clip", "transformers", "folder"], indirect=True)
def test_a_replaced_model_shares_no_vector_with_the_old_one(hub, name, photos):
    old = embed(photos, name)
    fine_tune(hub.folder)
    restart()
    assert abs(embed(photos, name).pool - old.pool).max() > 0.01
    swatch("red", 9).save(photos / "train/red/new.png")
    assert_made_by_the_present_model(embed(photos, name), photos, name)


def test_a_warm_cache_needs_no_model_and_no_network(hub, name, photos, monkeypatch):
    first = embed(photos, name)
    restart()
    hub.requests.clear()
    with monkeypatch.context() as patch:
        patch.setattr(loading, "load_backbone", refuse)
        for _ in range(2):
            embed(photos, name)
        assert len(hub.requests) == 1
        hub.stop()
        shutil.rmtree(huggingface_hub.constants.HF_HUB_CACHE)
        hub_module.latest_commit.cache_clear()
        np.testing.assert_array_equal(embed(photos, name).pool, first.pool)


def test_weights_are_digested_only_when_their_files_are_new(hub, name, monkeypatch):
    first = loading.load_backbone(name).identity
    restart()
    monkeypatch.setattr("apl_gym.backbones.base._tensor_digests", refuse)
    assert loading.load_backbone(name).identity == first


def test_a_commit_that_leaves_the_model_alone_costs_no_embedding(hub, name, photos, monkeypatch):
    first = embed(photos, name)
    (hub.folder / "README.md").write_text("A model.")
    restart()
    monkeypatch.setattr("apl_gym.backbones.base.Backbone.encode_images", refuse)
    assert embed(photos, name).weights_digest == first.weights_digest
    next(hub.folder.glob("*.safetensors")).write_bytes(b"damaged")
    restart()
    with pytest.warns(UserWarning, match="earlier revision"):
        assert embed(photos, name).weights_digest == first.weights_digest


def test_a_model_that_is_replaced_after_the_hub_was_asked_adds_nothing_to_the_old_vectors(hub, name, photos):
    for _ in range(2):
        embed(photos, name)
    fine_tune(hub.folder)
    loading._load.cache_clear()
    swatch("red", 9).save(photos / "train/red/new.png")
    with pytest.raises(BackboneError, match="just been replaced"):
        embed(photos, name)
    assert_made_by_the_present_model(embed(photos, name), photos, name)


def test_saved_files_refuse_a_replaced_model_and_take_a_copy_of_their_own(hub, name, photos, tmp_path):
    save_bank(embed(photos, name), file := tmp_path / "bank.npz")
    env = gym.make("APL-Custom-v0", data=file, learner="coop", prompt={"steps": 1})
    env.step(np.ones(len(env.reset(seed=0)[0]["indices"])))
    env.unwrapped.learner.prompts.save(tmp_path / "prompts")
    Classifier.of(env).save(tmp_path / "classifier")
    copy = shutil.copytree(hub.folder, tmp_path / "copy")
    fine_tune(hub.folder)
    restart()
    for use in (
        lambda **given: gym.make("APL-Custom-v0", data=file, learner="coop", **given).reset(seed=0),
        lambda **given: open_bank(BankSettings(data=file, template="a {}", **given)),
        lambda **given: Prompts.load(tmp_path / "prompts", **given),
        lambda **given: Classifier.load(tmp_path / "classifier", **given).predict([swatch("red", 0), photos]),
    ):
        with pytest.raises(InputError, match="not that model"):
            use()
        use(backbone=str(copy))


def test_a_file_without_a_digest_or_from_the_other_library_is_checked_by_its_class_embeddings(
    hub, name, photos, tmp_path
):
    bank = embed(photos, name)
    arrays = {part: bank.arrays[part] for part in ("pool", "pool_labels", "test", "test_labels", "text")}
    np.savez(
        file := tmp_path / "old.npz", **arrays, class_names=bank.class_names, backbone=name, template=bank.template
    )
    open_bank(settings := BankSettings(data=file, template="a {}"))
    converted = BankSettings(data=dataclasses.replace(bank, weights_digest="transformers:0"), template="a {}")
    open_bank(converted)
    fine_tune(hub.folder, towers=("transformer",))
    restart()
    for each in (settings, converted):
        with pytest.raises(InputError, match="not that model"):
            open_bank(each)


def test_a_released_classifier_is_checked_by_its_class_embeddings_unless_its_backbone_is_given(hub, name, tmp_path):
    released = Path(__file__).parents[1] / "released/214020c/classifier-residual.safetensors"
    with safe_open(released, "pt") as file:
        metadata = file.metadata() | {"backbone": name}
    narrow = {
        key: value[..., :16] if value.shape[-1:] == (512,) else value for key, value in load_file(released).items()
    }
    save_file({key: value.contiguous() for key, value in narrow.items()}, path := tmp_path / "classifier", metadata)
    with pytest.raises(InputError, match="not that model"):
        Classifier.load(path).predict(swatch("red", 0))
    assert Classifier.load(path, backbone=name).predict(swatch("red", 0))


def test_runs_and_classifiers_note_the_text_encoder_where_the_bank_cannot_check_it(hub, name, tmp_path):
    save_bank(made_up_bank(per_class=6, backbone=name, template=None), file := tmp_path / "bank.npz")
    command = f"--learner coop --agents random --rounds 1 --seeds 1 --set prompt.steps=1 --keep-models --out {tmp_path}"
    apl("compare", "--data", str(file), *command.split())
    (classifier,) = tmp_path.rglob("*classifier*.safetensors")
    fine_tune(hub.folder, towers=("transformer",))
    restart()
    apl("compare", "--data", str(file), *command.split())
    assert len(list(tmp_path.glob("runs/*/seed-0.json"))) == 2
    with pytest.raises(InputError, match="not that model"):
        Classifier.load(classifier).predict(swatch("red", 0))


@pytest.mark.parametrize("name", ["folder"], indirect=True)
def test_a_labelling_project_keeps_to_one_model_and_fits_again_for_another(hub, name, tmp_path, monkeypatch):
    keywords = {"backbone": name, "learner": "coop", "prompt": {"steps": 1}, "query_size": 3}
    with Labeller(photos := paint(tmp_path / "loose", count=3), CLASSES, **keywords) as labeller:
        answer_batch(labeller)
        labeller.predictions()
        fine_tune(hub.folder)
        with pytest.raises(InputError, match="not that model"):  # noqa: PT012
            labeller.add_class("yellow")
            labeller.predictions()
    monkeypatch.setattr(CoOp, "restore", refuse)
    with Labeller(photos) as labeller:
        if "yellow" in labeller.classes:
            labeller.remove_class("yellow")
        assert len(labeller.labels()) == 3
        labeller.predictions()


@pytest.mark.parametrize("name", ["lab/model", "hf-hub:lab/model", "ViT-B-32:openai"])
@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ((401, {}), "no folder and no public model"),
        ((404, {"X-Error-Code": "RepoNotFound"}), "no folder and no public model"),
        ((401, {"X-Error-Code": "GatedRepo"}), "it is gated"),
        ((403, {"X-Error-Code": "GatedRepo"}), "it is gated"),
        ((404, {"X-Error-Code": "EntryNotFound"}), r"has the model, but not its \w+\.(json|safetensors)"),
        ((403, {}), "status 403. Check your token"),
        ((503, {}), "status 503. Try again later"),
        ("no network", "cannot be reached.*--learner residual"),
        ("offline mode", "HF_HUB_OFFLINE forbids"),
    ],
)
def test_each_failure_of_the_hub_has_its_own_message(hub, name, fault, message, monkeypatch):
    hub.refusal = fault
    if fault == "no network":
        hub.stop()
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", fault == "offline mode")
    with pytest.raises(BackboneError, match=message):
        loading.load_backbone(name)
    assert not [path for path in hub.requests if Path(path).suffix == ".bin"]


def test_a_misspelt_relative_folder_is_a_wrong_name(hub):
    with pytest.raises(BackboneError, match=r"no folder and no public model.*takes an open_clip name:tag"):
        loading.load_backbone("./models/mine")
