"""The tuned text tower against the libraries' own, in values and in gradients."""

import pytest
import torch
from tiny_models import save_open_clip, save_open_clip_siglip, save_transformers_clip, tiny_clip_config

from apl_gym.backbones import text_tower, transformer
from apl_gym.backbones.loading import load_backbone
from apl_gym.backbones.text_tower import TextTower
from apl_gym.utils.devices import dot_rows

TEXTS = [
    "a photo of a dog.",
    "a photo of a quick brown fox, which jumps over the lazy dog.",
    "a photo of a dog.",
    "a photo of a thing",
    "a photo of a thing which has a texture",
    "texture",
]
MAKERS = {
    "open_clip, GELU, layer scale": lambda folder: save_open_clip(
        folder, tiny_clip_config(ls_init_value=0.5) | {"quick_gelu": False}
    ),
    "open_clip, SigLIP": save_open_clip_siglip,
    "transformers, CLIP": save_transformers_clip,
}


@pytest.fixture(scope="module", params=["tiny_clip", "tiny_siglip", *MAKERS])
def backbone(request, tmp_path_factory):
    maker = MAKERS.get(request.param)
    folder = maker(tmp_path_factory.mktemp("model")) if maker else request.getfixturevalue(request.param)
    return load_backbone(folder, "cpu", "fp32")


def library_gradient(backbone, texts, direction):
    """The library's embeddings, and their gradient in its table of tokens."""
    table = backbone.text_weights().tokens.requires_grad_()
    try:
        embeddings = backbone.text_features(texts)
        return embeddings.detach(), torch.autograd.grad((embeddings * direction).sum(), table)[0]
    finally:
        table.requires_grad_(False)


def errors(backbone, tower, texts=TEXTS):
    """Relative errors in values and gradients, when the tokens of "a photo of" are a context."""
    direction = torch.randn(len(texts), backbone.dim, generator=torch.Generator().manual_seed(0))
    expected, table_gradient = library_gradient(backbone, texts, direction)
    words = list(dict.fromkeys(tower.vocabulary.encode("a photo of")))
    prompts = [[~words.index(t) if t in words else t for t in tower.vocabulary.encode(text)] for text in texts]
    context = tower.tokens[words].clone().requires_grad_()
    embeddings = tower(tower.prepare(prompts), context)
    (embeddings * direction).sum().backward()
    pairs = ((embeddings.detach(), expected), (context.grad, table_gradient[words]))
    return [float((ours - theirs).norm() / theirs.norm()) for ours, theirs in pairs]


def test_a_context_of_words_gives_the_librarys_values_and_gradients(backbone):
    assert max(errors(backbone, backbone.text_tower)) < 1e-4


def test_small_chunks_that_are_computed_again_agree_too(backbone, monkeypatch):
    monkeypatch.setitem(text_tower._CHUNK_ROWS, "cpu", 20)
    monkeypatch.setattr(text_tower, "_KEPT_BYTES", 0)
    monkeypatch.setattr(text_tower, "_GROUP_ROWS", 9)
    tower = backbone.text_tower
    assert len(tower.prepare([tower.vocabulary.encode(text) for text in TEXTS])) > 1
    assert max(errors(backbone, tower)) < 1e-4


def test_without_onednn_it_agrees_too(backbone, monkeypatch):
    monkeypatch.setattr(transformer, "ONEDNN", False)
    assert max(errors(backbone, TextTower(backbone.text_weights()))) < 1e-4


def test_bf16_is_close_but_really_used(backbone):
    assert 1e-4 < max(errors(backbone, TextTower(backbone.text_weights(), torch.bfloat16))) < 0.05


def test_clips_prompts_share_their_beginning_and_have_no_padding(tiny_clip):
    (chunk,) = load_backbone(tiny_clip).text_tower.prepare([[~0, ~1, 7], [~0, ~1, 8, 9]])
    assert len(chunk.symbols) == 3 + 2 + 3  # the start token and the context once; each name with its end token


def test_no_weight_takes_a_gradient(backbone):
    errors(backbone, backbone.text_tower)
    assert all(parameter.grad is None and not parameter.requires_grad for parameter in backbone.model.parameters())


def test_the_real_siglip_agrees(siglip):
    backbone = load_backbone(siglip, "cpu", "fp32")
    assert max(errors(backbone, backbone.text_tower, [TEXTS[1], TEXTS[-1]])) < 1e-3


@pytest.mark.parametrize("shape", [(3, 64), (700, 64), (70, 10, 64)])
def test_the_fast_product_is_the_plain_one(shape):
    left, right = torch.randn(shape), torch.randn(200, 64)
    torch.testing.assert_close(dot_rows(left, right), left @ right.T, atol=1e-4, rtol=1e-4)
    dot_rows(left, right.requires_grad_()).sum().backward()
    torch.testing.assert_close(right.grad, left.reshape(-1, 64).sum(dim=0).expand(200, 64), atol=1e-3, rtol=1e-3)
