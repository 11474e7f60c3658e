import numpy as np
import pandas as pd
import pytest
from gymnasium.error import ResetNeeded
from scipy.stats import chisquare
from support import made_up_bank, made_up_env, play

from apl_gym import Annotator
from apl_gym.data.confusion import confusion_matrix
from apl_gym.errors import InputError

MATRIX = [[8, 2, 0, 0], [0, 10, 0, 0], [1, 1, 4, 4], [5, 0, 0, 5]]
NAMES = ("cat", "dog", "élan")


def answers_by_row(env):
    return dict(zip(env.labelled_rows.tolist(), env.episode.labelled.labels.tolist(), strict=True))


@pytest.mark.parametrize(
    ("keywords", "expected"),
    [
        ({"noise": "symmetric", "noise_rate": 0.3}, np.full((4, 4), 0.1) + 0.6 * np.eye(4)),
        ({"noise_rate": 0.3}, np.full((4, 4), 0.1) + 0.6 * np.eye(4)),
        ({"noise": "symmetric", "noise_rate": 1}, (1 - np.eye(4)) / 3),
        ({"noise": "pair", "noise_rate": 0.4}, np.array([[6, 4, 0, 0], [0, 6, 4, 0], [0, 0, 6, 4], [4, 0, 0, 6]]) / 10),
        ({"noise": MATRIX}, np.array(MATRIX) / 10),
    ],
)
def test_answers_follow_the_confusion_matrix_and_info_counts_the_wrong_ones(keywords, expected):
    env = made_up_env(made_up_bank(per_class=1000, views=0), shots="all", rounds=0, **keywords)
    obs, info = env.reset(seed=0)
    counts = np.zeros((4, 4))
    np.add.at(counts, (env.bank.pool_labels[env.labelled_rows], obs["labels"]), 1)
    assert not counts[expected == 0].any()
    assert chisquare(counts[expected > 0], 1000 * expected[expected > 0], ddof=3).pvalue > 0.001
    assert info["wrong_labels"] == counts.sum() - counts.trace() > 0


def test_an_answer_depends_on_the_seed_but_not_on_who_asks_or_when():
    env = made_up_env(noise_rate=0.5, query_size=40, self_training=False)
    seen = []
    for seed, sign in ((0, 1), (0, -1), (1, 1)):
        play(env, seed, lambda obs, sign=sign: 2.0 ** (sign * np.arange(len(obs["indices"]))))
        seen.append(answers_by_row(env))
    assert list(seen[0]) != list(seen[1])
    assert seen[0] == seen[1] != seen[2]


def test_noise_changes_neither_the_pools_order_nor_random_queries():
    clean, noisy = (play(made_up_env(**keywords)) for keywords in ({}, {"noise_rate": 0.5}))
    for (_, _, info), (_, _, other) in zip(clean, noisy, strict=True):
        assert info["queried"].tolist() == other["queried"].tolist()
        assert info["wrong_labels"] == 0
    assert noisy[-1][2]["wrong_labels"] > 0


def test_nothing_observed_tells_a_wrong_label_from_a_right_one():
    """An oracle that errs looks exactly like a right one in a world where its answers are the truth."""
    noisy = made_up_env(noise_rate=0.5)
    steps, labels = play(noisy), noisy.bank.pool_labels.copy()
    labels[noisy.labelled_rows] = steps[-1][0]["labels"]
    for (obs, reward, _), (other, same, _) in zip(
        steps, play(made_up_env(made_up_bank(pool_labels=labels))), strict=True
    ):
        assert reward == same
        assert all(np.array_equal(obs[key], other[key]) for key in obs)


class Tiring(Annotator):
    """Right five times, and then guesses."""

    def reset(self, rng):
        super().reset(rng)
        self.asked = []

    def answer(self, rows, true_labels):
        turns = len(self.asked) + np.arange(len(rows))
        self.asked += rows.tolist()
        return np.where(turns < 5, true_labels, self.rng.integers(4, size=len(rows)))


@pytest.mark.parametrize("oracle", [Tiring, Tiring()])
def test_a_users_oracle_answers_and_is_seeded(oracle):
    env = made_up_env(oracle=oracle)
    obs, _, info = play(env)[-1]
    truth = env.bank.pool_labels[env.labelled_rows]
    assert obs["labels"][:5].tolist() == truth[:5].tolist()
    assert info["wrong_labels"] == (obs["labels"] != truth).sum() > 0
    assert play(env)[-1][0]["labels"].tolist() == obs["labels"].tolist()


def test_a_users_oracle_is_asked_for_bank_rows_and_a_clone_has_its_own():
    oracle = Tiring()
    env = made_up_env(oracle=oracle)
    env.reset(seed=0)
    env.clone().step(np.ones(120))
    assert oracle.asked == []
    assert env.step(np.ones(120))[4]["queried"].tolist() == oracle.asked


@pytest.mark.parametrize("answers", [[0, 1], [0, 1, 2, 4], [0, -2, 2, 3], ["thing 0"] * 4, [0.5] * 4, None])
def test_a_bad_answer_is_refused(answers):
    env = made_up_env(oracle=type("Odd", (Annotator,), {"answer": lambda *_: answers})())
    env.reset(seed=0)
    with pytest.raises(InputError, match="4 class numbers from 0 to 3"):
        env.step(np.ones(120))


@pytest.mark.parametrize(
    ("keywords", "cause"),
    [
        ({"noise": "symetric", "noise_rate": 0.1}, "Did you mean 'symmetric'"),
        ({"noise": "pair"}, "needs `noise_rate`"),
        ({"noise_rate": 25}, "noise_rate=25"),
        ({"noise": 0.25}, "noise_rate=0.25"),
        ({"noise": MATRIX, "noise_rate": 0.1}, "its own rates"),
        ({"noise": np.eye(3)}, r"shape \(3, 3\), but there are 4"),
        ({"noise": [[1, 0], [1]]}, "4 rows of 4"),
        ({"noise": np.diag([1, 0, 1, 1])}, "row for 'thing 1'"),
        ({"noise": np.eye(4) - 0.1}, "not negative"),
        ({"noise": "nowhere.csv"}, "Cannot read"),
        ({"oracle": Tiring, "noise_rate": 0.1}, "not both"),
        ({"oracle": object()}, "subclass of apl_gym.Annotator"),
        ({"shots": 2, "initial_labels": 3}, "not both"),
        ({"shots": "some"}, "shots"),
    ],
)
def test_bad_keywords_name_their_cause(keywords, cause):
    with pytest.raises(InputError, match=cause):
        made_up_env(**keywords)


@pytest.mark.parametrize(
    "content",
    [
        b"8,2,0\n0,5,5\n1,0,9",
        b"\xef\xbb\xbf0.8, 0.2, 0\r\n\r\n0, 0.5, 0.5\r\n0.1, 0, 0.9\r\n",
        b"sep=;\r\n0,8;0,2;0\r\n0;0,5;0,5\r\n0,1;0;0,9\r\n",
        b"80%,20%,,\n,50%,50%,\n10%,,90%,\n,,,\n",
        b"8.0e-01 2.0e-01 0.0e+00\n0 0.5 0.5\n0.1 0 0.9\n",
        b'"8,000","2,000",0\n0,500,500\n100,0,900\n',
        b",0,1,2\n0,8,2,0\n1,0,5,5\n2,1,0,9\n",
        b"cat,dog,\xe9lan\n8,2,0\n0,5,5\n1,0,9\n",
        "true\tDog\tÉlan\tCat\nÉlan\t0\t9\t1\nCat\t2\t0\t8\nDog\t5\t5\t0\n".encode("utf-16"),
        "dog,5,0,5\ncat,2,8,0\nélan,0,1,9\n".encode(),
        b"8.000;2.000;0\n0;500;500\n1.000,5;0;9.004,5\n",
        "1\u00a0600\t400\t0\n0\t0,5\t0,5\n1\t0\t9\n".encode(),
        b'"1,600.0",400,0\n0,.5,.5\n1,0,9\n',
        "Errors in May,,,,\n\n,cat,dog,élan,All\ncat,8,2,0,10\ndog,0,5,5,10\nélan,1,0,9,10\nAll,9,7,14,30\n".encode(),
        ",dog,cat,élan\n0,5,0,5\n1,2,8,0\n2,0,1,9\n".encode(),
    ],
)
def test_a_matrix_as_people_save_it(content, tmp_path):
    (tmp_path / "matrix.csv").write_bytes(content)
    expected = [[0.8, 0.2, 0], [0, 0.5, 0.5], [0.1, 0, 0.9]]
    np.testing.assert_allclose(confusion_matrix(str(tmp_path / "matrix.csv"), NAMES), expected)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "3 rows of 3"),
        ("1,0,0\n0,1,0\n", "3 rows of 3"),
        ("1,0,0\n0,1\n0,0,1\n", "Each row needs 3"),
        ("1,0,0\n0,one,0\n0,0,1\n", "'one' is not a number"),
        ("cat,dog,emu\n1,0,0\n0,1,0\n0,0,1\n", "lack élan"),
        ("1.600;400;0\n0;5;5\n1;0;9\n", "'1.600' may be thousands or a decimal"),
        ("0.8;0,2;0\n0;5;5\n1;0;9\n", "others a decimal comma"),
    ],
)
def test_a_bad_file_names_its_fault(text, cause, tmp_path):
    (tmp_path / "matrix.csv").write_text(text)
    with pytest.raises(InputError, match=cause):
        confusion_matrix(tmp_path / "matrix.csv", NAMES)


def test_a_data_frame_is_read_by_its_headings_and_an_npy_file_by_position(tmp_path):
    counts = np.array([[8, 2, 0], [0, 5, 5], [1, 0, 9]])
    frame = pd.DataFrame(counts, NAMES, NAMES).iloc[[2, 0, 1], [1, 0, 2]]
    np.save(tmp_path / "matrix.npy", counts)
    for given in (frame, pd.DataFrame(counts), tmp_path / "matrix.npy"):
        np.testing.assert_allclose(confusion_matrix(given, NAMES), counts / 10)
    np.save(tmp_path / "matrix.npy", counts.astype(object))
    for name, cause in (("matrix.npy", "allow_pickle=False"), ("matrix.xlsx", "as CSV")):
        (tmp_path / name).touch()
        with pytest.raises(InputError, match=cause):
            confusion_matrix(tmp_path / name, NAMES)


@pytest.mark.parametrize(("shots", "counts"), [(0, [0] * 4), (3, [3, 3, 3, 2]), ("all", [58, 30, 30, 2])])
def test_shots_label_so_many_of_each_class_at_reset(shots, counts):
    env = made_up_env(made_up_bank(pool_labels=np.repeat(range(4), [58, 30, 30, 2])), shots=shots, rounds=0)
    obs, info = env.reset(seed=0)
    assert np.bincount(obs["labels"], minlength=4).tolist() == counts
    assert info["labels_used"] == sum(counts)
    assert not env.is_running
    with pytest.raises(ResetNeeded):
        env.step(np.ones(120))


def test_shots_are_drawn_by_the_seed_and_queries_can_follow():
    env = made_up_env(shots=2)
    firsts = [set(env.labelled_rows[:8]) for seed in (0, 1) if play(env, seed)[-1][2]["labels_used"] == 20]
    assert firsts[0] != firsts[1]


def test_the_ids_of_shots_say_nothing_about_a_candidates_class():
    """If the shots were each class's lowest ids, no candidate could be of the class of a shot with a higher id."""
    env, few_shot, matches = made_up_env(shots=5, query_size=100), made_up_env(shots=5, rounds=0), []
    for seed in range(10):
        shots, _ = env.reset(seed=seed)
        few_shot.reset(seed=seed)
        assert env.labelled_rows.tolist() == few_shot.labelled_rows.tolist()
        obs = env.step(np.ones(120))[0]
        is_lower = obs["labelled_indices"][20:, None] < shots["labelled_indices"]
        matches += (obs["labels"][20:, None] == shots["labels"])[is_lower].tolist()
    assert np.mean(matches) == pytest.approx(1 / 4, abs=0.02)


def test_an_episode_whose_reset_failed_cannot_be_stepped():
    env = made_up_env(oracle=type("Mute", (Annotator,), {"answer": lambda *_: None})())
    env.reset(seed=0)
    with pytest.raises(InputError):
        env.reset(options={"initial_labels": 3})
    with pytest.raises(ResetNeeded):
        env.step(np.ones(120))
