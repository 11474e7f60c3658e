"""PSP written the plain way: torch's own layers on dense gradient embeddings, and Soft-DTW cell by cell in numba."""

import copy
import math

import numba
import numpy as np
import torch
from torch import Tensor, nn

from apl_gym.core.state import State, Task, gradient_embeddings


@numba.njit(cache=True, fastmath={"contract"})
def plain_path(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Eq. 19–21, with a smoothing of 1."""
    n, m = len(first), len(second)
    table = np.full((n + 1, m + 1), np.inf)
    table[0, 0] = 0
    for i in range(1, n + 1):
        for j in range(1, m + 1):
            a, b, c = table[i - 1, j - 1], table[i - 1, j], table[i, j - 1]
            least = min(a, b, c)
            spread = math.exp(least - a) + math.exp(least - b) + math.exp(least - c)
            table[i, j] = (first[i - 1] - second[j - 1]) ** 2 + least - math.log(spread)
    path = []
    while n > 0 and m > 0:
        path.append((n - 1, m - 1))
        a, b, c = table[n - 1, m - 1], table[n - 1, m], table[n, m - 1]
        n, m = (n - 1, m - 1) if a <= min(b, c) else (n - 1, m) if b <= c else (n, m - 1)
    return np.array(path[::-1])


class PlainPSP:
    """It makes the same passes through the same networks as ours, and builds one dense state a round."""

    def __init__(self, task: Task, next_state: State) -> None:
        self.device = task.device
        self.actor, self.q, self.v = (self._network(task, outputs) for outputs in (2, 2, 1))
        self.target_v = copy.deepcopy(self.v).requires_grad_(False)
        self.optimisers = {net: torch.optim.Adam(net.parameters(), 3e-4) for net in (self.actor, self.q, self.v)}
        self.next_rows = self._dense(next_state)

    def act_and_update(self, state: State, reward: float) -> None:
        rows = self._dense(state)
        with torch.no_grad():
            taken, _ = self._draw(rows)
            taken.softmax(dim=0).cpu()
            targets = reward + 0.9 * self.target_v(self.next_rows)[:, 0]
        scores, log_pi = self._draw(rows)
        level, slope = self.q(rows).T
        self._descend(self.v, (self.v(rows)[:, 0] - (level + slope * scores - log_pi).detach()).square().sum() / 2)
        values = level + slope * taken
        i, j = plain_path(values.detach().cpu().numpy(), targets.cpu().numpy()).T
        self._descend(self.q, (values[i] - targets[j]).square().sum() / 2)
        with torch.no_grad():
            level, slope = self.q(rows).T
        self._descend(self.actor, log_pi - (level + slope * scores).mean())
        for lagged, weight in zip(self.target_v.parameters(), self.v.parameters(), strict=True):
            lagged.lerp_(weight.detach(), 0.1)

    def _network(self, task: Task, outputs: int) -> nn.Module:
        first = nn.Linear(task.n_classes * task.dim, 256)
        return nn.Sequential(first, nn.ReLU(), nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, outputs)).to(self.device)

    def _dense(self, state: State) -> Tensor:
        return torch.from_numpy(gradient_embeddings(state)).to(self.device)

    def _draw(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        mean, log_std = self.actor(rows).T
        policy = torch.distributions.Normal(mean, log_std.clamp(-5, 2).exp())
        scores = policy.rsample()
        return scores - scores.mean(), 0.03 * (policy.log_prob(scores) + scores.square() / 2).mean()

    def _descend(self, network: nn.Module, loss: Tensor) -> None:
        self.optimisers[network].zero_grad()
        loss.backward()
        self.optimisers[network].step()
