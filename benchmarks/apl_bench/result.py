"""What is known of one round of one run. It imports nothing heavy, so that a report needs no torch."""

from dataclasses import dataclass

HEURISTICS = ("entropy", "coreset", "badge")
"""Whose picks the queries are compared with, as in the paper's Table 7."""
OVERLAPS = tuple(f"overlap_{name}" for name in HEURISTICS)
LOSSES = ("value_loss", "q_loss", "actor_loss")
MEASURES = (
    *("round", "labels", "accuracy", "reward", "seconds", "pseudo_labels", "pseudo_accuracy"),
    *("wrong_labels", "class_balance", *OVERLAPS, *LOSSES),
)
"""The fields that change from round to round."""


@dataclass(frozen=True, kw_only=True)
class Result:
    """A row of results.csv. docs/compare.md says what each column holds."""

    data: str
    agent: str
    learner: str
    seed: int
    round: int
    labels: int
    accuracy: float
    reward: float
    seconds: float
    self_training: bool
    backbone: str
    preset: str
    split: str
    evaluated_on: str
    pseudo_labels: int
    pseudo_accuracy: float
    learned_from_validation: bool
    settings: str
    # Version 2 added the fields that have defaults.
    condition: str = ""
    is_bound: bool = False
    schedule: str = ""
    wrong_labels: int | None = None
    class_balance: float | None = None
    overlap_entropy: float | None = None
    overlap_coreset: float | None = None
    overlap_badge: float | None = None
    value_loss: float | None = None
    q_loss: float | None = None
    actor_loss: float | None = None
    status: str = "finished"
    error: str = ""
    setup: str = ""
