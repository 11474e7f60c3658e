import json

import numpy as np
import pytest
import scipy.stats
from support import made_up_bank, made_up_env, play

from apl_gym.bank.npz import save_bank
from apl_gym.errors import InputError
from apl_perf.leave_one_out import leave_one_out, make_table, score_agents, subsample_pool

SCORING = {"learner": "residual", "self_training": False, "rounds": 3}


def test_an_area_is_the_curves_mean_height_on_that_seeds_part_of_the_pool():
    bank = made_up_bank(noise=0.5)
    areas = score_agents(bank, {"random": {}, "herding": {}}, 3, 0.5, **SCORING)
    part = subsample_pool(bank, 0.5, 2)
    assert len(part.pool) == 60
    np.testing.assert_array_equal(part.pool_labels, bank.pool_labels[(part.pool @ bank.pool.T).argmax(axis=1)])
    curve = [info["accuracy"] for _, _, info in play(made_up_env(part, **SCORING), seed=2)]
    assert areas["random"][2] == pytest.approx(100 * np.average(curve, weights=[1, 2, 2, 1]))
    assert len(set(areas["herding"])) == 3


def test_the_table_gives_the_paired_t_tests_interval_for_the_mean_over_sets():
    ours, theirs = np.random.default_rng(0).normal(size=(2, 2, 20))
    shown = make_table("ab", [{"learned": one, "rival": other} for one, other in zip(ours, theirs, strict=True)])
    low, high = scipy.stats.ttest_rel(ours.mean(axis=0), theirs.mean(axis=0)).confidence_interval()
    assert list(shown.columns[-1].cells)[-1] == f"{(low + high) / 2:+.2f} ± {(high - low) / 2:.2f}"


def test_each_set_is_scored_with_weights_that_were_trained_without_it(tmp_path, capsys):
    for seed, name in enumerate("ab"):
        save_bank(made_up_bank(seed=seed, n_classes=3 + seed, per_class=12), tmp_path / f"{name}.npz")
    options = {"rivals": "random", "episodes": 2, "seeds": 2, "out": tmp_path}
    assignments = ["learned.tasks_per_update=1", "rounds=1"]
    leave_one_out(f"{tmp_path}/a.npz,{tmp_path}/b.npz", **options, assignments=assignments)
    assert "learned − random" in capsys.readouterr().out
    for left_out, other in ("ab", "ba"):
        assert f"--data {other} ".encode() in (tmp_path / f"without-{left_out}/agent.safetensors").read_bytes()
        assert len(json.loads((tmp_path / f"without-{left_out}/training.json").read_text())["settings"]["data"]) == 1
    with pytest.raises(InputError, match="two sets or more"):
        leave_one_out(f"{tmp_path}/a.npz,{tmp_path}/a.npz", **options)
