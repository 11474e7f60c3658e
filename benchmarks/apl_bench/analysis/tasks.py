"""What makes two rows play different tasks, so that a gap between them is not due to their queries alone."""

import dataclasses
import json
from collections.abc import Collection, Iterable, Mapping
from pathlib import PurePath
from typing import Any

from apl_bench.analysis.runs import Runs
from apl_bench.experiment import TOPICS
from apl_bench.results.records import Result
from apl_gym.config.env_settings import EnvSettings
from apl_gym.config.overrides import flatten_keys

Task = dict[str, Any]
"""The settings and the observed facts that may tell one row's task from another's, by dotted name."""

HARDWARE = ("device", "precision", "data_root")
SCORING = ("evaluated_on", "balanced")
"""Rows that differ in these are measured otherwise, and no experiment can ask to compare them."""

_KEYWORDS = {field.name for field in dataclasses.fields(EnvSettings)}
# These reach the accuracy only through the queries, so they are part of a row's method.
_METHOD = ("reward", "hybrid", "sampling", "rules", "shortlist_size")
_COLUMNS = ("learner", "backbone", "preset", "self_training", "split", *SCORING)
_SEEN_IN_THE_RESULTS = (*_COLUMNS, "evaluate_on", "pool_share", "rounds", "query_size")
# A description that only repeats another difference is not listed.
_CAUSES = {
    "pool": ("long_tail", "junk", "near_copies", "misleading_names", *TOPICS["noise"]),
    "split": ("pool_size", "val_size", "test_size", "skip_unreadable"),
}
_WORDS = {"self_training": "self-training", "evaluated_on": "scored on", "balanced": "class-balanced accuracy"}
_MAX_VALUE_LENGTH = 60


def given_settings(facts: Result) -> dict[str, Any]:
    """Return the environment's keywords that were given for a row, by dotted name."""
    try:
        given = json.loads(facts.settings)
    except ValueError:  # a file of one's own may lack the column
        return {}
    return dotted({name: given[name] for name in given if name in _KEYWORDS}) if isinstance(given, dict) else {}


def dotted(keywords: Mapping[str, Any]) -> dict[str, Any]:
    """Flatten the environment's keywords. Descriptions stay whole, since their keys are class names."""
    groups = flatten_keys({name: value for name, value in keywords.items() if name != "descriptions"})
    return groups | {name: value for name, value in keywords.items() if name == "descriptions"}


def tasks_of(rows: Mapping[str, Runs]) -> dict[str, Task]:
    """Describe the task of each row of one data set, all by the same keys. Each row needs a finished run.

    A setting counts if any row gives it, so that what a preset or a learner implies is not listed beside it.
    """
    given = {name: given_settings(runs.facts) for name, runs in rows.items()}
    ignored = {*_METHOD, *HARDWARE, *_SEEN_IN_THE_RESULTS}
    keys = sorted({key for some in given.values() for key in some if key.partition(".")[0] not in ignored})
    is_recorded = all(runs.settings for runs in rows.values())
    tasks = {}
    for name, runs in rows.items():
        facts, labels = runs.facts, runs["labels"][0]
        values = runs.settings if runs.settings and is_recorded else given[name]
        task = {column: vars(facts)[column] for column in _COLUMNS}
        task |= {"pool": facts.pool_family or "clean", "pool_share": facts.pool_share or 1.0}
        task |= {"labels": int(labels[-1]), "rounds": len(labels) - 1}
        task |= {key: values.get(key, "the default") for key in keys}
        if task.get("noise_rate") == 0:
            task["noise_rate"] = None
        tasks[name] = task
    return tasks


def differences(one: Task, other: Task) -> list[str]:
    """List the keys in which two tasks differ."""
    keys = [key for key in one if one[key] != other[key]]
    return [key for key in keys if not set(_CAUSES.get(key, ())) & set(keys)]


def is_varied(key: str, varies: Collection[str]) -> bool:
    """Return whether an experiment that varies these settings asks about the difference `key`."""
    return key not in SCORING and not {topic_of(key), key.partition(".")[0]}.isdisjoint(map(topic_of, varies))


def topic_of(key: str) -> str:
    """Return the name by which an experiment asks about a difference."""
    return next((name for name, keys in TOPICS.items() if key in keys), key)


def describe(keys: Iterable[str], own: Task, usual: Task) -> str:
    """Put differences in words, such as "labels 320, not 80; self-training on, not off"."""
    return "; ".join(f"{_WORDS.get(key, key)} {spell(own[key])}, not {spell(usual[key])}" for key in keys)


def spell(value: Any) -> str:
    """Put a setting's value in a few words. A file goes by its name."""
    if isinstance(value, bool):
        return "on" if value else "off"
    if isinstance(value, float):
        return f"{value:g}"
    if isinstance(value, str) and PurePath(value).is_absolute():
        return PurePath(value).name
    text = "none" if value in (None, []) else value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    return text if len(text) <= _MAX_VALUE_LENGTH else f"{text[: _MAX_VALUE_LENGTH - 1]}…"
