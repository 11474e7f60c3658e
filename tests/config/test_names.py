import subprocess
import sys

import pytest

from apl_gym.config.env_settings import build_settings
from apl_gym.config.names import LEARNER_NAMES, REWARD_NAMES, RULE_NAMES, check_keywords, check_name, plugin_names
from apl_gym.core.rewards import REWARDS
from apl_gym.core.rules import RULES
from apl_gym.errors import InputError
from apl_gym.learners import LEARNERS


def test_the_names_are_those_of_the_classes():
    assert tuple(map(tuple, (LEARNERS, REWARDS, RULES))) == (LEARNER_NAMES, REWARD_NAMES, RULE_NAMES)


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"round": 3}, "Did you mean 'rounds'"),
        ({"learner": "residaul"}, "Did you mean 'residual'"),
        ({"reward": "acuracy"}, "Did you mean 'accuracy'"),
        ({"preset": "papers"}, "Did you mean 'paper'"),
        ({"learner": "absent:Mine"}, "no module 'absent'"),
        ({"oracle": "Hasty"}, "not of the form module:Class"),
        ({"wrappers": ["json:Fine", "absent:Mine"]}, "no module 'absent'"),
    ],
)
def test_wrong_keywords_are_refused(keywords, message):
    with pytest.raises(InputError, match=message):
        check_keywords(keywords)


def test_a_preset_is_never_a_plugin():
    check_name("preset", "paper")
    with pytest.raises(InputError, match="Unknown preset"):
        check_name("preset", "json:Mine")


def test_plugins_are_listed_once_from_keywords_and_from_settings():
    keywords = {"learner": "a:L", "reward": "accuracy", "oracle": "b:O", "wrappers": ["c:W", dict, "c:W"]}
    keywords["backbone"] = "RN50:openai"
    assert plugin_names(keywords) == plugin_names(build_settings(keywords)) == ["a:L", "b:O", "c:W"]
    assert plugin_names({"wrappers": "c:W"}) == ["c:W"]
    assert plugin_names(build_settings({})) == []


def test_checking_loads_neither_torch_nor_the_plugin(tmp_path):
    (tmp_path / "mine.py").write_text("raise SystemExit('imported')")
    program = (
        "import sys; from apl_gym.config.names import check_keywords\n"
        "check_keywords({'learner': 'mine:Mine', 'reward': 'accuracy', 'preset': 'paper'})\n"
        "assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", program], cwd=tmp_path, check=True)
