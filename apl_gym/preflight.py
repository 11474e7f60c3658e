"""Settings that cannot work with the data are refused before any image is embedded."""

from apl_gym.annotators import noise_matrix
from apl_gym.bank.bank import PARTS, Bank
from apl_gym.bank.screening import Screened
from apl_gym.classes import chosen_descriptions
from apl_gym.errors import InputError
from apl_gym.learners import check_training
from apl_gym.query import check_initial_labels
from apl_gym.settings import EnvSettings


def check_against_data(settings: EnvSettings, found: Bank | Screened) -> None:
    check_training(settings)
    if isinstance(found, Bank):
        name, class_names = found.name, found.class_names
        sizes = {part: len(labels) for part in PARTS if (labels := getattr(found, f"{part}_labels")) is not None}
    else:
        name, class_names = found.source.name, found.source.class_names
        sizes = {part: len(images) for part, images in found.parts.items()}
    needs = {"The oracle": "pool", "Measuring accuracy": settings.evaluate_on}
    if settings.reward != "hybrid":
        needs[f"The {settings.reward} reward"] = "val"
    for purpose, part in needs.items():
        if not sizes.get(part):
            raise InputError(f"{purpose} needs `{part}` with `{part}_labels`, which the data {name!r} lacks.")
    query_size = min(settings.query_size or len(class_names), sizes["pool"])
    if settings.max_candidates is not None and settings.max_candidates < query_size:
        raise InputError(f"max_candidates={settings.max_candidates} is below the query size, {query_size}.")
    check_initial_labels(settings.initial_labels, sizes["pool"], settings.shots)
    noise_matrix(settings, class_names)
    chosen_descriptions(settings, class_names)
