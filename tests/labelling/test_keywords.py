"""The keywords that the labelling tool takes, and how soon it refuses a wrong one."""

import dataclasses
import inspect
import json
import subprocess
import sys
from typing import Unpack, get_type_hints

import pytest

from apl_agents.labeller import Labeller
from apl_gym.config.env_settings import EnvSettings
from apl_gym.envs.keywords import EnvKeywords
from apl_gym.errors import InputError
from apl_gym.labelling.dataset import LabellingKeywords
from apl_gym.labelling.settings import SIMULATION_ONLY

REFUSALS = """
import json, sys
from typer.testing import CliRunner
from apl_app.cli import app

results = [CliRunner().invoke(app, command.split()) for command in sys.argv[1:]]
print(json.dumps([[[each.exit_code, each.output] for each in results], "torch" in sys.modules]))
"""


def test_every_setting_of_the_environment_is_typed_or_refused():
    typed = get_type_hints(LabellingKeywords)
    assert sorted([*typed, *SIMULATION_ONLY, "data"]) == sorted(field.name for field in dataclasses.fields(EnvSettings))
    assert typed.items() <= get_type_hints(EnvKeywords).items()
    assert inspect.signature(Labeller).parameters["keywords"].annotation == Unpack[LabellingKeywords]


def test_the_settings_of_simulated_episodes_are_refused(start):
    assert {"reward", "oracle", "wrappers", "rules"} <= set(SIMULATION_ONLY)
    for name in SIMULATION_ONLY:
        with pytest.raises(InputError, match=f"'{name}' is a setting of simulated episodes"):
            start(**{name: "some_module:Class"})


def test_a_misspelling_is_refused_before_torch_is_imported(tmp_path):
    expected = {
        "label . --lerner coop": "--learner",
        "label . --learner residal": "Did you mean 'residual'",
        "label . --learner no_such_module:Mine": "no module 'no_such_module'",
        "label . --agent hearding": "Did you mean 'herding'",
        "label . --agent no_such_module:Mine": "no module 'no_such_module'",
        "label . --set rules=margin": "simulated episodes",
        "embed demo --veiws 2": "--views",
        "embed demo --precision fp8": "precision='fp8'",
        "embed dtdd": "Did you mean 'dtd'",
        "export . --lerner coop": "--learner",
        "label . --set veiws=2": "Did you mean 'views'",
        "label . --set herding.widht=1": "Did you mean 'width'",
        "label . --set reward=accuracy": "simulated episodes",
        "label . --template photo": "needs one",
        "export . --learner residal": "Did you mean 'residual'",
        "predict model image --out table.txt": "ends in .csv",
    }
    printed = subprocess.check_output([sys.executable, "-c", REFUSALS, *expected], cwd=tmp_path, text=True)
    results, has_torch = json.loads(printed)
    for (code, output), hint in zip(results, expected.values(), strict=True):
        assert code != 0
        assert hint in output
    assert not has_torch


def test_a_project_keeps_the_default_backbone_that_it_began_with(start, monkeypatch):
    first = start().settings.backbone
    monkeypatch.setattr("apl_gym.labelling.settings.DEFAULT_BACKBONE", "a/later-default")
    assert start().settings.backbone == start(backbone=None).settings.backbone == first
