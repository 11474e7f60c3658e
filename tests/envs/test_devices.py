"""The bank, the towers and the learners work on the chosen device, and observations come back as arrays."""

import numpy as np
import pytest
import torch
from stand_in_device import GPUS, StandIn, send_envs_elsewhere
from support import made_up_bank, made_up_env, play

from apl_gym.errors import InputError
from apl_gym.utils.devices import choose_device, choose_precision

DESCRIPTIONS = {f"thing {number}": ["is brown", "is lazy"][: 1 + number % 2] for number in range(4)}
CASES = {
    "residual": {"reward": "likelihood"},
    "transductive": {"learner": "transductive", "noise_rate": 0.2},
    "distilled": {"learner": "distilled", "distilled": {"steps": 2}},
    "coop": {"learner": "coop", "prompt": {"steps": 2}},
    "coop, paper": {
        "learner": "coop",
        "preset": "paper",
        "descriptions": DESCRIPTIONS,
        "prompt": {"epochs": 2, "combine": "log_mean_exp"},
    },
}


@pytest.fixture(
    params=[("residual", 0), ("transductive", 0), ("distilled", 0), ("coop", 0), ("coop", 1), ("coop, paper", 0)],
    ids=str,
)
def probabilities(request, tiny_clip, tiny_siglip):
    case, is_siglip = request.param
    backbone, dim = (tiny_siglip, 32) if is_siglip else (tiny_clip, 16)

    def on(device):
        keywords = {"backbone": backbone, "device": device, "precision": "fp32", "rounds": 2, **CASES[case]}
        return play(made_up_env(made_up_bank(dim=dim), **keywords))[-1][0]["probabilities"]

    return on


def test_on_a_stand_in_device_the_episode_is_the_cpus(probabilities, monkeypatch):
    expected = probabilities("cpu")
    send_envs_elsewhere(monkeypatch)
    with StandIn() as device:
        found = probabilities("auto")
    assert device.operations > 100
    np.testing.assert_allclose(found, expected, atol=1e-3)


@pytest.mark.parametrize("gpu", GPUS)
def test_on_a_gpu_the_episode_is_the_cpus(probabilities, gpu):
    np.testing.assert_allclose(probabilities(gpu), probabilities("cpu"), atol=1e-2)


@pytest.mark.parametrize("gpu", GPUS[:1])
def test_on_cuda_an_episode_repeats_to_the_last_bit(probabilities, gpu):
    np.testing.assert_array_equal(probabilities(gpu), probabilities(gpu))


def test_mps_is_taken_where_there_is_one(monkeypatch):
    monkeypatch.setattr(torch.mps, "device_count", lambda: 0)
    with pytest.raises(InputError, match="finds 0 MPS devices"):
        choose_device("mps")
    monkeypatch.setattr(torch.mps, "device_count", lambda: 1)
    assert (choose_device("mps").type, choose_precision("auto", torch.device("mps"))) == ("mps", "fp32")
