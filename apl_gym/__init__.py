"""Active prompt learning as a Gymnasium environment. Importing this package registers its ids."""

import importlib
import os
from typing import TYPE_CHECKING, Any

import gymnasium

if TYPE_CHECKING:
    from apl_gym.bank.bank import Bank
    from apl_gym.config.env_settings import HybridSettings, SelfTrainingSettings, ViewSettings
    from apl_gym.config.learner_settings import (
        DistilledSettings,
        PLOTSettings,
        PromptSettings,
        ResidualSettings,
        RobustSettings,
        ScheduleSettings,
        TransductiveSettings,
        UPLSettings,
        XPLSettings,
    )
    from apl_gym.core.episode import Episode
    from apl_gym.core.learner import Head, Learner, LinearHead, TextHead
    from apl_gym.core.oracle import Annotator
    from apl_gym.core.pool import Pool
    from apl_gym.core.rewards import HybridReward, Outcome, Reward, Scores
    from apl_gym.core.rules import CandidateFeatures, Rule
    from apl_gym.core.state import Rows, State, Task, gradient_embeddings
    from apl_gym.envs.active_prompt import ActivePromptEnv, make_env
    from apl_gym.envs.keywords import EnvKeywords
    from apl_gym.learners.check import check_learner
    from apl_gym.learners.classifier import Classifier
    from apl_gym.learners.gradient import GradientLearner
    from apl_gym.learners.prompts import Prompts

__all__ = [
    "ActivePromptEnv",
    "Annotator",
    "Bank",
    "CandidateFeatures",
    "Classifier",
    "DistilledSettings",
    "EnvKeywords",
    "Episode",
    "GradientLearner",
    "Head",
    "HybridReward",
    "HybridSettings",
    "Learner",
    "LinearHead",
    "Outcome",
    "PLOTSettings",
    "Pool",
    "PromptSettings",
    "Prompts",
    "ResidualSettings",
    "Reward",
    "RobustSettings",
    "Rows",
    "Rule",
    "ScheduleSettings",
    "Scores",
    "SelfTrainingSettings",
    "State",
    "Task",
    "TextHead",
    "TransductiveSettings",
    "UPLSettings",
    "ViewSettings",
    "XPLSettings",
    "check_learner",
    "gradient_embeddings",
    "make_env",
]

# Each name is imported on first use, so that `import apl_gym` does not wait for torch.
_EXPORTS = {
    "bank.bank": "Bank",
    "config.env_settings": "HybridSettings SelfTrainingSettings ViewSettings",
    "config.learner_settings": "DistilledSettings PromptSettings ResidualSettings RobustSettings ScheduleSettings "
    "PLOTSettings TransductiveSettings UPLSettings XPLSettings",
    "core.episode": "Episode",
    "core.learner": "Head Learner LinearHead TextHead",
    "core.oracle": "Annotator",
    "core.pool": "Pool",
    "core.rewards": "HybridReward Outcome Reward Scores",
    "core.rules": "CandidateFeatures Rule",
    "core.state": "Rows State Task gradient_embeddings",
    "envs.active_prompt": "ActivePromptEnv make_env",
    "envs.keywords": "EnvKeywords",
    "learners.check": "check_learner",
    "learners.classifier": "Classifier",
    "learners.gradient": "GradientLearner",
    "learners.prompts": "Prompts",
}
_MODULES = {name: f"apl_gym.{module}" for module, names in _EXPORTS.items() for name in names.split()}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'apl_gym' has no attribute {name!r}")
    return getattr(importlib.import_module(_MODULES[name]), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


# On a CPU, oneDNN and torch each keep a kernel of 0.6 MB for the last 1,024 shapes of a product, and a shrinking pool
# has new shapes in every round. They read these limits at their first use, and have no other way to set them.
for _name in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
    os.environ.setdefault(_name, "128")

_SETS = (
    *("DTD", "Pets", "EuroSAT", "Flowers102", "Caltech101", "Cars", "Aircraft", "ImageNet"),
    *("SUN397", "UCF101", "Food101N", "Demo"),
)
for _name, _data in ({name: name.lower() for name in _SETS} | {"DemoCLIP": "demo-clip", "Custom": None}).items():
    gymnasium.register(f"APL-{_name}-v0", entry_point="apl_gym.envs.active_prompt:make_env", kwargs={"data": _data})
gymnasium.register(
    "APL-Tasks-v0",
    entry_point="apl_gym.wrappers.task_sampler:TaskSampler",
    vector_entry_point="apl_gym.envs.vector:TaskVectorEnv",
)
