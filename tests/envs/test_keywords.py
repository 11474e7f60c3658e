import dataclasses
import inspect
import re
import typing

import pytest

import apl_gym
from apl_gym import ActivePromptEnv, EnvKeywords, Learner
from apl_gym.config.env_settings import EnvSettings
from apl_gym.envs import active_prompt
from apl_gym.envs.keywords import NOT_GIVEN, resolve_settings
from apl_gym.wrappers import TaskSampler

SETTINGS = [field.name for field in dataclasses.fields(EnvSettings)]


def test_the_signature_the_docstring_and_the_typed_dict_have_exactly_the_settings():
    parameters = inspect.signature(ActivePromptEnv).parameters
    assert list(parameters) == [*SETTINGS, "render_mode", "unknown"]
    assert all(parameters[name].default is NOT_GIVEN for name in SETTINGS)
    assert typing.get_type_hints(EnvKeywords) == {name: parameters[name].annotation for name in SETTINGS[1:]}
    arguments = inspect.getdoc(ActivePromptEnv).partition("Args:")[2].partition("Attributes:")[0]
    assert re.findall(r"^    \**(\w+):", arguments, re.MULTILINE) == list(parameters)
    for maker in (TaskSampler, apl_gym.make_env):
        assert inspect.signature(maker).parameters["keywords"].annotation == typing.Unpack[EnvKeywords]


@pytest.mark.parametrize("given", [SETTINGS, []], ids=["all", "none"])
def test_exactly_the_keywords_that_are_given_reach_the_settings(given, monkeypatch):
    def stop(**keywords):
        raise LookupError(keywords)

    monkeypatch.setattr(active_prompt, "resolve_settings", stop)
    with pytest.raises(LookupError) as caught:
        ActivePromptEnv(**{name: name for name in given})
    assert caught.value.args[0] == {name: name for name in given}


def test_every_export_can_be_imported():
    assert sorted(apl_gym.__all__) == sorted(apl_gym._MODULES)
    assert all(getattr(apl_gym, name).__name__ == name for name in apl_gym.__all__)


class Particular(Learner):
    @classmethod
    def default_settings(cls, preset):
        return {"prompt": {"steps": 3, "start": "a {}."}, "max_candidates": 70 if preset == "paper" else 60}

    @classmethod
    def trains_on_views(cls, settings):
        return True

    def fit(self, ids, targets, weights): ...

    def logits(self, features): ...


def test_a_learners_defaults_go_over_the_preset_and_under_the_keywords():
    settings = resolve_settings(learner=Particular, preset="paper", prompt={"steps": 4})
    assert (settings.prompt.schedule, settings.prompt.start, settings.prompt.steps) == ("paper", "a {}.", 4)
    assert (settings.max_candidates, settings.descriptions) == (70, None)
    settings = resolve_settings(learner=Particular(), training="joapr")
    assert (settings.max_candidates, settings.train_views, settings.prompt.steps) == (60, 5, 30)
