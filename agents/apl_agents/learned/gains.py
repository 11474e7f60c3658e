"""What each row would add to a batch, kept up to date as rows are picked."""

import numpy as np

from apl_agents.learned.features import BLOCK, RIDGE


class Coverage:
    """Herding's gain: Σⱼ worthⱼ · max(0, similarᵢⱼ − coveredⱼ), where `similar` is symmetric."""

    def __init__(self, similar: np.ndarray, covered: np.ndarray, worth: np.ndarray) -> None:
        self.similar, self.covered, self.worth = similar, covered, worth
        self.gains = np.zeros(len(worth))
        for start in range(0, len(worth), BLOCK):
            block = similar[start : start + BLOCK] - covered
            self.gains[start : start + BLOCK] = np.maximum(block, 0, out=block) @ worth

    def add(self, row: int) -> None:
        """Only the rows that are now better covered change any gain, and they are few."""
        raised = np.flatnonzero(self.similar[row] > self.covered)
        for start in range(0, len(raised), BLOCK):
            some = raised[start : start + BLOCK]
            before, after = self.covered[some, None], self.similar[row, some, None]
            lost = np.minimum(self.similar[some], after)
            lost -= before
            self.gains -= self.worth[some] @ np.maximum(lost, 0, out=lost)
        self.covered = np.maximum(self.covered, self.similar[row])


class LinearModel:
    """What a label at row i would do to a ridge regression with the covariance C and the errors E.

    A pick takes uuᵀ from C. The vectors u are kept apart, so C is only ever read.
    """

    def __init__(self, covariance: np.ndarray, errors: np.ndarray, worth: np.ndarray, most_picks: int) -> None:
        self._covariance, self._errors, self._worth = covariance, errors.copy(), worth
        self._own = covariance.diagonal().clip(min=0) + RIDGE  # Cᵢᵢ + λ
        blocks = (covariance[start : start + BLOCK] for start in range(0, len(worth), BLOCK))
        self._reach = np.concatenate([np.square(block) @ worth for block in blocks], dtype=np.float64)
        self._pull = covariance @ (worth[:, None] * errors)
        self._taken = np.empty((most_picks, len(worth)), covariance.dtype)
        self._picks = 0

    def variance_gains(self) -> np.ndarray:
        """The fall in Σⱼ worthⱼ · Cⱼⱼ."""
        return self._reach / self._own

    def error_gains(self) -> np.ndarray:
        """The fall in Σⱼ worthⱼ · ‖Eⱼ‖², if the label is the one that row i's error points to."""
        along, sizes = (np.einsum("ik,ik->i", self._errors, other) for other in (self._pull, self._errors))
        return (2 * along - sizes * self.variance_gains()) / self._own

    def add(self, row: int) -> None:
        taken, root = self._taken[: self._picks], np.sqrt(self._own[row])
        u, step = (self._covariance[row] - taken[:, row] @ taken) / root, self._errors[row] / root
        weighted = self._worth * u
        spread = self._covariance @ weighted - (taken @ weighted) @ taken
        self._reach += u * (u * (weighted @ u) - 2 * spread)
        self._errors -= u[:, None] * step
        self._pull -= np.stack([spread, u], axis=1) @ np.stack([step, weighted @ self._errors])
        self._own = np.maximum(self._own - u * u, RIDGE)
        self._taken[self._picks] = u
        self._picks += 1
