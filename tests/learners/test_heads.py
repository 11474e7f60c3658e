import json

import pytest
import torch
from support import made_up_env, play

from apl_gym.learners.registry import HEADS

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
