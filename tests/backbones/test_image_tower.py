"""The image tower and local features against the libraries' own image encoders."""

import pytest
import torch
from tiny_models import save_open_clip, save_transformers_clip, tiny_clip_config
from torch.nn.functional import normalize

from apl_gym.backbones.image_tower import ImageTower
from apl_gym.backbones.loading import load_backbone
from apl_gym.errors import BackboneError


def clip_with(folder, **vision):
    config = tiny_clip_config()
    return load_backbone(save_open_clip(folder, config | {"vision_cfg": config["vision_cfg"] | vision}), "cpu", "fp32")


def noise(backbone, count=3):
    return torch.randn(count, 3, backbone.image_size, backbone.image_size, generator=torch.Generator().manual_seed(0))


@pytest.fixture(scope="module", params=["open_clip", "transformers"])
def vit(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("vit")
    if request.param == "open_clip":
        return clip_with(folder, layers=2, ls_init_value=0.5)
    return load_backbone(save_transformers_clip(folder), "cpu", "fp32")


def test_without_tokens_it_is_the_librarys_encoder(vit):
    found = vit.image_tower(noise(vit), torch.zeros(0, 32))
    torch.testing.assert_close(found, vit.image_features(noise(vit)), atol=1e-5, rtol=1e-4)


def test_without_tokens_it_is_open_clips_on_the_real_model(clip):
    backbone = load_backbone(clip, "cpu", "fp32")
    found = ImageTower(backbone.image_weights())(noise(backbone, 1), torch.zeros(0, 768))
    torch.testing.assert_close(found, backbone.model.encode_image(noise(backbone, 1)), atol=1e-3, rtol=1e-3)


def test_tokens_join_the_patches_before_the_first_norm_in_values_and_gradients(vit):
    tokens, direction = torch.randn(5, 32, requires_grad=True), torch.randn(3, 16)

    def join(_norm, inputs):
        return torch.cat([inputs[0], tokens.expand(3, -1, -1)], dim=1)

    with vit.image_weights().first_norm.register_forward_pre_hook(join):
        expected = vit.image_features(noise(vit))
    found = vit.image_tower(noise(vit), tokens)
    torch.testing.assert_close(found, expected, atol=1e-5, rtol=1e-4)
    ours, theirs = (torch.autograd.grad((each * direction).sum(), tokens)[0] for each in (found, expected))
    assert theirs.abs().max() > 1e-3
    torch.testing.assert_close(ours, theirs, atol=1e-5, rtol=1e-3)


def test_a_vits_local_features_are_its_patches_projected_as_the_class_token_is(vit):
    if vit.library == "open_clip":
        tokens = vit.model.visual.forward_intermediates(noise(vit), 1, output_fmt="NLC")["image_intermediates"][0]
    else:
        tokens = vit.model.vision_model(noise(vit)).last_hidden_state[:, 1:]
    weights, found = vit.image_weights(), vit.encode_local(noise(vit))
    torch.testing.assert_close(found[:, 0], vit.encode_images(noise(vit)))
    torch.testing.assert_close(found[:, 1:], normalize(weights.final_norm(tokens) @ weights.projection.T, dim=-1))


def test_a_resnets_local_features_are_its_attention_pools_other_outputs(tmp_path):
    backbone = clip_with(tmp_path, image_size=64, layers=[1, 1, 1, 1], width=4, patch_size=None)
    visual = backbone.model.visual
    grid = visual.layer4(visual.layer3(visual.layer2(visual.layer1(visual.stem(noise(backbone)))))).flatten(2).mT
    pool = visual.attnpool
    rows = torch.cat([grid.mean(dim=1, keepdim=True), grid], dim=1) + pool.positional_embedding
    query, key, value = (
        layer(rows).unflatten(2, (pool.num_heads, -1)).transpose(1, 2)
        for layer in (pool.q_proj, pool.k_proj, pool.v_proj)
    )
    mixed = (query @ key.mT / query.shape[-1] ** 0.5).softmax(dim=-1) @ value
    expected = normalize(pool.c_proj(mixed.transpose(1, 2).flatten(2)), dim=-1)
    torch.testing.assert_close(backbone.encode_local(noise(backbone)), expected, atol=1e-5, rtol=1e-4)
    with pytest.raises(BackboneError, match="Visual prompts need CLIP's kind of vision transformer"):
        backbone.image_weights()


def test_a_finer_grid_is_averaged_down_to_seven_by_seven(tmp_path):
    backbone = clip_with(tmp_path, image_size=28, patch_size=2)
    grid = backbone.local_features(noise(backbone))[1].unflatten(1, (7, 2, 7, 2))
    expected = normalize(grid.mean(dim=(2, 4)).flatten(1, 2), dim=-1)
    torch.testing.assert_close(backbone.encode_local(noise(backbone))[:, 1:], expected)


def test_siglip_has_local_features_and_takes_no_tokens(tiny_siglip):
    backbone = load_backbone(tiny_siglip, "cpu", "fp32")
    found = backbone.encode_local(noise(backbone))
    assert found.shape == (3, 1 + 16, 32)
    torch.testing.assert_close(found[:, 0], backbone.encode_images(noise(backbone)))
    with pytest.raises(BackboneError, match="has another image encoder"):
        backbone.image_weights()
