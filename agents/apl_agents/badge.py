"""BADGE (Ash et al., 2020): k-means++ seeding on gradient embeddings."""

import numpy as np
import torch
from torch import Tensor

from apl_agents.heuristic import Heuristic
from apl_agents.tensors import as_tensor, dot_with_row
from apl_gym.state import State

ROUNDING = 1e-5  # a squared distance below this share of the squared norms is float32 noise


class Badge(Heuristic):
    """Starts at the largest gradient, then draws each row in proportion to its squared distance from those picked."""

    def select(self, state: State, count: int) -> np.ndarray:
        gradients = Gradients(*(as_tensor(factor, self.task.device) for factor in (state.residuals, state.features)))
        picked = [int(gradients.squared_norms.argmax())]
        distances = np.full(len(state.indices), np.inf)
        while len(picked) < count:
            np.minimum(distances, gradients.squared_distances_to(picked[-1]), out=distances)
            distances[picked[-1]] = 0
            cumulative = distances.cumsum()
            if cumulative[-1] == 0:  # every row left repeats one that is picked
                left = np.delete(np.arange(len(distances)), picked)
                return np.concatenate([picked, self.rng.choice(left, count - len(picked), replace=False)])
            picked.append(int(cumulative.searchsorted(self.rng.random() * cumulative[-1], side="right")))
        return np.array(picked)


class Gradients:
    """The rows g = r ⊗ f, kept as factors: ⟨g, g′⟩ = ⟨r, r′⟩·⟨f, f′⟩."""

    def __init__(self, residuals: Tensor, features: Tensor) -> None:
        self.residuals, self.features = residuals, features
        norms = torch.linalg.vector_norm(residuals, dim=1) * torch.linalg.vector_norm(features, dim=1)
        self.squared_norms = norms.square().cpu().numpy()

    def squared_distances_to(self, row: int) -> np.ndarray:
        products = dot_with_row(self.residuals, row) * dot_with_row(self.features, row)
        norms = self.squared_norms + self.squared_norms[row]
        distances = norms - 2 * products.cpu().numpy()
        return np.where(distances > ROUNDING * norms, distances, 0)
