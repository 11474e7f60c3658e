from functools import partial

import pytest
import tiny_models
import torch
from support import made_up_bank
from tiny_models import save_gemma_tokenizer
from torch.nn.functional import normalize

from apl_gym.backbones.loading import load_backbone
from apl_gym.core.classes import Classes, ClassTexts
from apl_gym.envs.keywords import resolve_settings
from apl_gym.errors import InputError

NAMES = ("Dog", "brown fox", "F/A-18", "ox (wild)")
MODELS = {
    "open_clip's CLIP": partial(tiny_models.save_open_clip, config=tiny_models.tiny_clip_config()),
    "open_clip's SigLIP": tiny_models.save_open_clip_siglip,
    "open_clip's SigLIP 2": partial(tiny_models.save_open_clip_siglip, save_tokenizer=save_gemma_tokenizer),
    "transformers' CLIP": tiny_models.save_transformers_clip,
    "transformers' SigLIP": tiny_models.save_siglip,
    "transformers' SigLIP 2": partial(tiny_models.save_siglip, save_tokenizer=save_gemma_tokenizer),
}
# Each template, and where a description goes in it.
TEMPLATES = {
    "a photo of a {}.": "a photo of a {}{}.",
    "{} texture.": "{} texture{}.",
    "{}": "{}{}",
    "A Photo of a {}, a pet.": "A Photo of a {}, a pet{}.",
    'the "{}"-like toy': 'the "{}"-like toy{}',
    "a {} (a pet).": "a {} (a pet){}.",
    "{} ?.": "{} ?{}.",
    " a  {}  toy. ": " a  {}  toy{}. ",
}


@pytest.fixture(scope="module", params=MODELS)
def backbone(request, tmp_path_factory):
    return load_backbone(MODELS[request.param](tmp_path_factory.mktemp("model")), "cpu", "fp32")


@pytest.fixture(scope="module")
def siglip2(tmp_path_factory):
    return load_backbone(MODELS["transformers' SigLIP 2"](tmp_path_factory.mktemp("model")), "cpu", "fp32")


def test_a_prompt_of_words_embeds_as_its_sentence_does(backbone):
    tower = backbone.text_tower
    for template, described in TEMPLATES.items():
        texts = ClassTexts(tower, template, NAMES, [["Has fur", "is red"], [], ["wings"], []])
        endings = [", which has fur", ", which is red", "", ", which has wings", ""]
        sentences = [described.format(*text) for text in zip(("Dog", *NAMES), endings, strict=True)]
        ours = normalize(tower(tower.prepare(texts.plain_prompts())))
        torch.testing.assert_close(ours, backbone.encode_text(sentences), atol=1e-5, rtol=1e-4, msg=template)


def test_the_words_to_learn_are_the_templates_own(backbone):
    encode = backbone.text_tower.vocabulary.encode
    texts = ClassTexts(backbone.text_tower, "a photo of {} on a mat.", NAMES, None)
    assert texts.before == encode("a photo of")
    assert texts.before + texts.after == encode("a photo of on a mat")


@pytest.mark.parametrize("template", ["{}.", "a big {} toy."])
@pytest.mark.parametrize(("first", "last"), [("one", ""), ("", " here"), ("one", " here")])
def test_a_name_is_spaced_as_a_word_wherever_the_context_stands(siglip2, template, first, last):
    encode = siglip2.text_tower.vocabulary.encode
    prompts = ClassTexts(siglip2.text_tower, template, NAMES, None).prompts([(encode(first), encode(last))] * 4)
    assert prompts == [encode(f"{first} {name}{last}.".strip()) for name in NAMES]


def test_text_is_lower_cased_where_the_tokenizers_files_ask_for_it(siglip2):
    assert siglip2.tokenizer.encode("Dog") != siglip2.tokenizer.encode("dog")
    tokens = siglip2.tokenizer(["a dog"], padding="max_length", max_length=64, return_tensors="pt").input_ids
    expected = normalize(siglip2.model.get_text_features(input_ids=tokens).pooler_output)
    torch.testing.assert_close(siglip2.encode_text(["A Dog"]), expected)


def test_zero_shot_takes_the_literal_join(tiny_clip):
    bank = made_up_bank(class_names=NAMES, template="a photo of a {}.")
    descriptions = dict.fromkeys(NAMES, "has fur, etc.")
    settings = resolve_settings(
        backbone=tiny_clip, precision="fp32", descriptions=descriptions, prompt={"join": "literal"}
    )
    ours = Classes.of(bank, settings, torch.device("cpu")).zero_shot.weights / bank.logit_scale
    sentences = [f"a photo of a {name}, which is/has has fur, etc.." for name in NAMES]
    torch.testing.assert_close(ours, load_backbone(tiny_clip, "cpu", "fp32").encode_text(sentences), atol=1e-5, rtol=0)


def test_a_file_with_the_embeddings_of_capitals_still_knows_its_backbone(siglip2, monkeypatch):
    # A random tower gives all texts much the same embedding.
    monkeypatch.setattr("apl_gym.bank.bank._MIN_COSINE", 0.9999)
    names, template = ("DOG", "FOX", "CAT", "OX"), "A {}."

    def check(texts, **how):
        text = siglip2.encode_text(texts, **how).numpy()
        bank = made_up_bank(dim=siglip2.dim, class_names=names, template=template, text=text, backbone=siglip2.name)
        return Classes.of(bank, resolve_settings(precision="fp32"), torch.device("cpu")).backbone

    monkeypatch.setattr("apl_gym.bank.bank.load_backbone", lambda name: siglip2)
    assert check([template.format(name) for name in names], as_written=True) is siglip2
    with pytest.raises(InputError, match="is not that model"):
        check(["something else"] * 4)


def test_every_token_has_a_word_and_a_texts_tokens_spell_it(backbone):
    tower = backbone.text_tower
    vocabulary = tower.vocabulary
    words = [vocabulary.word(token) for token in vocabulary.encode("a photo of")]
    assert "".join(word for word in words if not word.startswith("<token")) == "aphotoof"
    assert all(vocabulary.word(token) for token in (*vocabulary.start, *vocabulary.end, vocabulary.pad))
    assert vocabulary.word(len(tower.tokens) + 5) == f"<token {len(tower.tokens) + 5}>"
