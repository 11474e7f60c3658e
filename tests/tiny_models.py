"""Small randomly initialised backbones, saved as the libraries save real ones."""

import io
import json
import string

import open_clip
import sentencepiece
import torch
import transformers
from safetensors.torch import save_file

_SENTENCES = ["a photo of a thing which is or has a texture", "the quick brown fox jumps over the lazy dog 0123456789"]
_LAYERS = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}


def shake(model):
    """Fresh norms and biases are ones and zeros, which would hide a fault in handling them."""
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.ndim == 1:
                parameter += 0.1 * torch.randn_like(parameter)
    return model


def save_open_clip(folder, config, preprocess=None):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "open_clip_config.json").write_text(json.dumps({"model_cfg": config, "preprocess_cfg": preprocess or {}}))
    torch.manual_seed(0)
    model = shake(open_clip.create_model(f"local-dir:{folder}", pretrained_text=False))
    weights = {name: tensor.contiguous() for name, tensor in model.state_dict().items()}
    save_file(weights, folder / "open_clip_model.safetensors")
    return str(folder)


def tiny_clip_config(**text):
    return {
        "embed_dim": 16,
        "quick_gelu": True,
        "vision_cfg": {"image_size": 32, "patch_size": 8, "width": 32, "head_width": 16, "layers": 1},
        "text_cfg": {"width": 32, "heads": 2, "layers": 2, **text},
    }


def save_siglip_tokenizer(folder):
    folder.mkdir(parents=True, exist_ok=True)
    pieces = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter([*_SENTENCES, " ".join(string.ascii_lowercase)]),
        model_writer=pieces,
        model_type="bpe",
        vocab_size=120,
        pad_id=0,
        eos_id=1,
        unk_id=2,
        bos_id=-1,
        minloglevel=2,
    )
    (folder / "spiece.model").write_bytes(pieces.getvalue())
    tokenizer = transformers.SiglipTokenizer(str(folder / "spiece.model"))
    tokenizer.save_pretrained(folder)
    return len(tokenizer)


def save_gemma_tokenizer(folder):
    """As SigLIP 2's: a space is part of the next word, none is put before the first, and punctuation merges."""
    merges = [("▁", letter) for letter in string.ascii_lowercase] + [(")", "."), (")", ","), (".", "."), ("▁", "▁")]
    tokens = ["<pad>", "<eos>", "<bos>", "<unk>", "<mask>", "▁", *string.printable.strip(), *map("".join, merges)]
    vocab = {token: index for index, token in enumerate(tokens)}
    tokenizer = transformers.GemmaTokenizer(
        vocab, merges, add_bos_token=False, add_eos_token=True, do_lower_case=True, padding_side="right"
    )
    tokenizer.save_pretrained(folder)
    return len(tokenizer)


def save_siglip(folder, save_tokenizer=save_siglip_tokenizer):
    text = {**_LAYERS, "vocab_size": save_tokenizer(folder), "bos_token_id": None, "eos_token_id": 1}
    vision = {**_LAYERS, "image_size": 32, "patch_size": 8}
    torch.manual_seed(0)
    model = shake(transformers.SiglipModel(transformers.SiglipConfig(text_config=text, vision_config=vision)))
    model.logit_scale.data.fill_(3.0)
    model.save_pretrained(folder)
    transformers.SiglipImageProcessor(size={"height": 32, "width": 32}).save_pretrained(folder)
    return str(folder)


def save_transformers_clip(folder):
    symbols = [*string.ascii_lowercase, *string.digits, *string.punctuation]
    words = [*symbols, *(f"{symbol}</w>" for symbol in symbols), "<|startoftext|>", "<|endoftext|>"]
    transformers.CLIPTokenizer(vocab={word: index for index, word in enumerate(words)}, merges=[]).save_pretrained(
        folder
    )
    text = {**_LAYERS, "vocab_size": len(words), "bos_token_id": len(words) - 2, "eos_token_id": len(words) - 1}
    vision = {**_LAYERS, "image_size": 32, "patch_size": 8}
    torch.manual_seed(0)
    config = transformers.CLIPConfig(text_config=text, vision_config=vision, projection_dim=16)
    shake(transformers.CLIPModel(config)).save_pretrained(folder)
    transformers.CLIPImageProcessor(size={"shortest_edge": 32}, crop_size=32).save_pretrained(folder)
    return str(folder)


def save_open_clip_siglip(folder, save_tokenizer=save_siglip_tokenizer):
    """open_clip's own SigLIP configuration, made small."""
    config = open_clip.get_model_config("ViT-B-16-SigLIP")
    config["embed_dim"] = config["text_cfg"]["width"] = 192
    config["vision_cfg"]["timm_model_name"] = "vit_tiny_patch16_224"
    config["text_cfg"] |= {"heads": 2, "layers": 2, "vocab_size": save_tokenizer(folder)}
    preprocess = open_clip.get_pretrained_cfg("ViT-B-16-SigLIP", "webli")
    return save_open_clip(folder, config, {key: preprocess[key] for key in ("mean", "std", "resize_mode")})
