import copy
import gc
import random
import subprocess
import sys
import weakref
from pathlib import Path

import numpy as np
import pytest
import torch
from support import distinct_agents, made_up_bank

import apl_agents
from apl_agents.registry import AGENTS, check_agent_name, check_agent_settings
from apl_gym.errors import InputError

NAMES = [name + suffix for name in distinct_agents() for suffix in ("", "_pcb")]
EXAMPLES = Path(__file__).parents[2] / "examples"


def small(name, env, seed=0):
    settings = {"psp": {"hidden": 16, "updates_per_round": 1}, "gcnal": {"steps": 2}}
    return apl_agents.make(name, env, seed, **settings.get(name.removesuffix("_pcb"), {}))


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize(
    ("keywords", "labels"),
    [
        ({"self_training": True}, 12),
        ({"preset": "paper", "initial_labels": 1}, 12),
        ({"max_candidates": 20, "sampling": "top_k", "reward": "accuracy"}, 12),
        ({"query_size": 1}, 3),
        ({"data": made_up_bank(per_class=3), "query_size": 5}, 12),
    ],
    ids=["self-training", "paper", "candidates", "single", "pool runs out"],
)
def test_every_agent_plays_the_plain_loop(make_env, play, name, keywords, labels):
    env = make_env(**keywords)
    rows = [row for query in play(small(name, env), env) for row in query if row >= 0]
    assert len(set(rows)) == len(rows) == labels


@pytest.mark.parametrize("name", NAMES)
def test_the_seed_reaches_every_random_choice_and_no_global_generator_is_used(make_env, play, name):
    def global_states():
        return random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()  # noqa: NPY002

    env, before = make_env(rounds=4), global_states()
    first, again, other = (play(small(name, env, seed), env) for seed in (1, 1, 2))
    assert first == again
    unseeded = ("random", "entropy", "margin", "coreset", "herding", "herding_junk", "learned")
    assert (first != other) == (name not in unseeded)
    assert global_states() == before


@pytest.mark.parametrize("name", ["badge", "badge_pcb", "psp", "psp_pcb"])
def test_reset_with_a_seed_restarts_the_random_choices(scene, name):
    task, state = scene(rows=200)
    agent, actions = small(name, task), []
    for seed in (3, None, 3):
        agent.reset(seed)
        actions.append(agent.compute_action(state).tolist())
    assert actions[0] == actions[2] != actions[1]


def test_one_seed_gives_the_env_the_agent_and_pcb_unlike_streams(make_env):
    env = make_env()
    agent = apl_agents.make("badge_pcb", env, seed=0)
    assert len({rng.random() for rng in (agent.rng, agent.base.rng, np.random.default_rng(0))}) == 3


@pytest.mark.parametrize("name", NAMES)
def test_an_agent_keeps_no_environment_and_changes_no_observation(make_env, name):
    env = make_env(initial_labels=4)
    agent, alive = small(name, env), weakref.ref(env.unwrapped)
    obs, _ = env.reset(seed=0)
    before = copy.deepcopy(obs)
    for _ in range(2):
        agent.observe(obs, agent.compute_action(obs), -1.0, obs, False)
    np.testing.assert_equal(obs, before)
    del env
    if alive() is not None:  # a full collection is slow, and needed only for cycles
        gc.collect()
    assert alive() is None


@pytest.mark.parametrize("name", NAMES)
def test_only_psp_self_trains_and_learns_from_the_reward(scene, name):
    assert apl_agents.resolve(name).self_training is name.startswith("psp")
    assert small(name, scene()[0]).learns_from_reward is name.startswith("psp")


@pytest.mark.parametrize(("name", "hint"), [("bagde", "'badge'"), ("PSP", "'psp'"), ("badge-pcb", "'badge_pcb'")])
def test_an_unknown_name_suggests_the_nearest(name, hint):
    with pytest.raises(InputError, match=f"Did you mean {hint}"):
        apl_agents.resolve(name)
    with pytest.raises(InputError, match=f"Did you mean {hint}"):
        check_agent_name(name)


def test_names_and_settings_are_checked_without_torch():
    code = (
        "import sys, apl_agents.registry as registry\n"
        "for name in ('psp_pcb', 'wave:Mine_pcb', 'skactiveml:TypiClust_pcb'):\n"
        "    registry.check_agent_settings(name, {'gamma': 0.5, 'proposal_size': 9})\n"
        "assert not {'torch', 'tianshou', 'sklearn', 'skactiveml'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("settings", [{"gama": 1}, {"proposal_shar": 1}, {"most_rows": 0}, {"fallback": "none"}])
def test_settings_are_refused_early_as_make_refuses_them(scene, name, settings):
    with pytest.raises(InputError) as late:
        apl_agents.make(name, scene()[0], **settings)
    with pytest.raises(InputError) as early:
        check_agent_settings(name, settings)
    assert str(early.value).split(" ", 1)[1] == str(late.value).split(" ", 1)[1]


@pytest.mark.parametrize("name", NAMES)
def test_only_learned_was_trained_with_validation_labels(scene, name):
    assert small(name, scene()[0]).learned_from_validation is name.startswith("learned")


def test_a_method_says_where_its_code_comes_from(monkeypatch):
    monkeypatch.chdir(EXAMPLES)
    methods = map(apl_agents.resolve, ("badge_pcb", "own_agent:Disagreement_pcb", "skactiveml:CoreSet"))
    assert [(method.balanced, method.plugin, method.library) for method in methods] == [
        (True, None, None),
        (True, "own_agent:Disagreement", None),
        (False, None, "scikit-activeml"),
    ]


def test_a_class_added_to_the_table_has_a_name(scene, monkeypatch):
    class Mine(apl_agents.Agent):
        def weights(self, state):
            return state.probabilities[:, 0]

    monkeypatch.setitem(AGENTS, "mine", Mine)
    assert isinstance(apl_agents.make("mine_pcb", scene()[0]).base, Mine)


@pytest.mark.parametrize(
    ("name", "keywords", "message"),
    [
        ("psp", {"gama": 0.5}, "Did you mean 'gamma'"),
        ("psp", {"gamma": 2}, "gamma=2"),
        ("psp_pcb", {"proposal_share": 0}, "proposal_share=0"),
        ("entropy", {"gamma": 0.5}, "no settings"),
        ("badge", {"seed": -1}, "seed"),
        ("badge", {"env": "APL-Demo-v0"}, "environment"),
        (None, {}, "must be a string"),
    ],
)
def test_bad_arguments_name_their_cause(scene, name, keywords, message):
    with pytest.raises(InputError, match=message):
        apl_agents.make(name, **{"env": scene()[0]} | keywords)


def test_bad_observations_name_their_cause(scene):
    task, state = scene()
    agent = apl_agents.make("psp", task)
    for obs, message in [
        ((state.to_observation(), {}), r"returns \(obs, info\)"),
        ({"indices": state.indices}, "lacks the key 'features'"),
        (scene(rows=90)[1], "made for a pool of 81"),
        (scene(rows=0)[1], "no unlabelled samples"),
        (scene(dim=9)[1], r"\(4, 8\), but are shown \(4, 9\)"),
    ]:
        with pytest.raises(InputError, match=message):
            agent.compute_action(obs)


@pytest.mark.parametrize(
    ("weights", "message"), [(np.full(40, np.nan), "NaN"), (-np.ones(40), "negative"), ([1], "shape"), (None, "shape")]
)
def test_bad_weights_are_traced_to_their_agent(scene, weights, message):
    class Faulty(apl_agents.Agent):
        def weights(self, state):
            return weights

    task, state = scene()
    with pytest.raises(InputError, match=f"Faulty.weights.*{message}"):
        Faulty(task).compute_action(state)


def test_the_example_runs_from_its_folder(make_env, play, monkeypatch):
    monkeypatch.chdir(EXAMPLES)
    env, path = make_env(), list(sys.path)
    plain, balanced, control = (
        play(apl_agents.make(name, env, seed=0), env)
        for name in ("own_agent:Disagreement", "own_agent:Disagreement_pcb", "random")
    )
    assert plain[0] == balanced[0] == control[0]
    assert control[1] != plain[1] != balanced[1]
    assert sys.path == path


@pytest.mark.parametrize(
    ("name", "error", "message"),
    [
        ("absent:Mine", InputError, "no module 'absent' in"),
        ("half_written.py:Mine", InputError, "write my_agent:MyAgent"),
        ("half_written:", InputError, "module:Class"),
        ("half_written:Mien", InputError, "Did you mean 'Mine'"),
        ("half_written:Plain", InputError, "subclass of apl_agents.Agent"),
        ("half_written:Empty", InputError, "must define weights"),
        ("needy:Mine", ModuleNotFoundError, "absent_library"),
    ],
)
def test_faults_in_a_users_module_are_named(tmp_path, monkeypatch, name, error, message):
    lines = ["from apl_agents import Agent", "class Plain: ...", "class Empty(Agent): ..."]
    (tmp_path / "half_written.py").write_text("\n".join([*lines, "class Mine(Agent): weights = print"]))
    (tmp_path / "needy.py").write_text("import absent_library")
    monkeypatch.chdir(tmp_path)
    with pytest.raises(error, match=message):
        apl_agents.resolve(name)
