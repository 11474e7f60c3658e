import pickle
from pathlib import Path

import pytest
import safetensors
import torch
from safetensors.torch import load_file, save_file
from torch.nn.utils import parameters_to_vector

import apl_agents
from apl_gym.errors import InputError


def everything(agent):
    return parameters_to_vector([*agent.algorithm.parameters(), *agent.algorithm.target_v.parameters()])


@pytest.fixture
def fresh(scene):
    return lambda seed=0, **settings: apl_agents.make("psp", scene()[0], seed, **{"hidden": 8} | settings)


@pytest.fixture
def train(scene):
    def steps(agent, rewards):
        state = scene()[1]
        agent.reset(seed=5)
        return [agent.algorithm.step(state, agent.compute_action(state), reward, state) for reward in rewards]

    return steps


@pytest.fixture
def file(fresh, train, tmp_path):
    agent = fresh()
    train(agent, [-1.0, -2.0])
    agent.save(tmp_path / "psp.safetensors")
    return tmp_path / "psp.safetensors"


@pytest.mark.parametrize(
    "settings", [{}, {"rank": None}, {"q_critic": "joint"}, {"state": "features", "alignment": "vae"}]
)
@pytest.mark.parametrize("rewards", [[], [-1.0, -7.0, 0.0]], ids=["untrained", "trained"])
def test_a_loaded_agent_acts_and_goes_on_learning_exactly_as_the_saved_one(fresh, train, tmp_path, settings, rewards):
    saved, loaded, path = fresh(0, **settings), fresh(1, **settings), tmp_path / "new folder" / "psp.safetensors"
    train(saved, rewards)
    train(loaded, [9.0, 3.0])
    saved.save(path)
    loaded.load(str(path))
    assert train(loaded, [-2.0, -3.0]) == train(saved, [-2.0, -3.0])
    assert torch.equal(everything(loaded), everything(saved))
    assert list(path.parent.iterdir()) == [path]


def test_the_loading_agent_keeps_its_settings_and_may_have_another_pool(scene, file):
    task, state = scene(rows=90)
    agent = apl_agents.make("psp", task, hidden=8, learning_rate=0.5)
    agent.load(file)
    assert agent.algorithm.q_optimiser.state_dict()["param_groups"][0]["lr"] == 0.5
    assert agent.compute_action(state).shape == (181,)


@pytest.mark.parametrize("name", ["psp", "psp_pcb"])
def test_the_checkpoint_setting_takes_the_networks_and_their_sizes_from_the_file(scene, fresh, train, tmp_path, name):
    saved, path = fresh(q_critic="joint", state="features"), tmp_path / "psp.safetensors"
    train(saved, [-1.0, -2.0])
    saved.save(path)
    agent = apl_agents.make(name, scene()[0], seed=1, checkpoint=str(path), gamma=0.5)
    agent = getattr(agent, "base", agent)
    assert torch.equal(everything(agent), everything(saved))
    assert (agent.settings.hidden, agent.settings.gamma) == (8, 0.5)
    with pytest.raises(InputError, match="holds networks for"):
        apl_agents.make(name, scene()[0], checkpoint=path, hidden=16)


def test_a_file_from_the_first_release_goes_on_learning_as_it_did_there(scene, train):
    agent = apl_agents.make("psp", scene()[0], checkpoint=Path(__file__).with_name("psp-version-1.safetensors"))
    assert train(agent, [-2.0, -3.0])[1] == pytest.approx([1.04027, 2.84631, 0.149716], rel=1e-4)


def rewrite(tensors=None, **metadata):
    def damage(file):
        with safetensors.safe_open(file, "pt") as opened:
            old = opened.metadata()
        changed = {key: value.clone() for key, value in load_file(file).items()} | (tensors or {})
        save_file({key: value for key, value in changed.items() if value is not None}, file, old | metadata)

    return damage


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda file: file.unlink(), "Cannot read"),
        (lambda file: file.write_bytes(b""), "Cannot read"),
        (lambda file: file.write_bytes(file.read_bytes()[:-9]), "Cannot read"),
        (lambda file: file.write_bytes(pickle.dumps({"actor": [0.0] * 99})), "Cannot read"),
        (lambda file: save_file({"weight": torch.ones(1)}, file), "not a saved psp agent"),
        (rewrite(version="2"), "version 2; this apl-gym reads 1"),
        (rewrite(sizes="{"), "Cannot read"),
        (rewrite(sizes="3"), "does not state its networks' sizes"),
        (rewrite({"target_v.last.bias": None}), "target_v.last.bias is missing"),
        (rewrite({"adam.v.last.bias.exp_avg": torch.ones(3)}), "damaged: adam.v.last.bias.exp_avg"),
        (rewrite({"v.last.bias": torch.tensor([torch.nan])}), "damaged: v.last.bias"),
    ],
    ids=[
        "absent",
        "empty",
        "cut",
        "pickle",
        "foreign",
        "newer",
        "bad sizes",
        "no sizes",
        "missing",
        "misshapen",
        "NaN",
    ],
)
def test_a_broken_file_is_named_and_changes_nothing(fresh, file, damage, message):
    agent = fresh(1)
    before = everything(agent)
    damage(file)
    with pytest.raises(InputError, match=message) as error:
        agent.load(file)
    assert str(file) in str(error.value)
    assert torch.equal(before, everything(agent))
    with pytest.raises(InputError, match=message):
        fresh(checkpoint=file)


@pytest.mark.parametrize("settings", [{"hidden": 9}, {"rank": 4}, {"q_critic": "joint"}, {"state": "features"}])
def test_other_networks_are_told_apart(fresh, file, settings):
    with pytest.raises(InputError, match=r"holds networks for .* but this agent has"):
        fresh(**settings).load(file)


def test_a_save_that_fails_says_why_and_leaves_nothing(fresh, tmp_path):
    (tmp_path / "folder").mkdir()
    with pytest.raises(InputError, match=r"Cannot write .*folder"):
        fresh().save(tmp_path / "folder")
    assert [path.name for path in tmp_path.iterdir()] == ["folder"]
