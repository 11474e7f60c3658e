"""Active prompt learning as a Gymnasium environment. Importing this package registers its ids."""

import importlib
from typing import TYPE_CHECKING, Any

import gymnasium

if TYPE_CHECKING:
    from apl_gym.annotators import Annotator as Annotator
    from apl_gym.bank.bank import Bank as Bank
    from apl_gym.bank.settings import ViewSettings as ViewSettings
    from apl_gym.env import ActivePromptEnv as ActivePromptEnv
    from apl_gym.exported import Classifier as Classifier
    from apl_gym.learners.base import Learner as Learner
    from apl_gym.learners.gradient import GradientLearner as GradientLearner
    from apl_gym.learners.prompts import Prompts as Prompts
    from apl_gym.mixture.settings import TransductiveSettings as TransductiveSettings
    from apl_gym.settings import DistilledSettings as DistilledSettings
    from apl_gym.settings import HybridSettings as HybridSettings
    from apl_gym.settings import PromptSettings as PromptSettings
    from apl_gym.settings import SelfTrainingSettings as SelfTrainingSettings
    from apl_gym.settings import UPLSettings as UPLSettings
    from apl_gym.state import State as State
    from apl_gym.state import gradient_embeddings as gradient_embeddings
    from apl_gym.training.settings import ResidualSettings as ResidualSettings
    from apl_gym.training.settings import RobustSettings as RobustSettings

# Imported on first use, so that `import apl_gym` does not wait for torch.
_HOMES = {
    "ActivePromptEnv": "env",
    "Annotator": "annotators",
    "Bank": "bank.bank",
    "Classifier": "exported",
    "DistilledSettings": "settings",
    "GradientLearner": "learners.gradient",
    "HybridSettings": "settings",
    "Learner": "learners.base",
    "PromptSettings": "settings",
    "Prompts": "learners.prompts",
    "ResidualSettings": "training.settings",
    "RobustSettings": "training.settings",
    "SelfTrainingSettings": "settings",
    "State": "state",
    "TransductiveSettings": "mixture.settings",
    "UPLSettings": "settings",
    "ViewSettings": "bank.settings",
    "gradient_embeddings": "state",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'apl_gym' has no attribute {name!r}")
    return getattr(importlib.import_module(f"apl_gym.{_HOMES[name]}"), name)


_SETS = ("DTD", "Pets", "EuroSAT", "Flowers102", "Caltech101", "Cars", "Aircraft", "ImageNet", "Demo")
for _name, _data in ({name: name.lower() for name in _SETS} | {"DemoCLIP": "demo-clip", "Custom": None}).items():
    gymnasium.register(f"APL-{_name}-v0", entry_point="apl_gym.env:ActivePromptEnv", kwargs={"data": _data})
