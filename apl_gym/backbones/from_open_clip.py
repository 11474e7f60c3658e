"""Backbones from open_clip: `name:tag`, `hf-hub:id`, or a folder with an open_clip_config.json."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import open_clip
import torch
from open_clip.pretrained import download_pretrained_from_hf
from open_clip.transformer import QuickGELU, ResidualAttentionBlock
from PIL.Image import Image
from torch import Tensor, nn

from apl_gym.backbones.base import Backbone
from apl_gym.backbones.text_tower import Affine, BlockWeights, TextWeights, Vocabulary
from apl_gym.errors import BackboneError, unknown_name


def load(name: str, device: str, precision: str) -> Backbone:
    architecture, _, tag = name.partition(":")
    options: dict[str, Any] = {}
    if Path(name).is_absolute():
        architecture = f"local-dir:{name}"
        files = [path for kind in ("safetensors", "bin", "pth") for path in Path(name).glob(f"*.{kind}")]
        # open_clip takes a file of this name before any other.
        files = [path for path in files if path.name == "open_clip_model.safetensors"] or files
    elif architecture == "hf-hub":
        architecture, files = name, [Path(download_pretrained_from_hf(tag))]
    else:
        source = open_clip.get_pretrained_cfg(architecture, tag)
        if not source:
            raise _unknown(architecture, tag)
        files = [Path(open_clip.download_pretrained(source))]
        # Without this, open_clip only warns, and runs OpenAI's weights with the wrong activation.
        options = {"pretrained": tag, "force_quick_gelu": source.get("quick_gelu", False)}
    if not files or any(path.suffix != ".safetensors" for path in files):
        raise BackboneError("its weights must be in open_clip_model.safetensors, since other kinds are pickles")
    with torch.random.fork_rng(devices=[]):  # building the model draws from the user's generator
        model, transform = open_clip.create_model_from_pretrained(architecture, **options)
    return OpenClipBackbone(name, model, transform, open_clip.get_tokenizer(architecture), device, precision)


def _unknown(architecture: str, tag: str) -> Exception:
    if tags := open_clip.list_pretrained_tags_by_model(architecture):
        return unknown_name(f"tag of {architecture}", tag, tags)
    return BackboneError(f"open_clip has no pretrained model called {architecture!r}")


class OpenClipBackbone(Backbone):
    def __init__(self, name: str, model: Any, transform: Any, tokenizer: Any, device: str, precision: str) -> None:
        super().__init__(name, model, device, precision)
        self.transform = transform
        self.tokenizer = tokenizer
        size = model.visual.image_size
        self.image_size = size if isinstance(size, int) else max(size)
        self.dim = self.encode_text(["a"]).shape[1]

    def preprocess(self, image: Image) -> Tensor:
        return self.transform(image)

    def image_features(self, images: Tensor) -> Tensor:
        return self.model.encode_image(images)

    def text_features(self, texts: Sequence[str]) -> Tensor:
        return self.model.encode_text(self.tokenizer(list(texts)).to(self.device))

    def text_weights(self) -> TextWeights:
        text = getattr(self.model, "text", self.model)
        if not _is_plain_transformer(text):
            raise BackboneError(
                f"Prompts cannot be learned in the text tower of {self.name!r}, which is neither CLIP's kind nor "
                "SigLIP's. The `residual` learner, without descriptions, works with it."
            )
        blocks, projection = text.transformer.resblocks, text.text_projection
        activation = blocks[0].mlp.gelu
        is_tanh = getattr(activation, "approximate", None) == "tanh"
        return TextWeights(
            vocabulary=Vocabulary.of(self.tokenizer.encode, getattr(self.tokenizer, "pad_token_id", None)),
            tokens=text.token_embedding.weight,
            positions=text.positional_embedding,
            blocks=[_block(block) for block in blocks],
            heads=blocks[0].attn.num_heads,
            activation="quick_gelu" if isinstance(activation, QuickGELU) else "gelu_tanh" if is_tanh else "gelu",
            final_norm=text.ln_final,
            projection=_affine(projection) if isinstance(projection, nn.Linear) else Affine.of(projection.T),
            causal=text.attn_mask is not None,
        )


def _is_plain_transformer(text: Any) -> bool:
    blocks = getattr(getattr(text, "transformer", None), "resblocks", None)
    if blocks is None or any(type(block) is not ResidualAttentionBlock for block in blocks):
        return False
    pooling = getattr(text, "text_pool_type", None) or text.pool_type
    has_extras = getattr(text, "cls_emb", None) is not None or getattr(text, "use_pad_mask", False)
    return (
        pooling in (("last",) if text.attn_mask is None else ("argmax", "eos"))
        and not has_extras
        and text.text_projection is not None
        and isinstance(text.ln_final, nn.LayerNorm)
        and isinstance(blocks[0].mlp.gelu, nn.GELU | QuickGELU)
    )


def _affine(layer: nn.Linear) -> Affine:
    return Affine.of(layer.weight, layer.bias)


def _block(block: Any) -> BlockWeights:
    return BlockWeights(
        attention_norm=block.ln_1,
        qkv=Affine.of(block.attn.in_proj_weight, block.attn.in_proj_bias),
        merge=_affine(block.attn.out_proj).scaled(getattr(block.ls_1, "gamma", 1.0)),
        mlp_norm=block.ln_2,
        widen=_affine(block.mlp.c_fc),
        narrow=_affine(block.mlp.c_proj).scaled(getattr(block.ls_2, "gamma", 1.0)),
    )
