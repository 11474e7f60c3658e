"""The paper's VAE alignment, which it only names: vectors of any length are compared by their latent codes.

Eq. 8's W, which pairs the n Q-values with the fewer targets of the next state.
"""

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import adaptive_avg_pool1d, pad

from apl_agents.psp.networks import Linear
from apl_agents.psp.settings import PSPSettings
from apl_agents.psp.soft_dtw import soft_dtw_path

BINS, HIDDEN, LATENT = 64, 64, 16


def binned(vector: Tensor) -> Tensor:
    """(1, BINS): the means of equal stretches of the vector, in order."""
    return adaptive_avg_pool1d(vector[None], BINS)


class VAE(nn.Module):
    def __init__(self, rng: np.random.Generator) -> None:
        super().__init__()
        # Unlike a ReLU, tanh leaves no stretch without a slope for Q to follow.
        self.encoder = nn.Sequential(Linear(BINS, HIDDEN, rng), nn.Tanh(), Linear(HIDDEN, 2 * LATENT, rng))
        self.decoder = nn.Sequential(Linear(LATENT, HIDDEN, rng), nn.Tanh(), Linear(HIDDEN, BINS, rng))

    def forward(self, vector: Tensor) -> Tensor:
        """The mean of the vector's code, (LATENT,)."""
        return self.encoder(binned(vector))[0, :LATENT]

    def loss(self, vectors: list[Tensor], rng: np.random.Generator) -> Tensor:
        """The negative evidence lower bound, summed: ½‖x − x̂‖² + KL(code ‖ N(0, 1)). It trains the VAE alone."""
        inputs = torch.cat([binned(vector.detach()) for vector in vectors])
        mean, log_variance = self.encoder(inputs).chunk(2, dim=1)
        noise = torch.from_numpy(rng.standard_normal(mean.shape, np.float32)).to(mean)
        errors = self.decoder(mean + noise * (log_variance / 2).exp()) - inputs
        return 0.5 * (errors.square().sum() + (mean.square() + log_variance.exp() - log_variance - 1).sum())


def align(values: Tensor, targets: Tensor, settings: PSPSettings) -> tuple[Tensor, Tensor]:
    """Both vectors, gathered along Soft-DTW's path. The path itself has no gradient."""
    banded = settings.full_table_rows is not None and len(values) > settings.full_table_rows
    first, second = (vector.detach().cpu().numpy() for vector in (values, targets))
    path = torch.from_numpy(soft_dtw_path(first, second, settings.dtw_smoothing, banded)).to(values.device)
    return values.index_select(0, path[:, 0]), targets.index_select(0, path[:, 1])


def padded(values: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """Both vectors, with zeros after the shorter."""
    length = max(len(values), len(targets))
    return pad(values, (0, length - len(values))), pad(targets, (0, length - len(targets)))


def targets_by_id(ids: np.ndarray, next_ids: np.ndarray, targets: Tensor) -> Tensor:
    """For each of `ids`, the same sample's target. One that the next state does not show gets the mean target."""
    places = np.where(np.isin(ids, next_ids), np.searchsorted(next_ids, ids), len(next_ids))
    return torch.cat([targets, targets.mean()[None]]).index_select(0, torch.from_numpy(places).to(targets.device))
