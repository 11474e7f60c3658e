"""Backbones from open_clip: `name:tag`, `hf-hub:id`, or a folder with an open_clip_config.json."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import open_clip
import torch
from huggingface_hub import hf_hub_download
from open_clip.modified_resnet import ModifiedResNet
from open_clip.transformer import QuickGELU, ResidualAttentionBlock, TextTransformer, Transformer, VisionTransformer
from PIL.Image import Image
from torch import Tensor, nn
from typing_extensions import override

from apl_gym.backbones.base import Backbone, ModelFiles, ModelSource
from apl_gym.backbones.identity import Revision
from apl_gym.backbones.image_tower import ImageWeights
from apl_gym.backbones.text_tower import TextWeights, Vocabulary
from apl_gym.backbones.transformer import Affine, BlockWeights
from apl_gym.errors import BackboneError, unknown_name

_CONFIG, _WEIGHTS = "open_clip_config.json", "open_clip_model.safetensors"
_NO_PICKLES = f"its weights must be in {_WEIGHTS}, since other kinds are pickles"


def load_open_clip(source: ModelSource) -> Backbone:
    """Load a model, from safetensors weights only."""
    name = source.name
    architecture, _, tag = name.partition(":")
    options: dict[str, Any] = {}
    if (folder := Path(name)).is_absolute():
        architecture, files = f"local-dir:{name}", ModelFiles(Revision.of_folder(folder), [folder / _CONFIG])
        found = [path for kind in ("safetensors", "bin", "pth") for path in folder.glob(f"*.{kind}")]
        # open_clip takes a file of this name before any other.
        if {path.suffix for path in found} != {".safetensors"} and folder / _WEIGHTS not in found:
            raise BackboneError(_NO_PICKLES)
    elif architecture == "hf-hub":
        config = Path(hf_hub_download(tag, _CONFIG))
        architecture, files = name, ModelFiles(_download_weights(f"{tag}/"), [config])
    else:
        pretrained = open_clip.get_pretrained_cfg(architecture, tag)
        if not pretrained:
            raise _unknown_model(architecture, tag)
        files = ModelFiles(_download_weights(pretrained.get("hf_hub", "")), [])
        # Without this, open_clip only warns, and runs OpenAI's weights with the wrong activation.
        options = {"pretrained": tag, "force_quick_gelu": pretrained.get("quick_gelu", False)}
    with torch.random.fork_rng(devices=[]):  # building the model draws from the user's generator
        model, transform = open_clip.create_model_from_pretrained(architecture, **options)
    return OpenClipBackbone(source, files, model, transform, open_clip.get_tokenizer(architecture))


def _download_weights(place: str) -> Revision:
    """Download the safetensors file that open_clip takes for "repo/" or "repo/file".

    open_clip itself hides any error in that, and goes on to download a pickle.
    """
    repo, _, file = place.rpartition("/")
    if not repo or Path(file).suffix not in ("", ".safetensors", ".bin", ".pth"):
        raise BackboneError(_NO_PICKLES)
    file = _WEIGHTS if file in ("", "open_clip_pytorch_model.bin") else f"{Path(file).stem}.safetensors"
    return Revision.of_download(repo, file, Path(hf_hub_download(repo, file)))


def _unknown_model(architecture: str, tag: str) -> Exception:
    if tags := open_clip.list_pretrained_tags_by_model(architecture):
        return unknown_name(f"tag of {architecture}", tag, tags)
    return BackboneError(f"open_clip has no pretrained model called {architecture!r}")


class OpenClipBackbone(Backbone):
    """An open_clip model, with its image transform and its tokenizer."""

    library = "open_clip"

    def __init__(self, source: ModelSource, files: ModelFiles, model: Any, transform: Any, tokenizer: Any) -> None:
        super().__init__(source, files, model)
        self.transform = transform
        self.tokenizer = tokenizer
        size = model.visual.image_size
        self.image_size = size if isinstance(size, int) else max(size)
        self.dim = self.encode_text(["a"]).shape[1]

    @override
    def preprocess(self, image: Image) -> Tensor:
        return self.transform(image)

    @override
    def image_features(self, images: Tensor) -> Tensor:
        return self.model.encode_image(images)

    @override
    def tokenize(self, texts: Sequence[str]) -> Tensor:
        return self.tokenizer(list(texts))

    @override
    def text_features(self, texts: Sequence[str]) -> Tensor:
        return self.model.encode_text(self.tokenize(texts).to(self.device))

    @override
    def text_weights(self) -> TextWeights:
        text = _plain_text_encoder(self.model)
        if text is None:
            raise BackboneError(
                f"Prompts cannot be learned in the text tower of {self.name!r}, which is neither CLIP's kind nor "
                "SigLIP's. The `residual` learner, without descriptions, works with it."
            )
        blocks, projection = text.transformer.resblocks, text.text_projection
        decode = partial(self.tokenizer.decode, stop_at_eos=False)
        return TextWeights(
            vocabulary=Vocabulary.of(self.tokenizer.encode, decode, self.tokenizer.pad_token_id),
            tokens=text.token_embedding.weight,
            positions=text.positional_embedding,
            blocks=[_block(block) for block in blocks],
            heads=blocks[0].attn.num_heads,
            activation=_activation(blocks[0]),
            final_norm=text.ln_final,
            projection=_affine(projection) if isinstance(projection, nn.Linear) else Affine.of(projection.T),
            causal=text.attn_mask is not None,
        )

    @override
    def local_features(self, images: Tensor) -> tuple[Tensor, Tensor]:
        visual = self.model.visual
        if isinstance(visual, ModifiedResNet):
            whole, pooled = self._features_and_output(images, visual.attnpool.c_proj)
            return whole, pooled[:, 1:]
        if not _is_clips_vit(visual):
            raise BackboneError(
                f"Local features come from CLIP's ResNets and vision transformers, and {self.name!r} is neither."
            )
        whole, tokens = self._features_and_output(images, visual.transformer)
        return whole, visual.ln_post(tokens[:, 1:]) @ visual.proj

    @override
    def image_weights(self) -> ImageWeights:
        if not _is_clips_vit(visual := self.model.visual):
            raise self._no_visual_tokens()
        blocks = visual.transformer.resblocks
        return ImageWeights(
            patches=visual.conv1.weight,
            class_token=visual.class_embedding,
            positions=visual.positional_embedding,
            first_norm=visual.ln_pre,
            blocks=[_block(block) for block in blocks],
            heads=blocks[0].attn.num_heads,
            activation=_activation(blocks[0]),
            final_norm=visual.ln_post,
            projection=visual.proj.T,
        )


def _is_clips_vit(visual: Any) -> bool:
    """Say whether an image encoder is a plain vision transformer that projects its class token."""
    return (
        isinstance(visual, VisionTransformer)
        and (visual.pool_type, visual.attn_pool) == ("tok", None)
        and visual.proj is not None
        and len(set(visual.grid_size)) == len(set(visual.patch_size)) == 1
        and _has_plain_blocks(visual.transformer)
    )


def _has_plain_blocks(transformer: Any) -> bool:
    return (
        isinstance(transformer, Transformer)
        and all(type(block) is ResidualAttentionBlock for block in transformer.resblocks)
        and isinstance(transformer.resblocks[0].ln_1, nn.LayerNorm)
        and isinstance(transformer.resblocks[0].mlp.gelu, nn.GELU | QuickGELU)
    )


def _activation(block: Any) -> str:
    if isinstance(block.mlp.gelu, QuickGELU):
        return "quick_gelu"
    return "gelu_tanh" if block.mlp.gelu.approximate == "tanh" else "gelu"


def _plain_text_encoder(model: Any) -> Any:
    """Return the module that holds the text layers, or None if `TextTower` cannot compute what they do."""
    if isinstance(model, open_clip.CLIP):  # it holds the layers itself
        text, pooling = model, model.text_pool_type
    elif isinstance(model, open_clip.CustomTextCLIP | open_clip.CoCa) and isinstance(model.text, TextTransformer):
        text, pooling = model.text, model.text.pool_type
        if text.cls_emb is not None or text.use_pad_mask:
            return None
    else:
        return None
    is_plain = (
        _has_plain_blocks(text.transformer)
        and pooling in (("last",) if text.attn_mask is None else ("argmax", "eos"))
        and text.text_projection is not None
        and isinstance(text.ln_final, nn.LayerNorm)
    )
    return text if is_plain else None


def _layer_scale(layer: Any) -> Tensor | float:
    return 1.0 if isinstance(layer, nn.Identity) else layer.gamma


def _affine(layer: nn.Linear) -> Affine:
    return Affine.of(layer.weight, layer.bias)


def _block(block: Any) -> BlockWeights:
    return BlockWeights(
        attention_norm=block.ln_1,
        qkv=Affine.of(block.attn.in_proj_weight, block.attn.in_proj_bias),
        attention_out=_affine(block.attn.out_proj).scaled(_layer_scale(block.ls_1)),
        mlp_norm=block.ln_2,
        mlp_in=_affine(block.mlp.c_fc),
        mlp_out=_affine(block.mlp.c_proj).scaled(_layer_scale(block.ls_2)),
    )
