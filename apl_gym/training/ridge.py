"""Weighted ridge regression in closed form."""

import torch
from torch import Tensor

from apl_gym.utils.devices import dot_rows

_GRAM_BLOCK = 192


class Ridge:
    """Weighted ridge regression on fixed inputs `(m, D)`, for any outputs `(m, K)`.

    The smaller of the two Gram matrices is factored once.
    """

    def __init__(self, inputs: Tensor, weights: Tensor, penalty: float) -> None:
        self.weights = weights
        self._penalty = penalty
        self._roots = weights.sqrt()[:, None]
        self._inputs = self._roots * inputs
        self._is_wide = len(inputs) < inputs.shape[1]
        gram = _gram(self._inputs if self._is_wide else self._inputs.T.contiguous())
        gram.diagonal().add_(penalty)
        self._root = torch.linalg.cholesky(gram)

    def coefficients(self, outputs: Tensor) -> Tensor:
        """Return Wᵀ `(K, D)`, for the W that minimises Σ weight · ‖input·W − output‖² + penalty·‖W‖²."""
        if self._is_wide:
            return torch.cholesky_solve(self._roots * outputs, self._root).T @ self._inputs
        return torch.cholesky_solve(self._inputs.T @ (self._roots * outputs), self._root).T.contiguous()

    def precision_times(self, outputs: Tensor) -> Tensor:
        """Return C⁻¹·outputs, where C = XXᵀ + penalty / weights is their covariance under the Gaussian process."""
        if self._is_wide:
            return self._roots * torch.cholesky_solve(self._roots * outputs, self._root)
        fitted = dot_rows(self._inputs, self.coefficients(outputs))
        return self._roots * (self._roots * outputs - fitted) / self._penalty

    def leave_one_out(self, outputs: Tensor) -> Tensor:
        """Return what the regression on all the other rows predicts for each row, shape `(m, K)`."""
        if self._is_wide:
            diagonal = torch.cholesky_inverse(self._root).diagonal()
        else:
            leverages = torch.linalg.solve_triangular(self._root, self._inputs.T, upper=False).square().sum(dim=0)
            diagonal = (1 - leverages) / self._penalty
        return outputs - self.precision_times(outputs) / (self.weights * diagonal).clamp(min=1e-12)[:, None]


def _gram(rows: Tensor) -> Tensor:
    """Return `rows @ rows.T`, computing only the blocks of one triangle."""
    gram = rows.new_empty(len(rows), len(rows))
    for start in range(0, len(rows), _GRAM_BLOCK):
        stop = start + _GRAM_BLOCK
        gram[:stop, start:stop] = block = dot_rows(rows[:stop], rows[start:stop])
        gram[start:stop, :start] = block[:start].T
    return gram
