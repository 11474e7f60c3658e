import json
from dataclasses import dataclass

import pytest
import torch
from support import made_up_env, play

from apl_gym import Classifier, Head, Learner, TextHead
from apl_gym.errors import InputError
from apl_gym.learners.classifier import HEADS

DESCRIPTIONS = {f"thing {number}": ["is brown", "is lazy"][: 1 + number % 2] for number in range(4)}


@pytest.mark.parametrize("learner", ["residual", "transductive", "coop", "distilled"])
@pytest.mark.parametrize("keywords", [{}, {"descriptions": DESCRIPTIONS, "prompt": {"combine": "log_mean_exp"}}])
def test_a_stored_head_gives_the_learners_logits(learner, keywords, tiny_clip):
    env = made_up_env(learner=learner, backbone=tiny_clip, precision="fp32", rounds=1, **keywords)
    features = torch.tensor(env.bank.test, device=env.task.device)
    for advance in (env.reset, lambda: play(env)):
        advance()
        head = env.learner.head()
        tensors, metadata = head.to_tensors()
        restored = HEADS[head.kind].from_tensors(tensors, json.loads(json.dumps(metadata)), backbone=None)
        torch.testing.assert_close(restored.logits(features), env.learner.logits(features), atol=1e-4, rtol=1e-4)


def test_a_linear_head_stored_with_a_favour_and_no_logit_weight_scores_as_it_did():
    tensors = {
        "weights": torch.eye(2),
        "mean": torch.tensor([0.0, 1.0]),
        "coefficients": torch.tensor([[2**0.5, 0], [0, 0]]),
        "bias": torch.tensor([0.0, 3.0]),
        "favour": torch.tensor([1.0, 0.0]),
    }
    head = HEADS["linear"].from_tensors(tensors, {"log_shares": None, "probability_weight": 4.0}, backbone=None)
    torch.testing.assert_close(head.logits(torch.tensor([[1.0, 0.0]])), torch.tensor([[1 + 2.0, 3 + 2.0]]))


@dataclass
class NearestHead(Head):
    examples: torch.Tensor
    targets: torch.Tensor

    def logits(self, features):
        return 5 * self.targets[(features @ self.examples.T).argmax(dim=1)]


class Nearest(Learner):
    def fit(self, ids, targets, weights):
        self.model = NearestHead(self.pool.features(ids), targets)

    def logits(self, features):
        return self.model.logits(features)

    def head(self):
        return self.model


def test_a_users_head_is_loaded_only_when_it_is_named(tmp_path):
    play(env := made_up_env(learner=Nearest))
    Classifier.of(env).save(file := tmp_path / "classifier.safetensors")
    for other in (None, TextHead):
        with pytest.raises(InputError, match=r"'NearestHead'.*give its module:Class as `head`"):
            Classifier.load(file, head=other)
    expected = env.learner.logits(torch.tensor(env.bank.test, device=env.task.device)).softmax(dim=1).cpu()
    torch.testing.assert_close(
        torch.tensor(Classifier.load(file, head=NearestHead).probabilities(env.bank.test)), expected
    )


@pytest.mark.parametrize("scale", [1, 0.01])
def test_a_head_that_disagrees_with_its_learner_is_not_exported(scale):
    class Forgetful(Nearest):
        def logits(self, features):
            return scale * super().logits(features)

        def head(self):
            return TextHead(weights=scale * self.pool.classes.text)

    play(env := made_up_env(learner=Forgetful))
    with pytest.raises(InputError, match="`head` of Forgetful gives other logits"):
        Classifier.of(env)
