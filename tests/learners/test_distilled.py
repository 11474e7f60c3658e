import numpy as np
import torch
from support import made_up_bank, made_up_env, play, unit

from apl_gym import Prompts
from apl_gym.learners.transductive import limit_spread, regression_probes


def distilled_env(backbone, **keywords):
    bank = made_up_bank(noise=0.15, class_names=("dog", "brown fox", "thing", "quick dog"))
    return made_up_env(bank, learner="distilled", backbone=backbone, precision="fp32", device="cpu", **keywords)


def test_the_loss_weighs_an_embeddings_error_by_its_directions_variance():
    rng = np.random.default_rng(0)
    basis, variances = np.linalg.qr(rng.normal(size=(200, 4)))[0], np.array([1, 1e-1, 1e-2, 1e-3])
    features = torch.tensor(basis * np.sqrt(200 * variances)).float()
    losses = (regression_probes(features, damping=2) @ features).square().sum(dim=0)
    np.testing.assert_allclose(losses, variances**2 / (variances + 0.0025) / (variances + 0.02), rtol=1e-2)


def test_the_prompts_come_to_agree_with_the_teacher_and_work_without_it(tiny_clip, tmp_path):
    env = distilled_env(tiny_clip, distilled={"steps": 30, "learning_rate": 0.01})
    play(env)
    learner, features = env.learner, torch.tensor(unit(env.bank.test))
    untrained = learner.layout.classifier(learner.first_context(np.random.default_rng(0)))
    learner.prompts.save(tmp_path / "prompts.safetensors")
    loaded = Prompts.load(tmp_path / "prompts.safetensors", device="cpu")
    torch.testing.assert_close(loaded.logits(features), learner.logits(features))
    taught = learner.teacher.logits(features).argmax(dim=1)
    agreement = [
        float((model.logits(features).argmax(dim=1) == taught).float().mean()) for model in (untrained, loaded)
    ]
    assert agreement[0] < 0.6
    assert agreement[1] > 0.95


def test_a_snapshot_holds_the_prompts_and_the_judgement_of_the_labels(tiny_clip):
    env, fresh = (distilled_env(tiny_clip, distilled={"steps": 1}, noise_rate=0.3) for _ in range(2))
    play(env)
    fresh.reset(seed=0)
    fresh.learner.restore(env.learner.snapshot())
    torch.testing.assert_close(fresh.learner.prompts.context, env.learner.prompts.context)
    assert fresh.learner.clean_probabilities.tolist() == env.learner.teacher.clean_probabilities.tolist()


def test_a_teacher_surer_than_zero_shot_is_scaled_down_and_no_other():
    zero_shot = torch.tensor([[1.0, -1.0], [-3.0, 3.0]])
    assert limit_spread(torch.tensor([[8.0, -8.0], [0.0, 0.0]]), zero_shot).tolist() == [[4, -4], [0, 0]]
    assert limit_spread(zero_shot / 2, zero_shot).tolist() == (zero_shot / 2).tolist()


def test_the_rate_follows_the_size_of_the_token_embeddings_unless_it_is_given(tiny_clip):
    learner = distilled_env(tiny_clip).learner
    assert learner.settings.learning_rate == float(learner.layout.backbone.text_tower.tokens.std()) / 4
    assert distilled_env(tiny_clip, distilled={"learning_rate": 0.05}).learner.settings.learning_rate == 0.05
