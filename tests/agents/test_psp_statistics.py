"""PSP on per-candidate statistics: the state, the top-k critic, and checkpoints that fit any data."""

import dataclasses

import numpy as np
import pytest
import torch
from support import made_up_bank, unit

import apl_agents
from apl_agents.psp import statistics
from apl_agents.psp.networks import soft_top_k
from apl_agents.psp.statistics import STATISTICS, candidate_statistics
from apl_agents.rl.trainer import PSPTrainer
from apl_gym.errors import InputError
from apl_gym.wrappers.task_sampler import TaskSampler

SMALL = {"state": "statistics", "hidden": 16, "q_critic": "top_k", "alignment": "id"}


def columns(state):
    return dict(zip(STATISTICS, candidate_statistics(state, "cpu").T, strict=True))


def test_the_statistics_single_out_the_rows_that_they_are_named_for(scene):
    _, state = scene(dim=32)
    features = state.features.copy()
    features[5] = unit(features[4:5] + 0.01 * features[6:7])
    probabilities = state.probabilities.copy()
    probabilities[9] = 0.25
    known = {"junk_indices": np.array([80]), "junk_features": features[7:8], "class_embeddings": features[[8] * 4]}
    found = columns(
        dataclasses.replace(
            state, features=features, probabilities=probabilities, labelled_features=features[:3], **known
        )
    )
    assert [found[name].argmax() for name in ("near_junk", "text_cosine", "doubt", "entropy")] == [7, 8, 9, 9]
    assert set(np.argsort(found["near_label"])[-3:]) == {0, 1, 2}
    assert set(np.argsort(found["coverage"])[:4]) == {0, 1, 2, 7}
    assert found["redundancy"].argmax() == min((4, 5), key=lambda row: found["doubtful_coverage"][row])
    assert found["herding_order"].argmax() == found["doubtful_coverage"].argmax()
    assert np.count_nonzero(found["herding_order"]) == 20
    assert found["junk_rate"] == pytest.approx(3 / 5)


def test_blocks_change_nothing_and_a_sample_of_columns_little(scene, monkeypatch):
    state = scene(rows=300, dim=4)[1]
    whole = columns(state)
    monkeypatch.setattr(statistics, "BLOCK_ROWS", 64)
    in_blocks = columns(dataclasses.replace(state))
    monkeypatch.setattr(statistics, "MOST_COLUMNS", 250)
    sampled = columns(dataclasses.replace(state))
    for name in STATISTICS:
        np.testing.assert_allclose(in_blocks[name], whole[name], atol=1e-3, err_msg=name)
    assert 0.8 < np.corrcoef(sampled["coverage"], whole["coverage"])[0, 1] < 0.9999


@pytest.mark.parametrize("rows", [1, 5])
def test_a_last_round_of_copies_has_finite_statistics(scene, rows):
    _, state = scene(labels=(), features=unit(np.ones((rows, 8))), probabilities=np.eye(4)[np.zeros(rows, int)])
    assert np.isfinite(candidate_statistics(state, "cpu")).all()


def test_soft_top_k_marks_the_highest_scores_and_keeps_their_number():
    scores = torch.tensor([3.0, -3, 0.1, -0.1, -4], requires_grad=True)
    picked = soft_top_k(scores, 2)
    assert picked.tolist() == pytest.approx([1, 0, 0.622, 0.378, 0], abs=1e-3)
    assert torch.autograd.grad(picked.sum(), scores)[0].abs().max() < 1e-6
    assert soft_top_k(scores, 5).tolist() == [1] * 5


def test_it_learns_which_rows_pay_and_its_checkpoint_finds_them_in_other_data(scene, tmp_path):
    task, _ = scene(rows=12, query_size=2)
    agent = apl_agents.make("psp", task, 0, **SMALL, learning_rate=0.003, temperature=0.01, updates_per_round=1)
    for seed in range(300):
        state = scene(rows=12, query_size=2, seed=seed)[1]
        action = agent.compute_action(state)
        picked = np.argsort(action[state.indices])[-2:]
        agent.observe(state, action, -columns(state)["doubt"][picked].sum(), state, True)
    agent.save(tmp_path / "psp.safetensors")

    task, state = scene(rows=200, n_classes=3, dim=20)
    loaded = apl_agents.make("psp", task, 1, checkpoint=tmp_path / "psp.safetensors")
    picked, doubt = np.flatnonzero(loaded.weights(state)), columns(state)["doubt"]
    assert len(picked) == 5
    assert doubt[picked].mean() < np.quantile(doubt, 0.2)
    with pytest.raises(InputError, match="holds networks for"):
        apl_agents.make("psp", task, 1, hidden=16).load(tmp_path / "psp.safetensors")


def test_training_mixes_banks_and_measures_rewards_against_the_same_task():
    banks = [made_up_bank(), made_up_bank(n_classes=3, dim=24)]
    sampler = TaskSampler(banks, rounds=2)
    trainer = PSPTrainer(sampler, 0, SMALL | {"episodes_per_task": 3, "updates_per_round": 1})
    for seed in range(2):
        trainer.train_step(seed)
    rewards = np.array([part.rew[:4] for part in trainer.collector.buffer.buffers]).reshape(2, 3, 4)
    assert np.abs(rewards.sum(axis=1)).max() < 1e-9 < rewards.std(axis=1).min()
