"""The gains in hindsight, and the algorithms that train a `CandidatePolicy`."""

import dataclasses
import itertools
from collections import Counter

import gymnasium as gym
import numpy as np
import pytest
import torch
from stand_in_device import ELSEWHERE, StandIn, send_envs_elsewhere
from support import made_up_bank
from tianshou.utils.torch_utils import policy_within_training_step

from apl_agents import CandidatePolicy
from apl_agents.learned.evidence import RIDGE, Evidence, Regression, one_hot_columns
from apl_agents.rl import algorithms
from apl_agents.rl.algorithms import HindsightLearning, QueryPPO, compare_within_tasks, returns_to_go
from apl_agents.rl.gains import SCALE, gains_in_hindsight
from apl_agents.rl.per_candidate import CandidateTrainer
from apl_agents.rl.pgpe import episode_return
from apl_agents.rl.rollouts import Choices
from apl_gym.core.batch_state import BatchState
from apl_gym.envs.task_batch import TaskBatch
from apl_gym.errors import InputError
from apl_gym.wrappers import TaskSampler

BANK = made_up_bank(n_classes=8, views=0)
TASKS = {"classes": (3, 5), "pool_per_class": (6, 9), "rounds": 2, "held_out_per_class": 6}


class Linear(CandidatePolicy):
    def make_network(self, n_features):
        return torch.nn.Linear(n_features, 1)


class WithDropout(CandidatePolicy):
    def make_network(self, n_features):
        return torch.nn.Sequential(torch.nn.Dropout(0.5), torch.nn.Linear(n_features, 1))


def trainer_of(policy_class=Linear, bank=BANK, tasks=TASKS, **settings):
    sampler = TaskSampler(bank, tasks=tasks, reward="accuracy")
    return CandidateTrainer(policy_class, sampler, 0, {"tasks_per_update": 2} | settings)


def drawn(sampler, count):
    rng = np.random.default_rng(5)
    return [sampler.sources[0].draw(rng) for _ in range(count)]


def test_gains_in_hindsight_are_those_of_refitting_the_regression():
    tasks = drawn(TaskSampler(BANK, tasks=TASKS, junk=0.3, noise_rate=0.3), 3)
    assert len({len(task.members) for task in tasks}) > 1
    batch = TaskBatch(tasks, hindsight=True)
    state, hindsight, evidence = batch.state(), batch.hindsight(), Evidence(batch.state())
    asked, rows = (torch.arange(batch.sizes.rows) < 7).expand(3, -1), torch.arange(7, 15).expand(3, -1)
    found = torch.stack(gains_in_hindsight(evidence, hindsight, asked, rows), dim=2)
    fit = Regression.on(state.cosines, asked & (hindsight.answers >= 0))
    counts = fit.present.sum(2, keepdim=True).maximum(evidence.n_classes)
    priors = evidence.prior(fit, one_hot_columns(hindsight.answers, batch.sizes.classes), counts).flatten().numpy()

    def scores(slot, rows):
        task, prior = tasks[slot], priors[slot]
        bank, classes = task.bank, np.eye(len(task.members))
        rows = [row for row in rows if task.answers[row] >= 0]
        points, val = (each - bank.pool.mean(axis=0, dtype=float) for each in (bank.pool[rows], bank.val))
        points, val = (each / np.linalg.norm(each, axis=1, keepdims=True) for each in (points, val))
        of_pool, of_val = (
            torch.tensor(bank.logit_scale * each @ bank.text.T).softmax(1).numpy() for each in (bank.pool, bank.val)
        )
        targets = classes[task.answers[rows]] - prior * of_pool[rows]
        mean = prior * of_val + val @ np.linalg.solve(points.T @ points + RIDGE * np.eye(16), points.T @ targets)
        truth = classes[bank.val_labels]
        right = (torch.tensor(SCALE * mean).softmax(1).numpy() * truth).sum(axis=1)
        return np.array([right.mean(), -len(classes) * (truth - mean).var(axis=1).mean()])

    expected = [[scores(slot, [*range(7), row]) - scores(slot, range(7)) for row in range(7, 15)] for slot in range(3)]
    np.testing.assert_allclose(found, expected, atol=1e-4)
    is_junk = hindsight.answers[:, 7:15] < 0
    assert is_junk.any()
    assert (found[~is_junk].abs().amax(dim=1) > 2e-4).all()


def test_a_querys_log_probability_is_that_with_which_it_is_drawn():
    trainer = trainer_of(algorithm="ppo", temperature=0.3, tasks={"classes": 2, "pool_per_class": 2, "imbalance": 1})
    policy, (ppo,), draws, seen = trainer.policy, trainer.algorithms, 800, []
    policy.bonus.data += 0.5
    one = dataclasses.replace(TaskBatch(drawn(trainer._sampler, 1)).state(), query_size=torch.tensor([2]))
    state = BatchState(**{name: part.expand(draws, *part.shape[1:]) for name, part in vars(one).items()})
    picks = policy.choose(
        state, temperature=0.3, watcher=lambda query, *rest: seen.append((rest[0], query.free, rest[1]))
    )
    queries, shares = list(map(tuple, picks.tolist())), []
    for query, count in Counter(queries).items():
        choices = Choices(
            *(torch.stack([each[queries.index(query)] for each in part]) for part in zip(*seen, strict=True))
        )
        shares.append((count / draws, ppo.log_probability(choices)[0].exp().item()))
    found, expected = np.transpose(shares)
    assert set(queries) <= set(itertools.permutations(range(4), 2))
    assert expected.max() > 2 / 12  # far from uniform
    np.testing.assert_allclose(found, expected, atol=0.04)


def test_ppo_starts_at_a_ratio_of_one_despite_dropout():
    metrics = trainer_of(WithDropout, algorithm="ppo", passes=1).train_step(0).metrics
    assert (metrics["clipped"], metrics["loss"]) == (0, pytest.approx(0, abs=1e-5))


def test_recomputing_large_queries_changes_no_weight(monkeypatch):
    kept, recomputed = trainer_of(algorithm="ppo"), trainer_of(algorithm="ppo")
    kept.train_step(0)
    monkeypatch.setattr(algorithms, "_MOST_KEPT", 0)
    recomputed.train_step(0)
    torch.testing.assert_close(recomputed.agent.state_dict(), kept.agent.state_dict())
    assert kept.agent.bonus.any()


def test_a_step_is_credited_with_its_part_of_the_area_and_compared_within_its_task():
    rewards = np.array([0.3, 0.0, -0.15])
    np.testing.assert_allclose(returns_to_go(rewards), [episode_return(rewards), -0.05, -0.05])
    found = compare_within_tasks([np.array(each) for each in ([10, 2], [12], [0.0], [-2])], [0, 0, 1, 1])
    np.testing.assert_allclose(np.concatenate(found) * np.std([-1, 1, 1, 1, -1]), [-1, 1, 1, 1, -1])
    with pytest.raises(InputError, match="NaN"):
        compare_within_tasks([np.array([np.nan])], [0])


class Clustering(CandidatePolicy):
    """Starts by piling a query on one class. Its bonus and its network can each undo that."""

    def make_network(self, n_features):
        network = torch.nn.Linear(n_features, 1, bias=False)
        torch.nn.init.zeros_(network.weight).data[0, self.FEATURES.index("class_in_query")] = 0.5
        return network


@pytest.mark.parametrize("algorithm", ["hindsight", "ppo", "pgpe"])
def test_each_algorithm_mends_a_policy_that_picks_badly(algorithm):
    bank = made_up_bank(noise=0.1, views=0)
    bank = dataclasses.replace(bank, text=np.roll(bank.text, 1, axis=0))  # so that only labels help
    tasks = {"pool_per_class": 6, "imbalance": 1, "rounds": 1, "query_per_class": 1, "held_out_per_class": 5}
    trainer = trainer_of(Clustering, bank, tasks, algorithm=algorithm, tasks_per_update=16, network_rate=0.05)

    def accuracy():
        batch = TaskBatch(drawn(trainer._sampler, 16))
        batch.step(trainer.agent.choose(batch.state()))
        return batch.accuracy.mean()

    before = accuracy()
    for seed in range(4):
        trainer.train_step(seed)
    assert accuracy() > before + 0.3


def test_hindsight_teaches_the_belief():
    trainer = trainer_of(algorithm="hindsight", tasks_per_update=4, network_rate=0.01)
    batch = TaskBatch(drawn(trainer._sampler, 8), hindsight=True)
    evidence = Evidence(batch.state())
    before = trainer.policy.belief(evidence).loss(batch.hindsight().labels, evidence.rows)
    for seed in range(2):
        trainer.train_step(seed)
    assert trainer.policy.belief(evidence).loss(batch.hindsight().labels, evidence.rows) < 0.9 * before


def test_hindsight_changes_no_pick_and_is_kept_only_for_its_algorithm():
    taught, searched = (trainer_of(algorithm=name).collect() for name in ("hindsight+pgpe", "pgpe"))
    np.testing.assert_array_equal(taught.rew, searched.rew)
    assert all(decision.lessons for decision in taught.obs)
    assert not any(decision.lessons or decision.labels is not None for decision in searched.obs)
    policy = trainer_of().policy
    with policy_within_training_step(policy):
        for algorithm in (HindsightLearning(policy=policy), QueryPPO(policy=policy, temperature=1)):
            with pytest.raises(InputError, match="played"):
                algorithm.update(searched, None, 1)


def test_hindsight_cannot_be_reached_in_a_scored_episode():
    with pytest.raises(InputError, match="never looks at test data"):
        CandidateTrainer(Linear, TaskSampler(BANK, evaluate_on="test"))
    with pytest.raises(InputError, match="Hindsight is for training"):
        gym.make_vec("APL-Tasks-v0", 2, data=BANK, evaluate_on="test", hindsight=True)
    scored = gym.make_vec("APL-Tasks-v0", 2, data=BANK, evaluate_on="test", full_state=True)
    scored.reset(seed=0)
    with pytest.raises(InputError, match="only for training"):
        scored.hindsight()


@pytest.mark.filterwarnings("ignore:.*to a meta parameter")  # which the stand-in claims to be
@pytest.mark.parametrize("algorithm", ["hindsight+pgpe", "ppo"])
def test_training_on_a_stand_in_device_gives_the_metrics_of_the_cpu(monkeypatch, tmp_path, algorithm):
    settings = {
        "algorithm": algorithm,
        "tasks_per_update": 1,
        "tasks": TASKS | {"classes": 2, "rounds": 1, "query_per_class": 1},
    }
    expected = trainer_of(**settings).train_step(0).metrics
    send_envs_elsewhere(monkeypatch)
    with StandIn():
        trainer = trainer_of(**settings)
        found = trainer.train_step(0).metrics
        trainer.save(tmp_path / "saved", "")
        trainer.load(tmp_path / "saved", 2)
    assert trainer.agent.bonus.device == ELSEWHERE
    assert found | {"steps_per_second": 0} == pytest.approx(expected | {"steps_per_second": 0}, abs=1e-4)
