import dataclasses
import math

import numpy as np
import pytest
import torch
from safetensors import safe_open
from safetensors.torch import save_file
from scipy.spatial.distance import cdist
from scipy.special import softmax
from support import made_up_bank, made_up_env, play, unit

from apl_gym import Prompts, PromptSettings
from apl_gym.backbones.loading import load_backbone
from apl_gym.core.classes import TextClassifier
from apl_gym.errors import InputError
from apl_gym.learners.coop import drift
from apl_gym.learners.gradient import train_paper

NAMES = ("dog", "brown fox", "thing", "quick dog")
DESCRIPTIONS = {"dog": ["is lazy", "has a texture"], "brown fox": ["is quick"], "thing": [], "quick dog": ["is brown"]}


def coop_env(backbone, prompt=None, names=NAMES, template="a photo of a {}.", **keywords):
    bank = made_up_bank(dim=load_backbone(backbone).dim, noise=0.1, class_names=names, template=template)
    return made_up_env(bank, learner="coop", backbone=backbone, precision="fp32", prompt=prompt or {}, **keywords)


def untrained_weights(env):
    context = env.learner.first_context(np.random.default_rng(0))
    return env.learner.layout.classifier(context).weights / env.bank.logit_scale


@pytest.mark.parametrize("model", ["tiny_clip", "tiny_siglip"])
@pytest.mark.parametrize("context", ["shared", "class"])
@pytest.mark.parametrize("template", ["a photo of a {}.", "{} texture.", "a photo of a {}, a lazy thing.", "a {}"])
def test_a_context_set_to_the_template_gives_the_librarys_embeddings(model, context, template, request):
    backbone = request.getfixturevalue(model)
    expected = load_backbone(backbone, "cpu", "fp32").encode_text([template.format(name) for name in NAMES])
    ours = untrained_weights(coop_env(backbone, {"context": context}, template=template))
    torch.testing.assert_close(ours.cpu(), expected, atol=1e-5, rtol=1e-4)


def test_descriptions_follow_the_name_and_as_averages_their_logits(tiny_clip):
    texts = ["dog, which is lazy", "dog, which has a texture", "brown fox, which is quick", "thing"]
    each = load_backbone(tiny_clip, "cpu", "fp32").encode_text([f"a photo of a {text}." for text in texts])
    env = coop_env(tiny_clip, {"context": "description"}, descriptions=DESCRIPTIONS)
    expected = torch.stack([each[:2].mean(dim=0), each[2], each[3]])
    torch.testing.assert_close(untrained_weights(env)[:3].cpu(), expected, atol=1e-5, rtol=1e-4)
    obs, _ = env.reset(seed=0)
    logits = env.bank.logit_scale * obs["features"] @ untrained_weights(env).cpu().numpy().T
    np.testing.assert_allclose(obs["zero_shot"], softmax(logits, axis=1), atol=1e-4)


@pytest.mark.parametrize("combine", ["as", "ae", "log_mean_exp"])
def test_the_ways_to_combine_descriptions(combine):
    rng = np.random.default_rng(0)
    raw, features = rng.normal(size=(6, 8)).astype(np.float32), unit(rng.normal(size=(5, 8)))
    groups = [slice(0, 3), slice(3, 4), slice(4, 6)]
    logits = 10 * features @ unit(raw).T
    scores = {
        "as": [np.exp(logits[:, group].mean(axis=1)) for group in groups],
        "ae": [np.exp(10 * features @ unit(raw[group].mean(axis=0))) for group in groups],
        "log_mean_exp": [softmax(logits, axis=1)[:, group].mean(axis=1) for group in groups],  # eq. 15–16
    }[combine]
    ours = TextClassifier(torch.tensor(raw), [3, 1, 2], 10, combine).logits(torch.tensor(features)).softmax(dim=1)
    np.testing.assert_allclose(ours, (scores / np.sum(scores, axis=0)).T, atol=1e-5)


@pytest.mark.parametrize(("context", "contexts"), [("shared", 1), ("class", 4), ("description", 5)])
def test_a_random_start_has_sixteen_vectors_for_each_owner(tiny_clip, context, contexts):
    env = coop_env(tiny_clip, {"context": context, "start": "random"}, descriptions=DESCRIPTIONS)
    first = env.learner.first_context(np.random.default_rng(0))
    assert first.shape == (16 * contexts, 32)
    assert float(first.std()) == pytest.approx(0.02, rel=0.1)


@pytest.mark.parametrize(("position", "shape"), [("front", "NCCCC."), ("middle", "CCNCC."), ("end", "CCCCN.")])
def test_the_class_name_stands_where_it_is_asked_to(tiny_clip, position, shape):
    layout = coop_env(tiny_clip, {"start": "random", "length": 4, "position": position}).learner.layout
    name, stop = layout.backbone.text_tower.vocabulary.encode("dog.")
    assert "".join({name: "N", stop: "."}.get(symbol, "C") for symbol in layout.symbols[0]) == shape


@pytest.mark.parametrize("model", ["tiny_clip", "tiny_siglip"])
@pytest.mark.parametrize(
    "prompt", [{"learning_rate": 0.05, "steps": 20}, {"schedule": "paper", "start": "random", "epochs": 100}]
)
def test_prompts_learn_classes_that_the_random_tower_knows_nothing_of(model, prompt, request):
    env = coop_env(request.getfixturevalue(model), prompt, self_training=False, query_size=30, rounds=1)
    untrained = (env.bank.test @ untrained_weights(env).cpu().numpy().T).argmax(axis=1)
    assert (untrained == env.bank.test_labels).mean() < 0.6
    assert play(env)[-1][2]["accuracy"] > 0.9


@pytest.mark.parametrize(("schedule", "carried"), [("fast", True), ("paper", False)])
def test_only_the_fast_schedule_carries_its_context_over(tiny_clip, schedule, carried):
    env = coop_env(tiny_clip, {"schedule": schedule, "epochs": 3, "steps": 3}, views=0)
    env.reset(seed=0)
    contexts = []
    for _ in range(2):
        env.learner.fit(np.array([0]), torch.eye(4)[:1], torch.ones(1))
        contexts.append(env.learner.prompts.context)
    assert torch.equal(*contexts) != carried


def test_the_paper_schedule_is_sgd_with_warm_up_cosine_and_full_batches_of_single_views():
    context, batches = torch.ones(1, dtype=torch.float64, requires_grad=True), []
    views = torch.arange(70 * 3.0).reshape(70, 3, 1)

    def loss(features, examples):
        batches.append(features[:, 0])
        assert torch.equal(features[:, 0] // 3, examples.float())
        return 5 * context.square().sum()

    train_paper(
        context, loss, views, PromptSettings(schedule="paper", learning_rate=0.002, epochs=4), np.random.default_rng(0)
    )
    value, velocity = 1.0, 0.0
    for rate in np.repeat([1e-5, *(0.001 * (1 + math.cos(math.pi * epoch / 4)) for epoch in (0, 1, 2))], 2):
        velocity = 0.9 * velocity + 10 * value + 5e-4 * value
        value -= rate * velocity
    assert context.item() == pytest.approx(value, rel=1e-9)
    assert [len(batch) for batch in batches] == [32] * 8
    assert set((torch.cat(batches) % 3).tolist()) == {0, 1, 2}


@pytest.mark.parametrize("model", ["tiny_clip", "tiny_siglip"])
@pytest.mark.parametrize("combine", ["as", "ae", "log_mean_exp"])
def test_reloaded_prompts_score_exactly_alike(model, combine, request, tmp_path):
    prompt = {"steps": 2, "combine": combine, "start": "random", "position": "middle"}
    env = coop_env(request.getfixturevalue(model), prompt, descriptions=DESCRIPTIONS, rounds=1)
    accuracy = play(env)[-1][2]["accuracy"]
    env.learner.prompts.save(tmp_path / "prompts.safetensors")
    loaded = Prompts.load(tmp_path / "prompts.safetensors")
    logits = loaded.logits(env.bank.test)
    assert loaded.class_names == NAMES
    assert torch.equal(logits, env.learner.prompts.logits(env.bank.test))
    assert (logits.argmax(dim=1).cpu().numpy() == env.bank.test_labels).mean() == accuracy


def test_files_that_are_not_these_prompts_are_refused(tiny_clip, tmp_path):
    env, file = coop_env(tiny_clip, {"steps": 1}, rounds=1), tmp_path / "prompts.safetensors"
    play(env)
    env.learner.prompts.save(file)
    with pytest.raises(InputError, match="Cannot write"):
        env.learner.prompts.save(file / "prompts.safetensors")
    with safe_open(file, "pt") as saved:
        metadata, content = saved.metadata(), file.read_bytes()
    tensors = {"context": env.learner.prompts.context.cpu()}
    for damage, message in (
        (lambda: file.write_bytes(content[:-9]), "Cannot read"),
        (lambda: save_file(tensors, file), "not saved prompts"),
        (lambda: save_file(tensors, file, metadata), "is damaged"),
        (lambda: save_file(tensors, file, metadata | {"version": "2"}), "later apl-gym"),
        (file.unlink, "Cannot read"),
    ):
        damage()
        with pytest.raises(InputError, match=message):
            Prompts.load(file)


@pytest.mark.parametrize("model", ["tiny_clip", "tiny_siglip"])
def test_a_name_longer_than_the_tower_is_cut_with_a_warning(model, request):
    with pytest.warns(UserWarning, match="1 class texts are longer"):
        env = coop_env(request.getfixturevalue(model), {"steps": 1}, names=("lazy dog " * 60, *NAMES[1:]))
    assert len(play(env)) == 4


@pytest.mark.parametrize(
    ("prompt", "message"),
    [({"length": 2}, "has 4 tokens"), ({"length": 75}, "no room"), ({"start": "a photo"}, "exactly one {}")],
)
def test_an_impossible_prompt_is_explained(tiny_clip, prompt, message):
    with pytest.raises(InputError, match=message):
        coop_env(tiny_clip, prompt)


def test_drift_is_blind_to_a_shared_move_and_weighs_one_along_the_mean_more():
    mean, start = torch.tensor([0.8, 0.0]), torch.zeros(2, 2)
    across, along = torch.tensor([[0.0, 1], [0, -1]]), torch.tensor([[1.0, 0], [-1, 0]])
    assert float(drift(torch.ones(2, 2), start, mean)) == 0
    assert float(drift(across, start, mean)) == pytest.approx(2 * 0.36)
    assert float(drift(along, start, mean)) == pytest.approx(2 * (0.36 + 6 * 0.64))


def drift_after(backbone, labels, misnamed=False, **prompt):
    """How far training takes the class embeddings from a zero-shot classifier that is the tower's own."""
    env = coop_env(backbone, {"steps": 30} | prompt, self_training=False)
    text = untrained_weights(env).cpu().numpy()
    noise = 0.05 * np.random.default_rng(0).normal(size=env.bank.pool.shape)
    pool = unit(text[(env.bank.pool_labels + misnamed) % 4] + noise)
    bank = dataclasses.replace(env.bank, text=text, pool=pool)
    env = made_up_env(bank, learner="coop", backbone=backbone, precision="fp32", prompt=env.settings.prompt)
    env.reset(seed=0, options={"initial_labels": np.arange(0, 120, 120 // labels)})
    learner = env.learner
    return float(drift(learner.head().weights, learner.pool.classes.zero_shot.weights, learner.pool.mean))


def test_the_anchor_holds_the_prompts_and_lets_go_with_more_labels_or_misleading_names(tiny_clip):
    few = drift_after(tiny_clip, 4)
    assert few < 0.2 * drift_after(tiny_clip, 4, anchor=0)
    assert few < 0.5 * drift_after(tiny_clip, 60)
    misled = drift_after(tiny_clip, 60, misnamed=True)
    assert misled == pytest.approx(drift_after(tiny_clip, 60, misnamed=True, anchor=0))


def test_the_paper_schedule_trains_on_crops_and_never_on_self_trainings_views(tiny_clip):
    def context(**views):
        bank = dataclasses.replace(coop_env(tiny_clip).bank, **views)
        keywords = {"preset": "paper", "descriptions": None, "prompt": {"epochs": 2}, "initial_labels": 4}
        env = made_up_env(bank, learner="coop", backbone=tiny_clip, precision="fp32", **keywords)
        env.reset(seed=0)
        return env.learner.prompts.context

    plain, views = context(pool_views=None), coop_env(tiny_clip).bank.pool_views
    assert torch.equal(context(pool_views=views), plain)
    assert not torch.equal(context(pool_train_views=views), plain)


@pytest.mark.parametrize("learner", ["coop", "distilled"])
def test_on_clip_the_first_labels_beat_zero_shot(clip, learner):
    env = made_up_env("demo-clip", backbone=clip, learner=learner, evaluate_on="val", rounds=1)
    gains = [steps[1][2]["accuracy"] - steps[0][2]["accuracy"] for steps in (play(env, seed) for seed in range(2))]
    assert np.mean(gains) > 0


def test_nearest_words_are_those_of_a_search_through_the_whole_vocabulary(tiny_clip, monkeypatch):
    monkeypatch.setattr("apl_gym.learners.prompts._VECTORS_AT_ONCE", 5)
    env = coop_env(tiny_clip, {"steps": 2, "learning_rate": 0.05}, shots=1, device="cpu")
    env.reset(seed=0)
    prompts, backbone = env.learner.prompts, env.learner.layout.backbone
    distances = cdist(prompts.context, backbone.model.token_embedding.weight)
    for entry, row in zip(prompts.nearest_words(3), distances, strict=True):
        tokens = row.argsort()[:3]
        assert entry.words == tuple(backbone.tokenizer.decode([token]).strip() for token in tokens)
        np.testing.assert_allclose(entry.distances, row[tokens], rtol=1e-5)


def untrained_prompts(backbone, prompt, **keywords):
    learner = coop_env(backbone, prompt, **keywords).learner
    return Prompts(learner.layout, learner.first_context(np.random.default_rng(0)))


@pytest.mark.parametrize("model", ["tiny_clip", "tiny_siglip"])
def test_saved_prompts_that_were_set_from_a_template_give_back_its_words(model, request, tmp_path):
    prompt = {"context": "shared", "start": "a photo of {} texture."}
    untrained_prompts(request.getfixturevalue(model), prompt).save(tmp_path / "prompts.safetensors")
    nearest = Prompts.load(tmp_path / "prompts.safetensors").nearest_words(2)
    assert [entry.words[0] for entry in nearest] == ["a", "photo", "of", "texture"]
    assert all(entry.distances[0] == 0 < entry.distances[1] for entry in nearest)
    assert str(nearest[1]).startswith("all classes, position 1: photo (0.0000), ")


@pytest.mark.parametrize(
    ("context", "vectors", "owner"),
    [("shared", [0, 1], None), ("class", [0, 1], "dog"), ("description", [0, 1, 2, 3], "dog")],
)
def test_nearest_words_say_whose_each_vector_is(tiny_clip, context, vectors, owner):
    prompts = untrained_prompts(tiny_clip, {"context": context, "start": "the {} toy."}, descriptions=DESCRIPTIONS)
    found = [(*entry[:3], entry.words) for entry in prompts.nearest_words(1, class_name="dog")]
    assert found == [(vector, owner, vector % 2, (["the", "toy"][vector % 2],)) for vector in vectors]
    assert prompts.nearest_words(1)[-1][:2] == (len(prompts.context) - 1, owner and "quick dog")


def test_nearest_words_refuse_a_wrong_count_or_class_and_stop_at_the_vocabularys_size(tiny_siglip):
    prompts = untrained_prompts(tiny_siglip, {})
    assert len(prompts.nearest_words(1000)[0].words) == 120
    for count in (0, 1.5, "dog"):
        with pytest.raises(InputError, match="number of words"):
            prompts.nearest_words(count)
    with pytest.raises(InputError, match="Did you mean 'dog'"):
        prompts.nearest_words(class_name="dgo")
