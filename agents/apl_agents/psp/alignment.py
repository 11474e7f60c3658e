"""Ways to pair a state's n Q-values with the fewer targets of the next state: the W of eq. 8.

The paper's is Soft-DTW. Padding and a VAE are its ablations, and pairing by pool id is ours.
"""

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import adaptive_avg_pool1d, pad

from apl_agents.psp.networks import Linear
from apl_agents.psp.soft_dtw import soft_dtw_path
from apl_agents.settings import PSPSettings

BINS, HIDDEN, LATENT = 64, 64, 16  # the sizes of the VAE's layers


def align(values: Tensor, targets: Tensor, settings: PSPSettings) -> tuple[Tensor, Tensor]:
    """Gather both vectors along Soft-DTW's path, which gives them one length. The path itself has no gradient."""
    banded = settings.full_table_rows is not None and len(values) > settings.full_table_rows
    first, second = (vector.detach().cpu().numpy() for vector in (values, targets))
    path = torch.from_numpy(soft_dtw_path(first, second, settings.dtw_smoothing, banded)).to(values.device)
    return values.index_select(0, path[:, 0]), targets.index_select(0, path[:, 1])


def pad_to_match(values: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """Pad the shorter vector with zeros to the length of the longer, and return both."""
    length = max(len(values), len(targets))
    return pad(values, (0, length - len(values))), pad(targets, (0, length - len(targets)))


def targets_by_id(ids: np.ndarray, next_ids: np.ndarray, targets: Tensor) -> Tensor:
    """Give each of `ids` the target of the same sample, or the mean target if the next state does not show it."""
    places = np.where(np.isin(ids, next_ids), np.searchsorted(next_ids, ids), len(next_ids))
    return torch.cat([targets, targets.mean()[None]]).index_select(0, torch.from_numpy(places).to(targets.device))


class VAE(nn.Module):
    """The VAE alignment, which the paper only names: vectors of any length are compared by their latent codes."""

    def __init__(self, rng: np.random.Generator) -> None:
        super().__init__()
        # Unlike a ReLU, tanh leaves no stretch without a slope for Q to follow.
        self.encoder = nn.Sequential(Linear(BINS, HIDDEN, rng), nn.Tanh(), Linear(HIDDEN, 2 * LATENT, rng))
        self.decoder = nn.Sequential(Linear(LATENT, HIDDEN, rng), nn.Tanh(), Linear(HIDDEN, BINS, rng))

    def forward(self, vector: Tensor) -> Tensor:
        """Encode a vector as the mean of its code, shape `(LATENT,)`."""
        return self.encoder(bin_means(vector))[0, :LATENT]

    def loss(self, vectors: list[Tensor], rng: np.random.Generator) -> Tensor:
        """Compute the summed negative ELBO, ½‖x − x̂‖² + KL(code ‖ N(0, 1)). Its gradient reaches only the VAE."""
        inputs = torch.cat([bin_means(vector.detach()) for vector in vectors])
        mean, log_variance = self.encoder(inputs).chunk(2, dim=1)
        noise = torch.from_numpy(rng.standard_normal(mean.shape, np.float32)).to(mean)
        errors = self.decoder(mean + noise * (log_variance / 2).exp()) - inputs
        return 0.5 * (errors.square().sum() + (mean.square() + log_variance.exp() - log_variance - 1).sum())


def bin_means(vector: Tensor) -> Tensor:
    """Shorten a vector to shape `(1, BINS)`, by averaging equal stretches of it in order."""
    return adaptive_avg_pool1d(vector[None], BINS)
