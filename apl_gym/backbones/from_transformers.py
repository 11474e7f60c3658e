"""Backbones from transformers: a SigLIP or CLIP model, by its hub id or its folder."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers
from huggingface_hub import hf_hub_download
from PIL.Image import Image
from torch import Tensor
from typing_extensions import override

from apl_gym.backbones.base import Backbone, ModelFiles, ModelSource
from apl_gym.backbones.identity import Revision
from apl_gym.backbones.image_tower import ImageWeights
from apl_gym.backbones.text_tower import TextWeights, Vocabulary
from apl_gym.backbones.transformer import Affine, BlockWeights
from apl_gym.errors import BackboneError

_CONFIGS = ("config.json", "preprocessor_config.json", "processor_config.json")
_ACTIVATIONS = {"quick_gelu": "quick_gelu", "gelu": "gelu", "gelu_pytorch_tanh": "gelu_tanh"}


def load_transformers(source: ModelSource) -> Backbone:
    """Load a model, from safetensors weights only and without running any code that comes with it."""
    name = source.name
    if (folder := Path(name)).is_absolute():
        revision = Revision.of_folder(folder)
    else:
        path = Path(hf_hub_download(name, _CONFIGS[0]))
        folder, revision = path.parent, Revision.of_download(name, _CONFIGS[0], path)
    with _only_errors_logged():
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
        if config.model_type not in ("siglip", "clip"):
            raise BackboneError(f"it is a {config.model_type} model, and only SigLIP and CLIP models serve")
        model, report = transformers.AutoModel.from_pretrained(
            name, config=config, dtype=torch.float32, use_safetensors=True, output_loading_info=True
        )
        if missing := sorted(report["missing_keys"]):  # transformers would fill them in at random
            raise BackboneError(f"{len(missing)} of its weights are missing, such as {missing[0]}")
        processor = transformers.AutoImageProcessor.from_pretrained(name, trust_remote_code=False)
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    files = ModelFiles(revision, [folder / file for file in _CONFIGS])
    return TransformersBackbone(source, files, model, processor, tokenizer)


@contextmanager
def _only_errors_logged() -> Iterator[None]:
    """Silence the warnings that SigLIP's published config draws, about token ids that it never uses."""
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()
    try:
        yield
    finally:
        transformers.logging.set_verbosity(verbosity)


class TransformersBackbone(Backbone):
    """A transformers model, with its image processor and its tokenizer."""

    library = "transformers"

    def __init__(self, source: ModelSource, files: ModelFiles, model: Any, processor: Any, tokenizer: Any) -> None:
        super().__init__(source, files, model)
        self.processor = processor
        self.tokenizer = tokenizer
        self.is_clip = model.config.model_type == "clip"
        self.projection = model.text_projection if self.is_clip else model.text_model.head
        self.image_size = model.config.vision_config.image_size
        self.dim = self.projection.out_features

    @override
    def preprocess(self, image: Image) -> Tensor:
        return self.processor(images=image, return_tensors="pt").pixel_values[0]

    @override
    def image_features(self, images: Tensor) -> Tensor:
        return self.model.get_image_features(pixel_values=images).pooler_output

    @override
    def tokenize(self, texts: Sequence[str]) -> Tensor:
        length = self.model.config.text_config.max_position_embeddings
        # SigLIP was trained on full-length padding, unmasked.
        batch = self.tokenizer(
            list(texts), padding="max_length", truncation=True, max_length=length, return_tensors="pt"
        )
        return batch.input_ids

    @override
    def text_features(self, texts: Sequence[str]) -> Tensor:
        return self.model.get_text_features(input_ids=self.tokenize(texts).to(self.device)).pooler_output

    @override
    def cased(self, text: str) -> str:
        # SigLIP 2 was trained on lower case. Its tokenizer's files say so, but Gemma's tokenizer takes no notice.
        return text.lower() if self.tokenizer.init_kwargs.get("do_lower_case") else text

    def _encode(self, text: str, *, add_special_tokens: bool) -> list[int]:
        return self.tokenizer.encode(self.cased(text), add_special_tokens=add_special_tokens)

    @override
    def text_weights(self) -> TextWeights:
        text, config = self.model.text_model, self.model.config.text_config
        if config.hidden_act not in _ACTIVATIONS:
            raise BackboneError(f"Prompts cannot be learned in {self.name!r}: its activation is {config.hidden_act}.")
        return TextWeights(
            vocabulary=Vocabulary.of(self._encode, self.tokenizer.decode, self.tokenizer.pad_token_id),
            tokens=text.embeddings.token_embedding.weight,
            positions=text.embeddings.position_embedding.weight,
            blocks=[_block(layer) for layer in text.encoder.layers],
            heads=config.num_attention_heads,
            activation=_ACTIVATIONS[config.hidden_act],
            final_norm=text.final_layer_norm,
            projection=Affine.of(self.projection.weight, self.projection.bias),
            causal=self.is_clip,
        )

    @override
    def local_features(self, images: Tensor) -> tuple[Tensor, Tensor]:
        output, vision = self.model.get_image_features(pixel_values=images), self.model.vision_model
        tokens = output.last_hidden_state
        if self.is_clip:
            return output.pooler_output, self.model.visual_projection(vision.post_layernorm(tokens[:, 1:]))
        # SigLIP pools by attention, so each patch is pooled as if it were the whole image.
        return output.pooler_output, vision.head(tokens.flatten(0, 1)[:, None]).unflatten(0, tokens.shape[:2])

    @override
    def image_weights(self) -> ImageWeights:
        vision, config = self.model.vision_model, self.model.config.vision_config
        if not self.is_clip or config.hidden_act not in _ACTIVATIONS:
            raise self._no_visual_tokens()
        return ImageWeights(
            patches=vision.embeddings.patch_embedding.weight,
            class_token=vision.embeddings.class_embedding,
            positions=vision.embeddings.position_embedding.weight,
            first_norm=vision.pre_layrnorm,
            blocks=[_block(layer) for layer in vision.encoder.layers],
            heads=config.num_attention_heads,
            activation=_ACTIVATIONS[config.hidden_act],
            final_norm=vision.post_layernorm,
            projection=self.model.visual_projection.weight,
        )


def _block(layer: Any) -> BlockWeights:
    attention, mlp = layer.self_attn, layer.mlp
    parts = (attention.q_proj, attention.k_proj, attention.v_proj)
    return BlockWeights(
        attention_norm=layer.layer_norm1,
        qkv=Affine(torch.cat([part.weight for part in parts]), torch.cat([part.bias for part in parts])),
        attention_out=Affine(attention.out_proj.weight, attention.out_proj.bias),
        mlp_norm=layer.layer_norm2,
        mlp_in=Affine(mlp.fc1.weight, mlp.fc1.bias),
        mlp_out=Affine(mlp.fc2.weight, mlp.fc2.bias),
    )
