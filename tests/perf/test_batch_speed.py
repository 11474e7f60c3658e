from support import made_up_bank

from apl_gym.envs.vector import TaskVectorEnv
from apl_gym.wrappers import TaskSampler
from apl_perf.batch_speed import TASKS, batch_episodes, measure, single_episodes


def test_both_environments_are_timed_on_whole_episodes_of_the_stated_size():
    bank = made_up_bank(n_classes=10, views=0)
    envs = TaskVectorEnv(2, bank, tasks=TASKS)
    assert envs.sizes[:4] == (300, 10, 10, 8)
    assert measure(batch_episodes(envs), 1).steps == 16
    assert envs.batch.labels_used.tolist() == [0, 0]  # so the resets were timed too
    assert measure(single_episodes(TaskSampler(bank, tasks=TASKS), 1), 1).steps == 8
