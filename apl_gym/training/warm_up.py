"""How long JoAPR warms up. The paper sets it by the noise rate, which a user does not know, so it is estimated."""

import math

from torch import Tensor

from apl_gym.training.clean_share import estimate
from apl_gym.training.losses import weighted_mean
from apl_gym.training.objective import Lesson

# Chosen on validation data. The slope also makes up for right labels that zero-shot ranks low.
_SLOPE, _OFFSET = 1.4, 0.15
_LONGEST = 1 / 2  # of the epochs
_ANCHOR = 0.5
_ANCHORED_BELOW, _FULLY_BELOW = 0.45, 0.25  # shares of right labels


class WarmUp:
    def __init__(self, lesson: Lesson, setting: int | str) -> None:
        self._lesson = lesson
        self._setting = setting
        self._share, self._labels_suffice = estimate(lesson)

    def is_over(self, epoch: int, log_p: Tensor) -> bool:
        """With "auto": once the model fits about as many labels as are right, since the rest it could only memorise."""
        lesson = self._lesson
        if isinstance(self._setting, int):
            return epoch >= min(self._setting, lesson.epochs - 1)
        is_fitted = lesson.targets.gather(1, log_p.argmax(dim=1, keepdim=True))[:, 0]
        fitted = float(weighted_mean(is_fitted, lesson.weights))
        return epoch >= int(_LONGEST * lesson.epochs) or fitted >= _SLOPE * self._share - _OFFSET

    @property
    def anchor(self) -> float:
        """Zero-shot's part in the guesses that mend the labels. With few right ones, the model's own would drift."""
        if self._setting != "auto" or self._labels_suffice:
            return 0.0
        return _ANCHOR * min(1, max(0, (_ANCHORED_BELOW - self._share) / (_ANCHORED_BELOW - _FULLY_BELOW)))

    @property
    def most_clean(self) -> float:
        """A generous bound on the share of right labels."""
        return _SLOPE * self._share + 1 / math.sqrt(len(self._lesson.targets))
