"""What differs between the setup of a published figure and that of our runs."""

import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from pydantic_core import to_jsonable_python

from apl_bench.analysis.runs import Runs
from apl_bench.analysis.tasks import HARDWARE, dotted, given_settings, spell, topic_of
from apl_bench.experiment import Quote
from apl_bench.results.records import Result
from apl_gym.backbones.loading import canonical_name
from apl_gym.config.env_settings import PRESETS, EnvSettings
from apl_gym.data.source import PUBLISHED

MARKS = {
    "B": "backbone",
    "S": "split",
    "T": "schedule",
    "D": "descriptions",
    "V": "views",
    "U": "self-training",
    "L": "learner",
    "Q": "budget",
    "N": "noise",
    "O": "other settings",
}
"""The kinds of difference, by the letter that marks a published figure."""

_LEARNER_GROUPS = ("residual", "transductive", "distilled", "upl", "plot", "xpl")
_UNSUPERVISED = ("upl", "upl_star")  # they share the group `upl`
_KEYWORDS = {
    "D": ("descriptions", "template"),
    "V": ("views", "train_views", "view_recipe"),
    "U": ("self_training", "ust"),
    "L": ("learner", "training", "prompt", "robust", "teachers", *_LEARNER_GROUPS),
    "Q": ("budget",),
    "N": ("noise",),
}
_POOL = ("long_tail", "junk", "near_copies", "misleading_names", "pool_share", "pool_size", "val_size", "test_size")
# B, S and T have their own checks, which need no record of the settings.
_NOT_COMPARED = (*HARDWARE, *_POOL, "data", "backbone", "evaluate_on", "prompt.schedule", "residual.schedule")
_IMPLIED = ("local_features", "keep_images")  # by the learner
_OTHER_POOL = re.compile("long tail|junk|near copies|misleading names")


class Difference(NamedTuple):
    """One thing that differs: its kind as a key of `MARKS`, its name, and both values in words."""

    mark: str
    name: str
    theirs: str
    ours: str


def of_the_origin(quote: Quote, ours: Result, published_name: str) -> Iterator[Difference]:
    """Yield our backbone, split and schedule, each only if it is not the published one."""
    if canonical_name(quote.backbone) != canonical_name(ours.backbone):
        yield Difference("B", "backbone", quote.backbone or "unstated", ours.backbone)
    # Wrong answers are part of some published protocols, but no other kind of pool is.
    is_whole = (ours.pool_share or 1) == 1 and not _OTHER_POOL.search(ours.pool_family)
    is_published = quote.split == ours.split == PUBLISHED and ours.data == published_name
    if not (is_published and is_whole and ours.evaluated_on == "test"):
        split = f"{ours.data}, {ours.split}" + f" ({ours.pool})" * (not is_whole)
        split += ", scored on its validation set" * (ours.evaluated_on == "val")
        yield Difference("S", "split", quote.split or "unstated", split)
    if quote.schedule != ours.schedule and _is_trained(ours):
        schedule = f"{ours.learner}, without prompts" if ours.schedule == "none" else ours.schedule
        yield Difference("T", "schedule", quote.schedule or "unstated", schedule)


def of_the_settings(quote: Quote, runs: Runs) -> Iterator[Difference]:
    """Yield each setting that the source states, that had an effect on our runs, and that was not the same in them."""
    facts = runs.facts
    columns = {"learner": facts.learner, "preset": facts.preset, "self_training": facts.self_training}
    ours = dict(runs.settings or given_settings(facts)) | columns
    theirs = dotted(quote.when) | dotted(quote.settings)
    if "preset" in theirs:
        usual = dotted(to_jsonable_python(EnvSettings())) | dotted(PRESETS.get(theirs["preset"], {}))
        theirs = usual | {key: "as published" for key in ours if key.startswith("agent.")} | theirs
    for key, value in theirs.items():
        if key in (*_NOT_COMPARED, *_IMPLIED) or not _has_effect(key, ours, facts):
            continue
        if key not in ours:
            if key in dotted(quote.settings):
                yield Difference(_mark_of(key), key, spell(value), "not recorded")
        elif ours[key] != value and (ours[key] or value or key != "noise_rate"):
            yield Difference(_mark_of(key), key, spell(value), _spell_ours(key, ours[key]))


def _has_effect(key: str, ours: Mapping[str, Any], facts: Result) -> bool:
    group = key.partition(".")[0]
    if group in ("ust", "views", "view_recipe"):
        return facts.self_training
    if group == "teachers":
        return facts.learner == "upl_star"
    if group in ("prompt", "train_views"):
        return facts.schedule != "none" and _is_trained(facts)
    if group in _LEARNER_GROUPS:
        return facts.learner in (_UNSUPERVISED if group == "upl" else [group])
    if group == "robust":
        return ours.get("training", "plain") != "plain"
    if group in ("reward", "hybrid", "sampling", "query_size", "agent"):
        return not facts.is_bound
    return True


def _is_trained(facts: Result) -> bool:
    return not (facts.is_bound and facts.labels == 0) or facts.learner in _UNSUPERVISED


def _mark_of(key: str) -> str:
    topic = topic_of(key.partition(".")[0])
    return next((mark for mark, topics in _KEYWORDS.items() if topic in topics), "O")


def _spell_ours(key: str, value: Any) -> str:
    if key in ("views", "train_views"):
        return "not recorded" if value is None else f"{value} cached" if value else "none"
    return "apl-gym's own" if (key, value) == ("descriptions", "builtin") else spell(value)
