"""The paper's VAE alignment, which it only names: vectors of any length are compared by their latent codes."""

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import adaptive_avg_pool1d

from apl_agents.psp.networks import Linear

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
