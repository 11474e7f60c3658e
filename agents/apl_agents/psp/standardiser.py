"""Rewards on one scale. The hybrid reward can reach −100, and a gain in accuracy is nearer 0.01."""

import torch
from torch import nn


class Standardiser(nn.Module):
    """Gives each value's z-score among all that it has been given, itself included."""

    moments: torch.Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("moments", torch.zeros(3, dtype=torch.float64))  # a buffer, so that it is saved

    def forward(self, value: float) -> float:
        count, mean, squares = self.moments.tolist()
        count += 1
        new_mean = mean + (value - mean) / count  # Welford's update
        squares += (value - mean) * (value - new_mean)
        self.moments.copy_(torch.tensor([count, new_mean, squares], dtype=torch.float64))
        return (value - new_mean) / (squares / count) ** 0.5 if squares > 0 else 0.0
