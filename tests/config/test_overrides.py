import pytest

from apl_gym.config.env_settings import EnvSettings
from apl_gym.config.overrides import apply_assignments, deep_merge, flatten_keys, nest_keys
from apl_gym.errors import InputError


def test_groups_are_merged_and_the_schema_says_which_mappings_are_one_value():
    base = {"prompt": {"steps": 1, "length": 2}, "descriptions": {"cat": ["a"]}, "psp": {"gamma": 0}}
    changes = {"prompt": {"steps": 3}, "descriptions": {"dog": ["b"]}, "psp": {"tau": 1}}
    assert deep_merge(base, changes, EnvSettings) == {
        "prompt": {"steps": 3, "length": 2},
        "descriptions": {"dog": ["b"]},
        "psp": {"gamma": 0, "tau": 1},
    }
    assert base["prompt"] == {"steps": 1, "length": 2}


def test_dotted_keys_go_both_ways_and_spare_a_modules_dots():
    flat = {"rounds": 2, "prompt.steps": 3, "prompt.length": 4, "my.agents:Mine.width": 5}
    keywords = {"rounds": 2, "prompt": {"steps": 3, "length": 4}, "my.agents:Mine": {"width": 5}}
    assert nest_keys(flat) == keywords
    assert flatten_keys(keywords) == flat


def test_assignments_are_json_or_text_and_leave_the_earlier_keywords_alone():
    earlier = {"prompt": {"length": 4}}
    texts = ["prompt.steps=20", "query-size=none", 'wrappers=["a:B"]', "reward=a.b:C", "my-agent.most-rows=a=b"]
    assert apply_assignments(earlier, texts, ["my-agent"]) == {
        "prompt": {"length": 4, "steps": 20},
        "query_size": None,
        "wrappers": ["a:B"],
        "reward": "a.b:C",
        "my-agent": {"most_rows": "a=b"},
    }
    assert earlier == {"prompt": {"length": 4}}


@pytest.mark.parametrize(("texts", "message"), [(["rounds"], "NAME=VALUE"), (["a=1", "a.b=2"], "a is not a group")])
def test_a_wrong_assignment_is_explained(texts, message):
    with pytest.raises(InputError, match=message):
        apply_assignments({}, texts)
