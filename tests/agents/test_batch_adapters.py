import gymnasium as gym
import numpy as np
import pytest
import torch
from support import made_up_bank
from tianshou.algorithm import PPO
from tianshou.algorithm.modelfree.reinforce import ProbabilisticActorPolicy
from tianshou.algorithm.optim import AdamOptimizerFactory
from tianshou.data import Collector, VectorReplayBuffer
from tianshou.trainer import OnPolicyTrainerParams

from apl_agents.tianshou_batch import TianshouBatch
from apl_gym.errors import InputError

BANK = made_up_bank(n_classes=6, views=0)
TASKS = {"classes": (2, 4), "pool_per_class": (6, 10), "rounds": (1, 3), "families": "all"}


def make(**keywords):
    return gym.make_vec("APL-Tasks-v0", 3, data=BANK, tasks=TASKS, **keywords)


class Actor(torch.nn.Linear):
    def forward(self, obs, state=None, info=None):
        means = super().forward(torch.as_tensor(obs.features))[..., 0]
        return (means, torch.full_like(means, 0.1)), state


class Critic(torch.nn.Linear):
    def forward(self, obs):
        return super().forward(torch.as_tensor(obs.task))


def ppo(envs):
    torch.manual_seed(0)
    policy = ProbabilisticActorPolicy(
        actor=Actor(len(envs.ROW_FEATURES), 1),
        dist_fn=lambda pair: torch.distributions.Independent(torch.distributions.Normal(*pair), 1),
        action_space=envs.single_action_space,
        action_scaling=False,
        action_bound_method=None,
    )
    return PPO(policy=policy, critic=Critic(len(envs.TASK_FEATURES), 1), optim=AdamOptimizerFactory(lr=0.01))


@pytest.mark.parametrize("keywords", [{}, {"tensors": True, "copy": False}])
def test_a_collector_stores_the_episodes_that_each_sub_environment_plays(keywords):
    envs = TianshouBatch(make(**keywords))
    envs.seed(5)
    collector = Collector(ppo(envs.envs), envs, VectorReplayBuffer(90, 3))
    assert collector.collect(n_episode=8, reset_before_collect=True).n_collected_episodes == 8
    for slot, buffer in enumerate(collector.buffer.buffers):
        alone = gym.make_vec("APL-Tasks-v0", 1, data=BANK, tasks=TASKS, autoreset_mode="Disabled")
        obs, _ = alone.reset(seed=5 + slot)
        assert buffer.done.sum() >= 1
        for stored in (buffer[index] for index in range(len(buffer))):
            np.testing.assert_allclose(stored.obs.features, obs["features"][0], atol=1e-4)
            obs, rewards, terminated, _, info = alone.step(stored.act[None])
            np.testing.assert_array_equal(stored.obs_next.mask, obs["mask"][0])
            assert (stored.rew, stored.info.accuracy) == pytest.approx((rewards[0], info["accuracy"][0]), abs=1e-4)
            assert (stored.terminated, stored.info.env_id) == (terminated[0], slot)
            if terminated[0]:
                obs, _ = alone.reset()
    assert collector.collect(n_step=6, random=True, reset_before_collect=True).n_collected_steps == 6


def test_tianshous_ppo_trains_on_it():
    algorithm = ppo(envs := make())
    before = algorithm.policy.actor.weight.clone()
    collector = Collector(algorithm, TianshouBatch(envs), VectorReplayBuffer(24, 3))
    collector.env.seed(0)
    result = algorithm.run_training(
        OnPolicyTrainerParams(
            training_collector=collector,
            max_epochs=1,
            epoch_num_steps=24,
            collection_step_num_env_steps=12,
            batch_size=12,
            verbose=False,
            show_progress=False,
        )
    )
    assert result.train_step == 24
    assert 0 < (algorithm.policy.actor.weight - before).abs().max() < 1


def test_stable_baselines_sees_the_same_step_autoreset():
    pytest.importorskip("stable_baselines3")
    from apl_agents.stable_baselines import StableBaselinesBatch

    envs, plain = StableBaselinesBatch(make(tensors=True, copy=False)), make(autoreset_mode="SameStep")
    envs.seed(2)
    first, expected_first = envs.reset(), plain.reset(seed=2)[0]
    for action in np.random.default_rng(0).random((4, *plain.action_space.shape)):
        (obs, rewards, dones, infos), (expected, gains, ended, _, info) = envs.step(action), plain.step(action)
        np.testing.assert_equal((obs, rewards, dones), (expected, gains, ended))
        for slot, each in enumerate(infos):
            np.testing.assert_equal(each.get("terminal_observation"), info["final_obs"][slot] if ended[slot] else None)
            assert each["accuracy"] == (info["final_info"] if ended[slot] else info)["accuracy"][slot]
    np.testing.assert_equal(first, expected_first)


def test_stable_baselines_ppo_trains_on_it():
    baselines = pytest.importorskip("stable_baselines3")
    from apl_agents.stable_baselines import StableBaselinesBatch

    envs = baselines.common.vec_env.VecMonitor(StableBaselinesBatch(make()))
    model = baselines.PPO("MultiInputPolicy", envs, n_steps=4, batch_size=12, n_epochs=1, seed=0, device="cpu")
    before = model.policy.action_net.weight.clone()
    model.learn(24)
    assert len(model.ep_info_buffer) >= 6
    assert 0 < (model.policy.action_net.weight - before).abs().max() < 1


def test_a_wrapped_batch_and_a_wrong_action_are_refused():
    with pytest.raises(InputError, match="not RecordEpisodeStatistics"):
        TianshouBatch(gym.wrappers.vector.RecordEpisodeStatistics(make()))
    envs = TianshouBatch(make())
    envs.reset()
    with pytest.raises(InputError, match="a score for each row"):
        envs.step(np.zeros((2, 1)), [0, 2])
