import copy
import pickle
import shutil
from pathlib import Path

import numpy as np
import open_clip
import pytest
import torch
import transformers
from PIL import Image
from safetensors.torch import load_file, save_file
from tiny_models import save_open_clip_siglip, shake
from torch.nn.functional import normalize
from torchvision import transforms

from apl_gym.backbones import loading as backbones
from apl_gym.backbones.loading import backbone_identity, canonical_name, load_backbone
from apl_gym.errors import BackboneError

IMAGE = Image.fromarray(np.random.default_rng(0).integers(256, size=(6, 9, 3), dtype=np.uint8)).resize((300, 200))
TEXTS = ["a photo of a dog.", "a texture"]
OPENAI_PREPROCESSING = transforms.Compose(
    [
        transforms.Resize(224, transforms.InterpolationMode.BICUBIC),
        transforms.CenterCrop(224),
        transforms.ToTensor(),
        transforms.Normalize((0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711)),
    ]
)


def tower_features(backbone):
    tower = backbone.text_tower
    return normalize(tower(tower.prepare([tower.vocabulary.encode(text) for text in TEXTS])))


@pytest.mark.parametrize(
    ("name", "dim"), [("RN50", 1024), ("RN101", 512), ("ViT-B/32", 512), ("ViT-B/16", 512), ("ViT-L/14", 768)]
)
def test_the_papers_backbones_have_quickgelu_and_openais_preprocessing(name, dim, tmp_path, monkeypatch):
    """Random weights stand in for the download, and fewer and narrower layers for the full ones."""
    architecture, configs = name.replace("/", "-"), open_clip.factory._MODEL_CONFIGS
    for variant in (architecture, f"{architecture}-quickgelu"):
        config = copy.deepcopy(configs[variant])
        config["text_cfg"] |= {"layers": 2, "width": 32, "heads": 2}
        is_resnet = name.startswith("RN")
        config["vision_cfg"] |= {"layers": [1, 1, 1, 1], "width": 8} if is_resnet else {"layers": 1, "width": 64}
        monkeypatch.setitem(configs, variant, config)
    reference = shake(open_clip.create_model(f"{architecture}-quickgelu")).eval().requires_grad_(False)
    file = tmp_path / "open_clip_model.safetensors"
    save_file({key: tensor.contiguous() for key, tensor in reference.state_dict().items()}, file)
    for download in ("open_clip.factory.download_pretrained", "apl_gym.backbones.from_open_clip.hf_hub_download"):
        monkeypatch.setattr(download, lambda *_, **__: str(file))
    monkeypatch.setenv("APL_CACHE", str(tmp_path))
    monkeypatch.setattr(backbones, "_load", backbones._load.__wrapped__)  # keeps it out of the cache

    backbone = load_backbone(name, "cpu", "fp32")
    file.unlink()
    assert (backbone.name, backbone.dim, backbone.image_size) == (f"{architecture}:openai", dim, 224)
    expected = reference.encode_image(OPENAI_PREPROCESSING(IMAGE)[None], normalize=True)
    torch.testing.assert_close(backbone.encode_images(backbone.preprocess(IMAGE)[None]), expected)
    expected = reference.encode_text(open_clip.get_tokenizer(architecture)(TEXTS), normalize=True)
    torch.testing.assert_close(tower_features(backbone), expected, atol=1e-5, rtol=1e-4)


def test_siglip_from_transformers_gives_the_models_own_logits(tiny_siglip):
    backbone = load_backbone(tiny_siglip, "cpu", "fp32")
    model = transformers.SiglipModel.from_pretrained(tiny_siglip).requires_grad_(False)
    pixels = transformers.AutoImageProcessor.from_pretrained(tiny_siglip)(IMAGE, return_tensors="pt").pixel_values
    tokens = transformers.AutoTokenizer.from_pretrained(tiny_siglip)(TEXTS, padding="max_length", return_tensors="pt")
    expected = model(input_ids=tokens.input_ids, pixel_values=pixels).logits_per_image - model.logit_bias
    ours = backbone.logit_scale * backbone.encode_images(backbone.preprocess(IMAGE)[None]) @ tower_features(backbone).T
    torch.testing.assert_close(ours, expected, atol=1e-4, rtol=1e-4)


def test_siglip_from_open_clip_squashes_images_and_normalises_by_a_half(tmp_path):
    backbone = load_backbone(save_open_clip_siglip(tmp_path), "cpu", "fp32")
    pixels = 2 * transforms.functional.to_tensor(IMAGE.resize((224, 224), Image.Resampling.BICUBIC)) - 1
    reference = open_clip.create_model(f"local-dir:{tmp_path}").eval().requires_grad_(False)
    expected = reference.encode_image(pixels[None], normalize=True)
    torch.testing.assert_close(backbone.encode_images(backbone.preprocess(IMAGE)[None]), expected)


@pytest.mark.parametrize(
    ("name", "message"), [("ViT-B-32:opneai", "Did you mean 'openai'"), ("ViT-Z:openai", "no pretrained model")]
)
def test_a_wrong_name_is_explained(name, message):
    with pytest.raises(BackboneError, match=message):
        load_backbone(name)


def test_a_missing_folder_is_not_looked_for_online(tmp_path):
    with pytest.raises(BackboneError, match="no such folder"):
        load_backbone(str(tmp_path / "model"))


@pytest.mark.parametrize(
    ("model", "pickled"), [("tiny_clip", "open_clip_pytorch_model"), ("tiny_siglip", "pytorch_model")]
)
def test_pickled_weights_are_refused(model, pickled, request, tmp_path):
    folder = Path(shutil.copytree(request.getfixturevalue(model), tmp_path / "model"))
    (weights,) = folder.glob("*.safetensors")
    torch.save(load_file(weights), folder / f"{pickled}.bin")
    weights.unlink()
    with pytest.raises(BackboneError, match="safetensors"):
        load_backbone(str(folder))


@pytest.mark.parametrize("model", ["tiny_clip", "tiny_siglip"])
def test_missing_weights_are_never_made_up(model, request, tmp_path):
    folder = Path(shutil.copytree(request.getfixturevalue(model), tmp_path / "model"))
    (file,) = folder.glob("*.safetensors")
    before = backbone_identity(str(folder))
    save_file({name: value.clone() for name, value in load_file(file).items() if ".1.mlp" not in name}, file)
    assert backbone_identity(str(folder)) != before
    with pytest.raises(BackboneError, match="Could not load"):
        load_backbone(str(folder))


def test_the_digest_that_files_store_stays_the_same(clip):
    assert load_backbone(clip).identity.weights == "open_clip:b07f80829011d5b27582733e6466a32e"


def test_a_model_that_is_saved_again_keeps_its_digest_unless_pixels_are_scaled_otherwise(tiny_siglip, tmp_path):
    backbone, folder = load_backbone(tiny_siglip, "cpu", "fp32"), tmp_path / "again"
    backbone.model.save_pretrained(folder, max_shard_size="50KB")
    for part in (backbone.tokenizer, processor := copy.deepcopy(backbone.processor)):
        part.save_pretrained(folder)
    assert load_backbone(str(folder), "cpu", "bf16").identity.weights == backbone.identity.weights
    processor.image_mean = [0.4, 0.5, 0.5]
    processor.save_pretrained(folder)
    assert load_backbone(str(folder), "cpu", "bf16").identity.weights != backbone.identity.weights


def test_a_backbone_pickles_by_name(tiny_clip):
    backbone = load_backbone(tiny_clip)
    assert len(pickle.dumps(backbone)) < 1000
    assert pickle.loads(pickle.dumps(backbone)) is backbone


def test_the_papers_names_have_one_spelling():
    assert {canonical_name(name) for name in ("ViT-B/32", "ViT-B-32", "ViT-B/32:openai")} == {"ViT-B-32:openai"}


def test_a_folder_with_both_kinds_of_weights_loads_the_safetensors(tiny_clip, tmp_path):
    folder = shutil.copytree(tiny_clip, tmp_path / "model")
    (folder / "open_clip_pytorch_model.bin").write_bytes(b"never read")
    assert torch.equal(load_backbone(str(folder)).encode_text(TEXTS), load_backbone(tiny_clip).encode_text(TEXTS))
