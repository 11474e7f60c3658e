"""Plain implementations that the fast ones are timed against: CoOp, PSP and scikit-activeml's strategies."""

import copy
import math
from collections.abc import Callable, Sequence
from typing import Any, Self

import numba
import numpy as np
import open_clip
import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, normalize

from apl_gym.core.state import State, Task, gradient_embeddings
from apl_gym.errors import InputError
from apl_perf.synthetic import CLIP

CONTEXT, BATCH = 16, 32


class PlainCoOp:
    """CoOp as the published programs run it, on open_clip's own towers.

    It has frozen fp32 weights and 77 tokens a prompt, and encodes a batch of images at every step. The images are
    ready tensors: reading and augmenting them would only slow it further.
    """

    def __init__(self, class_names: Sequence[str], device: torch.device, *, shared: bool) -> None:
        self.model = open_clip.CLIP(**open_clip.get_model_config(CLIP)).to(device).eval().requires_grad_(False)
        tokens = open_clip.get_tokenizer(CLIP)([f"{'X ' * CONTEXT}{name}." for name in class_names]).to(device)
        self.words, self.ends = self.model.token_embedding(tokens), tokens.argmax(dim=1)
        shape = (1 if shared else len(tokens), CONTEXT, self.words.shape[2])
        self.context = (0.02 * torch.randn(shape, device=device)).requires_grad_()
        self.optimiser = torch.optim.SGD([self.context], 0.002, momentum=0.9, weight_decay=5e-4)
        self.images = torch.randn(BATCH, 3, 224, 224, device=device)
        self.labels = torch.arange(BATCH, device=device) % len(tokens)

    def class_embeddings(self) -> Tensor:
        """Encode each class's prompt, shape `(K, D)`."""
        model, context = self.model, self.context.expand(len(self.words), -1, -1)
        prompts = torch.cat([self.words[:, :1], context, self.words[:, 1 + CONTEXT :]], dim=1)
        states = model.ln_final(model.transformer(prompts + model.positional_embedding, attn_mask=model.attn_mask))
        return normalize(states[torch.arange(len(states)), self.ends] @ model.text_projection, dim=-1)

    def step(self) -> None:
        """Take one SGD step on the context vectors."""
        with torch.no_grad():
            features = self.model.encode_image(self.images, normalize=True)
        loss = cross_entropy(self.model.logit_scale.exp() * features @ self.class_embeddings().T, self.labels)
        self.optimiser.zero_grad()
        loss.backward()
        self.optimiser.step()


@numba.njit(fastmath={"contract"})
def plain_soft_dtw_path(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Find the Soft-DTW path cell by cell (eq. 19–21, with a smoothing of 1), shape `(steps, 2)`."""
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
    """PSP with torch's own layers on dense gradient embeddings.

    It makes the same passes through the same networks as ours, and builds one dense state a round.
    """

    def __init__(self, task: Task, next_state: State) -> None:
        self.device = task.device
        self.actor, self.q, self.v = (self._network(task, outputs) for outputs in (2, 2, 1))
        self.target_v = copy.deepcopy(self.v).requires_grad_(False)
        self.optimisers = {net: torch.optim.Adam(net.parameters(), 3e-4) for net in (self.actor, self.q, self.v)}
        self.next_rows = self._dense(next_state)

    def act_and_update(self, state: State, reward: float) -> None:
        """Draw an action, and take one gradient step on the value, Q and actor networks."""
        rows = self._dense(state)
        with torch.no_grad():
            taken, _ = self._draw(rows)
            taken.softmax(dim=0).cpu()
            targets = reward + 0.9 * self.target_v(self.next_rows)[:, 0]
        scores, log_pi = self._draw(rows)
        level, slope = self.q(rows).T
        self._descend(self.v, (self.v(rows)[:, 0] - (level + slope * scores - log_pi).detach()).square().sum() / 2)
        values = level + slope * taken
        i, j = plain_soft_dtw_path(values.detach().cpu().numpy(), targets.cpu().numpy()).T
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


def skactiveml_queries(state: State) -> dict[str, Callable[[], np.ndarray]]:
    """Return scikit-activeml's query on `state` for each of our agents' names.

    Each function returns positions among the state's rows. No classifier is fitted or run: the strategies are handed
    the state's probabilities.
    """
    try:
        from skactiveml.base import SkactivemlClassifier
        from skactiveml.pool import Badge, CoreSet, UncertaintySampling
    except ImportError as error:
        raise InputError(f'The baseline is scikit-activeml: in the clone, pip install ".[bench]". ({error})') from None

    class FixedClassifier(SkactivemlClassifier):
        def fit(self, *_: Any, **__: Any) -> Self:
            return self

        def predict_proba(self, features: np.ndarray) -> np.ndarray:
            return state.probabilities

    features = np.concatenate([state.features, state.labelled_features])
    labels = np.concatenate([np.full(len(state.indices), np.nan), state.labels])
    size = int(state.query_size)
    given = {"clf": FixedClassifier(), "fit_clf": False, "batch_size": size}
    return {
        "badge": lambda: Badge(random_state=0).query(features, labels, **given),
        "entropy": lambda: UncertaintySampling("entropy", random_state=0).query(features, labels, **given),
        "coreset": lambda: CoreSet(random_state=0).query(features, labels, batch_size=size),
    }
