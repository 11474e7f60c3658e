"""A network that guesses every row's class, and whether it is junk, from the evidence of a round."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from apl_agents.learned.evidence import Evidence, mean_over, one_hot_columns, soft_log

PASSES = 4
_WIDTH = 32
_VOTES = 10
_CONTEXT = 6 + 8 + 4  # of a class, of the task, and from the last pass
_JUNK_SIGNS = 13 + 8 + 8  # of a row, of the task, and from the last pass
# The weights of the votes and the messages, and a bias, before any training.
_FIRST_GATES = (0.3, 0.6, 0.0, 0.3, 0.3, 3.0, 0.5, 0.0, 1.0, 0.0, 0.0, 0.5, 0.0, 0.0, 1.0, 0.0)


class Belief(NamedTuple):
    """What the rows probably are.

    Attributes:
        classes: Each row's class probabilities, if it is not junk, shape `(B, K, N)`.
        junk_logit: The log-odds that it is junk, shape `(B, 1, N)`.
    """

    classes: Tensor
    junk_logit: Tensor

    def loss(self, labels: Tensor, rows: Tensor) -> Tensor:
        """Return the cross-entropy on the true `labels` `(B, N)` of the `rows` `(B, 1, N)` that exist."""
        is_junk = (labels < 0).float()[:, None]
        of_classes = -(one_hot_columns(labels, self.classes.shape[1]) * self.classes.log()).sum(1, keepdim=True)
        of_junk = nn.functional.binary_cross_entropy_with_logits(self.junk_logit, is_junk, reduction="none")
        return mean_over(of_classes + of_junk, rows).mean()


def perceptron(inputs: int, width: int, outputs: int) -> nn.Sequential:
    """Make a network with one hidden layer, whose outputs start at 0."""
    last = nn.Linear(width, outputs)
    nn.init.zeros_(last.weight)
    nn.init.zeros_(last.bias)
    return nn.Sequential(nn.Linear(inputs, width), nn.ReLU(), last)


class BeliefNetwork(nn.Module):
    """A few passes of label spreading and clustering, with learned weights.

    In each pass, a row's logit for a class is a weighted sum of the evidence's votes, and of messages from the last
    pass: its neighbours' classes, and its cosine with the class's centre. A small network sets the weights from how far
    the names and the labels can be trusted. Classes share all weights, so it takes any K.
    """

    def __init__(self) -> None:
        super().__init__()
        self.gates = nn.ModuleList(perceptron(_CONTEXT, _WIDTH, len(_FIRST_GATES)) for _ in range(PASSES))
        self.junk = nn.ModuleList(perceptron(_JUNK_SIGNS, _WIDTH, 1) for _ in range(PASSES))

    def forward(self, evidence: Evidence) -> Belief:
        """Return the belief after the last pass."""
        rows, n_classes = evidence.rows, evidence.classes.shape[1]
        first_gates = torch.tensor(_FIRST_GATES).to(rows)
        # The junk rate so far, which the network corrects row by row.
        usual = (evidence.of_task[:, 2, None, None] / 3 + 0.02).logit() + 3 * evidence.of_rows[:, 4:5]
        belief = Belief(evidence.softmax((first_gates[:_VOTES, None] * evidence.votes).sum(dim=2)), usual)
        of_task = evidence.of_task[:, None]
        for gates, junk in zip(self.gates, self.junk, strict=True):
            is_junk = belief.junk_logit.sigmoid()
            members = torch.cat([belief.classes * (1 - is_junk), is_junk], dim=1) * rows
            near, around, centred = (
                members @ evidence.sharp.mT,
                members @ evidence.wide.mT,
                centre_cosines(members, evidence),
            )
            sizes = members[:, :-1].sum(2, keepdim=True) + 0.5
            shares = (sizes / mean_over(sizes, evidence.classes, 1)).log()
            sureness = mean_over(belief.classes, members[:, :-1])
            tightness = 2 * mean_over(centred[:, :-1], members[:, :-1])
            unevenness = mean_over(shares.abs(), evidence.classes, 1).expand_as(shares)
            context = [evidence.of_classes, of_task.expand(-1, n_classes, -1), shares, unevenness, sureness, tightness]
            weights = (first_gates + gates(torch.cat(context, dim=2)))[:, :, None]
            messages = [soft_log(belief.classes), soft_log(near[:, :-1], 0.01), 2 * near[:, :-1]]
            messages += [soft_log(around[:, :-1], 0.01), 5 * centred[:, :-1]]
            logits = weights[..., :_VOTES] @ evidence.votes + weights[..., _VOTES:-1] @ torch.stack(messages, dim=2)
            classes = evidence.softmax((logits + weights[..., -1:])[:, :, 0])

            signs = [
                near[:, -1:],
                around[:, -1:],
                2 * centred[:, -1:],
                is_junk,
                mean_over(is_junk, rows).expand_as(rows),
            ]
            signs += [
                (classes * each).sum(1, keepdim=True) for each in (classes, 2 * centred[:, :-1], evidence.zero_shot)
            ]
            inputs = torch.cat([evidence.of_rows, *signs, of_task.mT.expand(-1, -1, rows.shape[2])], dim=1)
            is_class = evidence.answers[:, :-1].sum(1, keepdim=True)
            belief = Belief(classes, usual + 2 * junk(inputs.mT).mT + 10 * (evidence.answers[:, -1:] - is_class))
        return belief


def centre_cosines(members: Tensor, evidence: Evidence) -> Tensor:
    """Return each row's cosine with each class's centre, leaving the row out, given soft `members` `(B, K, N)`."""
    products = members @ evidence.state.cosines
    return (products - members) / ((products * members).sum(2, keepdim=True).clamp(min=0) + 1).sqrt()
