import numpy as np
import pytest
from gymnasium.utils.env_checker import data_equivalence
from support import made_up_env

from apl_gym import Learner
from apl_gym.core.self_training import Labelled

ANSWERS = Labelled(np.array([0, 1]), np.array([2, 3]))


class Counter(Learner):
    def reset(self, pool, rng):
        super().reset(pool, rng)
        self.sizes = []

    def fit(self, ids, targets, weights):
        self.sizes.append(len(ids))

    def logits(self, features):
        return self.pool.classes.zero_shot.logits(features)


def begun(**keywords):
    env = made_up_env(learner=Counter, ust={"check_names": False}, **keywords)
    env.reset(seed=0)
    return env.episode


def test_select_gives_pool_ids_and_changes_nothing():
    episode = begun(max_candidates=20)
    before = episode.state().to_observation()
    selection = episode.select(np.arange(20) >= 16, np.random.default_rng(0))
    assert sorted(selection.ids) == list(episode.candidates[16:])
    assert selection.ms_indicator == pytest.approx(np.log(24 / 4**4))
    assert data_equivalence(episode.state().to_observation(), before, exact=True)


def test_update_leaves_the_candidates_to_next_round():
    episode = begun(max_candidates=117)
    offered = episode.candidates
    episode.update(ANSWERS)
    assert (episode.candidates.tolist(), episode.round) == (offered.tolist(), 0)
    episode.next_round(without=np.array([2]))
    assert (episode.candidates.tolist(), episode.round) == (list(range(3, 120)), 1)
    episode.next_round(5)
    assert episode.round == 5


@pytest.mark.parametrize(
    ("self_training", "fit_teacher", "fits"), [(True, False, 1), (True, True, 2), (False, True, 1)]
)
def test_a_teacher_is_fitted_only_if_it_is_asked_for_and_needed(self_training, fit_teacher, fits):
    episode = begun(self_training=self_training)
    episode.update(ANSWERS, fit_teacher=fit_teacher)
    assert episode.learner.sizes == [2, 2 + len(episode.pseudo_labelled)][-fits:]
    assert bool(len(episode.pseudo_labelled)) == self_training
    episode.update(Labelled(np.array([5]), np.array([0])), fit_teacher=fit_teacher)
    assert len(episode.learner.sizes) == fits + 1


def test_a_fit_cache_stands_in_for_one_episodes_fits_and_not_for_a_clones():
    class Cache(list):
        def fit(self, learner, ids, targets, weights):
            self.append(len(ids))

    env, cache = made_up_env(learner=Counter, self_training=False, initial_labels=2), Cache()
    env.reset(seed=0, options={"fit_cache": cache})
    twin = env.clone()
    for each in (twin, env):
        each.step(np.ones(120))
    assert (cache, env.learner.sizes, twin.learner.sizes) == ([2, 6], [], [6])
    env.reset(seed=0)
    assert (cache, env.learner.sizes) == ([2, 6], [2])
