import json

import pytest
import torch
from support import made_up_env, play

from apl_gym.learners import HEADS

DESCRIPTIONS = {f"thing {number}": ["is brown", "is lazy"][: 1 + number % 2] for number in range(4)}


@pytest.mark.parametrize("learner", ["residual", "transductive", "coop", "distilled"])
@pytest.mark.parametrize("keywords", [{}, {"descriptions": DESCRIPTIONS, "prompt": {"combine": "log_mean_exp"}}])
def test_a_stored_head_gives_the_learners_logits(learner, keywords, tiny_clip):
    env = made_up_env(learner=learner, backbone=tiny_clip, precision="fp32", rounds=1, **keywords)
    features = torch.tensor(env.bank.test, device=env.task.device)
    for advance in (env.reset, lambda: play(env)):
        advance()
        head = env.learner.head()
        tensors, facts = head.stored()
        restored = HEADS[head.kind].restored(tensors, json.loads(json.dumps(facts)), backbone=None)
        torch.testing.assert_close(restored.logits(features), env.learner.logits(features), atol=1e-4, rtol=1e-4)
