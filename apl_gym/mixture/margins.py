"""A small change to a linear classifier that makes it agree with the labels that it was given."""

import torch
from torch import Tensor
from torch.nn.functional import one_hot

_MARGIN = 0.2  # in logits; a wider one moves unlabelled images too, and costs accuracy
_MOST_PASSES = 50
_DAMPING = 0.05  # keeps the step finite where two rows are copies


def correction(rows: Tensor, logits: Tensor, labels: Tensor) -> Tensor:
    """(K, d) weights to add, so that each of `rows` (m, d), now scored `logits` (m, K), gets its label.

    Each pass takes the shortest step that lifts the contradicted labels over their strongest rivals, as a
    passive-aggressive classifier does. Where no linear classifier fits all the labels, the best pass is kept.
    """
    n_classes = logits.shape[1]
    own = one_hot(labels, n_classes).to(logits.dtype)
    change = best = rows.new_zeros(n_classes, rows.shape[1])
    fewest = len(rows) + 1
    for _ in range(_MOST_PASSES):
        scores = logits + rows @ change.T
        rival_scores, rivals = scores.masked_fill(own > 0, -torch.inf).max(dim=1)
        leads = (scores * own).sum(dim=1) - rival_scores
        short = leads < _MARGIN / 2
        if (count := int(short.sum())) < fewest:
            best, fewest = change, count
        if not count:
            break
        wanted = (_MARGIN - leads[short, None]) / 2 * (own[short] - one_hot(rivals[short], n_classes))
        gram = rows[short] @ rows[short].T
        gram.diagonal().add_(_DAMPING * gram.diagonal().mean() + 1e-6)
        change = change + torch.cholesky_solve(wanted, torch.linalg.cholesky(gram)).T @ rows[short]
    return best
