"""Active prompt learning as a Gymnasium environment. Importing this package registers its ids."""

import importlib
from typing import TYPE_CHECKING, Any

import gymnasium

if TYPE_CHECKING:
    from apl_gym.bank.bank import Bank as Bank
    from apl_gym.config.env_settings import DistilledSettings as DistilledSettings
    from apl_gym.config.env_settings import HybridSettings as HybridSettings
    from apl_gym.config.env_settings import PromptSettings as PromptSettings
    from apl_gym.config.env_settings import SelfTrainingSettings as SelfTrainingSettings
    from apl_gym.config.env_settings import UPLSettings as UPLSettings
    from apl_gym.config.env_settings import ViewSettings as ViewSettings
    from apl_gym.config.learner_settings import ResidualSettings as ResidualSettings
    from apl_gym.config.learner_settings import RobustSettings as RobustSettings
    from apl_gym.config.learner_settings import TransductiveSettings as TransductiveSettings
    from apl_gym.core.learner import Learner as Learner
    from apl_gym.core.oracle import Annotator as Annotator
    from apl_gym.core.state import State as State
    from apl_gym.core.state import gradient_embeddings as gradient_embeddings
    from apl_gym.envs.active_prompt import ActivePromptEnv as ActivePromptEnv
    from apl_gym.learners.classifier import Classifier as Classifier
    from apl_gym.learners.gradient import GradientLearner as GradientLearner
    from apl_gym.learners.prompts import Prompts as Prompts

# Imported on first use, so that `import apl_gym` does not wait for torch.
_HOMES = {
    "ActivePromptEnv": "envs.active_prompt",
    "Annotator": "core.oracle",
    "Bank": "bank.bank",
    "Classifier": "learners.classifier",
    "DistilledSettings": "config.env_settings",
    "GradientLearner": "learners.gradient",
    "HybridSettings": "config.env_settings",
    "Learner": "core.learner",
    "PromptSettings": "config.env_settings",
    "Prompts": "learners.prompts",
    "ResidualSettings": "config.learner_settings",
    "RobustSettings": "config.learner_settings",
    "SelfTrainingSettings": "config.env_settings",
    "State": "core.state",
    "TransductiveSettings": "config.learner_settings",
    "UPLSettings": "config.env_settings",
    "ViewSettings": "config.env_settings",
    "gradient_embeddings": "core.state",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'apl_gym' has no attribute {name!r}")
    return getattr(importlib.import_module(f"apl_gym.{_HOMES[name]}"), name)


_SETS = ("DTD", "Pets", "EuroSAT", "Flowers102", "Caltech101", "Cars", "Aircraft", "ImageNet", "Demo")
_ENTRY_POINT = "apl_gym.envs.active_prompt:ActivePromptEnv"
for _name, _data in ({name: name.lower() for name in _SETS} | {"DemoCLIP": "demo-clip", "Custom": None}).items():
    gymnasium.register(f"APL-{_name}-v0", entry_point=_ENTRY_POINT, kwargs={"data": _data})
