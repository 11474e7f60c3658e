"""How long JoAPR warms up. The paper sets it by the noise rate, which a user does not know, so it is estimated."""

from torch import Tensor

from apl_gym.training.losses import weighted_mean
from apl_gym.training.objective import Lesson

# Chosen on validation data. The slope also makes up for right labels that zero-shot ranks low.
SLOPE, _OFFSET = 1.4, 0.15
_LONGEST = 1 / 2  # of the epochs


def clean_share(lesson: Lesson) -> float:
    """Zero-shot seldom ranks the right class in its lower half, but a wrong label lands there by chance."""
    n_classes = lesson.targets.shape[1]
    if n_classes < 2:
        return 1.0
    # Less the mean image's logits, so that a class that zero-shot never favours still ranks high for its own images.
    logits = lesson.zero_shot(lesson.features) - lesson.zero_shot(lesson.pool_mean[None])
    middle = logits.sort(dim=1).values[:, n_classes // 2, None]
    low = weighted_mean((lesson.targets * (logits < middle)).sum(dim=1), lesson.weights)
    chance = (n_classes // 2) / (n_classes - 1)
    return max(0.0, 1 - float(low) / chance)


def is_warm(setting: int | str, epoch: int, log_p: Tensor, lesson: Lesson, share: float) -> bool:
    """With "auto": once the model fits about as many labels as are right, since the rest it could only memorise."""
    if isinstance(setting, int):
        return epoch >= min(setting, lesson.epochs - 1)
    agreement = lesson.targets.gather(1, log_p.argmax(dim=1, keepdim=True))[:, 0]
    fitted = float(weighted_mean(agreement, lesson.weights))
    return epoch >= int(_LONGEST * lesson.epochs) or fitted >= SLOPE * share - _OFFSET
