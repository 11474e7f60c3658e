"""What the answers, the class names and the pool's shape say of each row. It is computed once a round.

Tensors here have the classes before the rows, `(B, K, N)`, since torch reduces a short last axis several times slower.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from apl_gym.core.batch_state import UNASKED, BatchState
from apl_gym.data.junk import JUNK
from apl_gym.learners.residual import HALVED_AT, PRIOR_PRECISION

RIDGE = 0.5  # of the policy's own regression, which stands in for whatever the learner is
SHRINKAGE = 0.005  # added to the pool's covariance before whitening; a few times a typical eigenvalue
TEXT_SCALE = 100.0  # CLIP's logit scale, and near SigLIP's
RULED_OUT = -1e4  # the logit of a padded class

_SHARP, _WIDE = 25.0, 8.0  # turn cosines into the logits of being a neighbour
_CLOSEST = 0.8  # nearer rows count as this near, or copies would be each other's only neighbours
_COPY_FROM, _COPY_TO = 0.87, 0.97  # between these cosines, a row comes to count as a copy of another
_FEW_COPIED, _MANY_COPIED = 0.2, 0.35  # between these shares of the pool, copies come to be discounted


def mean_over(values: Tensor, mask: Tensor, dim: int = -1) -> Tensor:
    """Average along `dim` with the weights `mask`, keeping the axis. An empty mean is 0."""
    return (values * mask).sum(dim, keepdim=True) / mask.sum(dim, keepdim=True).clamp(min=1e-6)


def soft_log(probabilities: Tensor, floor: float = 1e-3) -> Tensor:
    """Take a logarithm that levels off at `floor`, scaled to about [−2, 0]."""
    return (probabilities + floor).log() / 3


def take_rows(table: Tensor, rows: Tensor) -> Tensor:
    """Look up `rows` `(B, m)` in each task's `table` `(B, N, ...)`."""
    return table[torch.arange(len(rows), device=rows.device)[:, None], rows]


def take_columns(table: Tensor, columns: Tensor) -> Tensor:
    """Look up `columns` `(B, m)` in each task's `table` `(B, K, N)`."""
    return table.gather(2, columns[:, None].expand(-1, table.shape[1], -1))


def one_hot_columns(labels: Tensor, n_classes: int) -> Tensor:
    """Turn labels `(B, N)` into floats `(B, K, N)`. A negative label has no class."""
    return (labels[:, None] == torch.arange(n_classes, device=labels.device)[:, None]).float()


def count_copies(state: BatchState) -> Tensor:
    """Count the near copies of each row, itself included, shape `(B, N)`.

    Where few rows have any, each counts as 1. Such rows are more often a class that really looks all the same, such as
    open sea, which is as common in new images as in the pool.
    """
    likeness = (state.cosines - _COPY_FROM).div_(_COPY_TO - _COPY_FROM).clamp_(0, 1)
    likeness.diagonal(dim1=1, dim2=2).zero_()
    copied = mean_over(likeness.amax(dim=2).floor(), state.row_mask.float())
    return 1 + likeness.sum(dim=2) * ((copied - _FEW_COPIED) / (_MANY_COPIED - _FEW_COPIED)).clamp(0, 1)


def hat_matrix(state: BatchState) -> Tensor:
    """Return the hat matrix `(B, N, N)` of ridge regression on the whole pool, which is its whitened inner products.

    A few directions hold most of a pool's variance, and the classes often differ along the others.
    """
    ridge, shifted = RIDGE + SHRINKAGE * state.row_mask.sum(dim=1, keepdim=True), state.cosines.clone()
    shifted.diagonal(dim1=1, dim2=2).add_(ridge)
    hat = torch.cholesky_inverse(torch.linalg.cholesky(shifted)).mul_(-ridge[:, :, None])
    hat.diagonal(dim1=1, dim2=2).add_(1)
    return hat


class Regression(NamedTuple):
    """Ridge regression on some rows of each task, in the form of a Gaussian process. Padding has no effect.

    Attributes:
        rows: The rows that it is fitted to, shape `(B, m)`.
        present: 1 for each of those, and 0 for padding, shape `(B, 1, m)`.
        cosines: Theirs with every row, shape `(B, m, N)`.
        precision: The inverse of their cosines plus the ridge, shape `(B, m, m)`.
    """

    rows: Tensor
    present: Tensor
    cosines: Tensor
    precision: Tensor

    @classmethod
    def on(cls, cosines: Tensor, chosen: Tensor) -> "Regression":
        """Prepare the regression on the `chosen` `(B, N)` rows, given all the `cosines` `(B, N, N)`."""
        rows = (~chosen).byte().argsort(dim=1, stable=True)[:, : max(1, int(chosen.sum(dim=1).max()))]
        present = chosen.gather(1, rows).float()[:, None]
        with_all = take_rows(cosines, rows) * present.mT
        gram = take_columns(with_all, rows) * present
        gram.diagonal(dim1=1, dim2=2).add_(RIDGE)
        return cls(rows, present, with_all, torch.cholesky_inverse(torch.linalg.cholesky(gram)))

    def coefficients(self, outputs: Tensor) -> Tensor:
        """Solve for `outputs` `(B, K, N)`, of which only the chosen rows count. Return shape `(B, K, m)`."""
        return (take_columns(outputs, self.rows) * self.present) @ self.precision

    def held_out(self, outputs: Tensor) -> Tensor:
        """Predict `outputs` `(B, K, N)`, each chosen row from the others alone."""
        coefficients = self.coefficients(outputs)
        own_share = (1 / self.precision.diagonal(dim1=1, dim2=2) - RIDGE)[:, None]
        own_rows = self.rows[:, None].expand_as(coefficients)
        return (coefficients @ self.cosines).scatter_add_(2, own_rows, -coefficients * own_share)


class Evidence:
    """The parts of a `BatchState` that the belief and the scores are computed from.

    Where a tensor has K + 1 classes, the last is junk.

    Attributes:
        state: The state.
        rows: What each row counts for: 1, less if it has near copies, and 0 if it is padding, shape `(B, 1, N)`.
        n_rows: Their sum, shape `(B, 1, 1)`.
        n_classes: How many classes exist, shape `(B, 1, 1)`.
        concentration: The root mean square of the cosines, shape `(B, 1, 1)`.
        classes: 1 where a class exists, shape `(B, K, 1)`.
        answers: The one-hot answers, shape `(B, K + 1, N)`.
        counts: The labels of each class, shape `(B, K, 1)`.
        zero_shot: Zero-shot probabilities, shape `(B, K, N)`.
        debiased: The same after taking away each name's mean over the pool.
        probabilities: The learner's, with the answer in a row that has one.
        sharp: Each row's weights on its few nearest neighbours, shape `(B, N, N)`.
        wide: The same on many neighbours.
        hat: The `hat_matrix` without its diagonal, so that no row confirms itself, shape `(B, N, N)`.
        leverage: That diagonal, shape `(B, 1, N)`.
        asked: The regression on every row that has an answer.
        nearest: The cosine with the nearest other row that has each answer, at least 0, shape `(B, K + 1, N)`.
        votes: Scores of each row's class from twelve sources, shape `(B, K, 12, N)`.
        of_rows: Signs that a row is junk, shape `(B, 13, N)`.
        of_classes: How far a class's name and labels can be trusted, shape `(B, K, 6)`.
        of_task: The same for the whole task, and how far it has come, shape `(B, 8)`.
    """

    def __init__(self, state: BatchState) -> None:
        self.state, n_classes = state, state.class_mask.shape[1]
        copies = count_copies(state)
        self.rows = rows = (state.row_mask / copies)[:, None]
        self.classes = classes = state.class_mask.float()[:, :, None]
        self.n_rows, self.n_classes = rows.sum(2, keepdim=True), classes.sum(1, keepdim=True)
        labels, junk = one_hot_columns(state.answers, n_classes), (state.answers == JUNK).float()[:, None]
        self.answers, self.counts = torch.cat([labels, junk], dim=1), labels.sum(2, keepdim=True)
        text = state.text_cosines.mT.contiguous()
        self.zero_shot = self.softmax(TEXT_SCALE * text)
        self.debiased = self.softmax(TEXT_SCALE * (text - mean_over(text, rows)))
        self.probabilities = labels + state.probabilities.mT.clamp(min=1e-12)

        self.concentration = torch.linalg.matrix_norm(state.cosines, keepdim=True) / rows.sign().sum(2, keepdim=True)
        logits = state.cosines.clamp(max=_CLOSEST).masked_fill_(~state.row_mask[:, None], -1)
        logits.diagonal(dim1=1, dim2=2).fill_(-1)
        self._closest, discount = logits.amax(dim=2)[:, None], -copies.log()[:, None]
        self.sharp = discount.add(logits, alpha=_SHARP).softmax(dim=2)
        self.wide = torch.add(discount, logits, alpha=_WIDE, out=logits).softmax(dim=2)

        self.hat = hat_matrix(state)
        self.leverage = self.hat.diagonal(dim1=1, dim2=2).clamp(0, 0.99)[:, None]
        self.hat.diagonal(dim1=1, dim2=2).zero_()

        self.asked = asked = Regression.on(state.cosines, state.answers != UNASKED)
        predicted, self.nearest = asked.held_out(self.answers), self._nearest(asked)
        spread = once = self.answers @ self.sharp.mT
        for _ in range(2):
            spread = 0.3 * once + 0.7 * spread @ self.sharp.mT
        spread = spread / (
            spread.sum(1, keepdim=True) + 0.1 * self.answers.sum((1, 2), keepdim=True) / self.n_rows + 1e-6
        )

        # What each class's labels were called by zero-shot corrects names that mislead.
        confusion = labels @ self.debiased.mT + 0.5 * torch.eye(n_classes, device=rows.device)
        renamed = (confusion / confusion.sum(1, keepdim=True)) @ self.debiased
        is_open = state.candidates.float()[:, None]
        votes = [soft_log(self.zero_shot, 1e-5), soft_log(self.debiased, 1e-5), self.debiased, soft_log(renamed)]
        votes += [soft_log(self.probabilities, 1e-5) * is_open, labels, soft_log(spread[:, :-1], 0.02), spread[:, :-1]]
        votes += [3 * predicted[:, :-1], 2 * self.nearest[:, :-1], *self._whitened_votes(text)]
        self.votes = torch.stack(votes, dim=2)
        self.of_rows = self._describe_rows(text, predicted, spread)
        self.of_classes, self.of_task = self._describe_labels(text, predicted)

    def softmax(self, logits: Tensor) -> Tensor:
        """Turn logits `(B, K, N)` into probabilities of the classes that exist. None is denormal, as those are slow."""
        logits = logits + RULED_OUT * (1 - self.classes)
        return (logits - logits.detach().amax(1, keepdim=True)).clamp(min=-25).softmax(dim=1)

    def prior(self, regression: Regression, labels: Tensor, expected: Tensor) -> Tensor:
        """Estimate the weight `(B, 1, 1)` that a learner gives zero-shot once it has `expected` `(B, 1, 1)` labels."""
        guesses = (self.zero_shot - 1 / self.n_classes) * self.classes
        weighted = regression.coefficients(guesses)
        agreement, size = (
            (weighted * take_columns(other, regression.rows)).sum((1, 2), keepdim=True) + PRIOR_PRECISION
            for other in (labels, guesses)
        )
        return (agreement / size).clamp(0, 0.8) / (1 + expected / self.n_classes / HALVED_AT)

    def _whitened_votes(self, text: Tensor) -> list[Tensor]:
        """Score the rows by the names, and by each class's labels, in the whitened pool."""
        names, labels = (
            (text - mean_over(text, self.rows)) * self.rows.sign(),
            self.answers[:, :-1] / (self.counts + 0.5),
        )
        names, labels = ((each - mean_over(each, self.classes, 1)) * self.classes for each in (names, labels))
        votes = [names * (1 - self.leverage) - names @ self.hat, labels @ self.hat]
        sizes = (mean_over(mean_over(vote.square(), self.rows), self.classes, 1) + 1e-9 for vote in votes)
        return [vote / size.sqrt() for vote, size in zip(votes, sizes, strict=True)]

    def _nearest(self, asked: Regression) -> Tensor:
        others = asked.cosines.scatter(2, asked.rows[:, :, None], 0.0)
        answers = self.state.answers.gather(1, asked.rows) % self.answers.shape[1]  # junk goes last
        nearest = torch.zeros_like(self.answers)
        return nearest.scatter_reduce_(1, answers[:, :, None].expand_as(others), others, "amax")

    def _describe_rows(self, text: Tensor, predicted: Tensor, spread: Tensor) -> Tensor:
        best = (text - (1 - self.classes)).amax(1, keepdim=True)
        fits = torch.cat([best, best - mean_over(text, self.classes, 1)], dim=1)
        fits = fits - mean_over(fits, self.rows)
        fits = fits / (mean_over(fits.square(), self.rows) + 1e-8).sqrt()
        junk = [self.answers[:, -1:], 2 * predicted[:, -1:], spread[:, -1:], 2 * self.nearest[:, -1:]]
        real = [2 * predicted[:, :-1].amax(1, keepdim=True), 2 * self.nearest[:, :-1].amax(1, keepdim=True)]
        # Whether junk fits the names worse, or lies further from the rest, differs between pools. The answers tell.
        is_asked, is_junk = self.answers.sum(1, keepdim=True), self.answers[:, -1:]
        traits = torch.cat([fits, 8 * (self._closest - mean_over(self._closest, self.rows))], dim=1)
        surprises = is_asked * (is_junk - mean_over(is_junk, is_asked))
        slopes = 6 * (surprises * traits).sum(2, keepdim=True) / (is_asked.sum(2, keepdim=True) + 10)
        return torch.cat([fits, fits[:, :1] @ self.sharp.mT, *junk, *real, 2 * self._closest, slopes * traits], dim=1)

    def _describe_labels(self, text: Tensor, predicted: Tensor) -> tuple[Tensor, Tensor]:
        labels, counts = self.answers[:, :-1], self.counts
        total, junk = counts.sum(1, keepdim=True), self.answers[:, -1:].sum(2, keepdim=True)
        named = (labels * (self.debiased - 0.6)).sum(2, keepdim=True)
        confirmed = (labels * (self.softmax(10 * predicted[:, :-1]) - 0.5)).sum(2, keepdim=True)
        claimed = (labels.sum(1, keepdim=True) * self.debiased).sum(2, keepdim=True)
        of_classes = [counts.log1p(), (counts == 0).float(), 2 * named / (counts + 1), 2 * confirmed / (counts + 1)]
        of_classes += [
            ((claimed + 0.5) / (counts + 0.5)).log(),
            soft_log(self.n_classes * mean_over(self.zero_shot, self.rows), 0.05),
        ]
        sureness = mean_over(self.debiased.amax(1, keepdim=True), self.rows)
        of_task = [(total / self.n_classes).log1p(), (total + junk == 0).float(), 3 * junk / (total + junk + 3)]
        of_task += [(junk > 0).float(), *(3 * each.sum(1, keepdim=True) / (total + 3) for each in (named, confirmed))]
        of_task += [4 * (sureness - 0.7), (self.n_rows / self.n_classes / 30).log().clamp(-1, 1.4)]
        return torch.cat(of_classes, dim=2), torch.cat(of_task, dim=2)[:, 0]
