"""A network that guesses every row's class, and whether it is junk, from the evidence of a round."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from apl_agents.learned.evidence import RULED_OUT, Evidence, mean_over, one_hot_columns, soft_log

PASSES = 5
_WIDTH = 32
_CONTEXT = 6 + 8 + 5  # of a class, of the task, and from the last pass
_JUNK_SIGNS = 13 + 8 + 9  # of a row, of the task, and from the last pass
# Before any training: the weights of the votes, those of the messages, a bias, and how far class sizes are evened out.
_FIRST_VOTES = (0.3, 0.6, 0.0, 0.3, 0.3, 3.0, 0.5, 0.0, 1.0, 0.0, 0.0, 0.0)
_FIRST_GATES = (*_FIRST_VOTES, 0.0, 0.5, 0.0, 0.0, 1.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0)
_EVENINGS = 2  # steps of Sinkhorn's iteration in a pass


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
    pass: its neighbours' classes, its cosine with the class's centre, and Fisher's discriminant. A small network sets
    the weights from how far the names and the labels can be trusted. Classes share all weights, so it takes any K.
    """

    def __init__(self) -> None:
        super().__init__()
        self.gates = nn.ModuleList(perceptron(_CONTEXT, _WIDTH, len(_FIRST_GATES)) for _ in range(PASSES))
        self.junk = nn.ModuleList(perceptron(_JUNK_SIGNS, _WIDTH, 1) for _ in range(PASSES))

    def forward(self, evidence: Evidence) -> Belief:
        """Return the belief after the last pass."""
        first_votes = torch.tensor(_FIRST_VOTES).to(evidence.rows)[:, None]
        # The junk rate so far, which the network corrects row by row.
        usual = (evidence.of_task[:, 2, None, None] / 3 + 0.02).logit() + 3 * evidence.of_rows[:, 4:5]
        answered = 10 * (evidence.answers[:, -1:] - evidence.answers[:, :-1].sum(1, keepdim=True))
        belief = Belief(evidence.softmax((first_votes * evidence.votes).sum(dim=2)), usual)
        for gates, junk in zip(self.gates, self.junk, strict=True):
            messages = Messages(belief, evidence)
            classes = messages.classes(torch.tensor(_FIRST_GATES).to(usual) + gates(messages.context()))
            belief = Belief(classes, usual + 2 * junk(messages.junk_signs(classes).mT).mT + answered)
        return belief


class Messages:
    """What the other rows say of each row, given a belief. Where a tensor has K + 1 classes, the last is junk."""

    def __init__(self, belief: Belief, evidence: Evidence) -> None:
        self._belief, self._evidence, self._is_junk = belief, evidence, belief.junk_logit.sigmoid()
        self._real = (1 - self._is_junk) * evidence.rows
        self._members = belief.classes * self._real
        members = torch.cat([self._members, self._is_junk * evidence.rows], dim=1)
        self._near, self._around = members @ evidence.sharp.mT, members @ evidence.wide.mT
        self._centred, self._smoothed = centre_cosines(members, evidence), members @ evidence.hat
        self._held_out = self._smoothed / (1 - evidence.leverage)  # a regression on the belief of all other rows

    def context(self) -> Tensor:
        """Describe how far each class's votes and messages can be trusted, shape `(B, K, _CONTEXT)`."""
        evidence, shares = self._evidence, self._log_shares(self._belief.classes)
        unevenness = mean_over(shares.abs(), evidence.classes, 1).expand_as(shares)
        fits = (self._belief.classes, 2 * self._centred[:, :-1], 2 * self._held_out[:, :-1])
        of_task = evidence.of_task[:, None].expand(-1, shares.shape[1], -1)
        parts = [evidence.of_classes, of_task, shares, unevenness, *(mean_over(each, self._members) for each in fits)]
        return torch.cat(parts, dim=2)

    def classes(self, gates: Tensor) -> Tensor:
        """Return new class probabilities `(B, K, N)`, given the weights `(B, K, len(_FIRST_GATES))`."""
        evidence, near, held_out = self._evidence, self._near[:, :-1], self._held_out[:, :-1]
        messages = [soft_log(self._belief.classes), soft_log(near, 0.01), 2 * near]
        messages += [soft_log(self._around[:, :-1], 0.01), 5 * self._centred[:, :-1], 5 * held_out]
        messages += [held_out / (mean_over(held_out.square(), evidence.rows) + 1e-4).sqrt(), *self._discriminant()]
        of_votes, of_messages, bias, evening = gates.split([len(_FIRST_VOTES), len(messages), 1, 1], dim=2)
        logits = of_votes[:, :, None] @ evidence.votes + of_messages[:, :, None] @ torch.stack(messages, dim=2)
        logits = logits[:, :, 0] + bias
        for _ in range(_EVENINGS):
            logits = logits - 2 * (2 * evening).sigmoid() * self._log_shares(evidence.softmax(logits))
        return evidence.softmax(logits)

    def junk_signs(self, classes: Tensor) -> Tensor:
        """Describe each row for the guess at junk, given its new `classes`, shape `(B, _JUNK_SIGNS, N)`."""
        evidence, is_junk = self._evidence, self._is_junk
        signs = [self._near[:, -1:], self._around[:, -1:], 2 * self._centred[:, -1:], 2 * self._held_out[:, -1:]]
        signs += [is_junk, mean_over(is_junk, evidence.rows).expand_as(is_junk)]
        fits = (classes, 2 * self._centred[:, :-1], evidence.zero_shot)
        signs += [(classes * each).sum(1, keepdim=True) for each in fits]
        return torch.cat([evidence.of_rows, *signs, evidence.of_task[:, :, None].expand(-1, -1, is_junk.shape[2])], 1)

    def fisher(self) -> tuple[Tensor, Tensor]:
        """Return Fisher's discriminant of each row `(B, K, N)`, and that of each class's own mean `(B, K, 1)`.

        The covariance within classes is the pool's less that between them, so by Woodbury it takes a K × K inverse.
        """
        smoothed = self._smoothed[:, :-1]
        sizes, between = self._members.sum(2, keepdim=True) + 0.5, smoothed @ self._members.mT
        inverse = self._evidence.n_rows * torch.linalg.inv(torch.diag_embed(sizes[:, :, 0] + 1) - between)
        return inverse @ smoothed, (inverse * between).sum(2, keepdim=True) / sizes

    def _discriminant(self) -> tuple[Tensor, Tensor]:
        """Return `fisher` on one scale for all pools, less the best class's, and how far each class lies apart."""
        classes, (scores, lengths) = self._evidence.classes, self.fisher()
        lengths = lengths.clamp(min=0.1) + 1
        usual = mean_over(lengths, classes, 1)
        scores = 4 * (scores - 0.6 * lengths) / (lengths * usual).sqrt()
        best = (scores + RULED_OUT * (1 - classes)).amax(1, keepdim=True).detach()
        return (scores - best).clamp(-12, 0), (lengths / usual).log().expand_as(scores)

    def _log_shares(self, classes: Tensor) -> Tensor:
        sizes = (classes * self._real).sum(2, keepdim=True) + 0.5
        return (sizes / mean_over(sizes, self._evidence.classes, 1)).log()


def centre_cosines(members: Tensor, evidence: Evidence) -> Tensor:
    """Return each row's cosine with each class's centre, leaving the row out, given soft `members` `(B, K, N)`."""
    products = members @ evidence.state.cosines
    return (products - members) / ((products * members).sum(2, keepdim=True).clamp(min=0) + 1).sqrt()
