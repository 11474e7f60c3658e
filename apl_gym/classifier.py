"""From text embeddings to class logits, with one text or several for each class."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import normalize
from torch.nn.utils.rnn import pad_sequence

from apl_gym.hardware import dot_rows


class TextClassifier:
    """`embeddings` are raw, and grouped by class: the first `counts[0]` are class 0's, and so on."""

    def __init__(self, embeddings: Tensor, counts: Sequence[int], scale: float, combine: str = "as") -> None:
        self.log_shares: Tensor | None = None
        if len(embeddings) == len(counts):
            self.weights = scale * normalize(embeddings, dim=-1)
            return
        table = pad_sequence(list(embeddings.split(list(counts))), batch_first=True)  # (K, most texts, D)
        sizes = torch.tensor(counts, device=table.device)[:, None]
        if combine == "ae":  # eq. 17–18
            self.weights = scale * normalize(table.sum(dim=1), dim=-1)
        elif combine == "as":  # the mean of logits is the logit of the mean unit vector
            self.weights = scale * normalize(table, dim=-1).sum(dim=1) / sizes
        else:
            self.weights = scale * normalize(table, dim=-1).flatten(0, 1)
            self.log_shares = ((torch.arange(table.shape[1], device=table.device) < sizes) / sizes).log()

    def logits(self, features: Tensor) -> Tensor:
        """(n, K) for unit image embeddings (n, D)."""
        return text_logits(features, self.weights, self.log_shares)

    __call__ = logits


def text_logits(features: Tensor, weights: Tensor, log_shares: Tensor | None) -> Tensor:
    logits = dot_rows(features, weights)
    if log_shares is None:
        return logits
    return (logits.unflatten(-1, log_shares.shape) + log_shares).logsumexp(dim=-1)  # eq. 15–16
