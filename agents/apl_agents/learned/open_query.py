"""A query that is being picked one row at a time, and the features of each candidate given the picks so far.

The meaning of no feature depends on K, D or N. Those that predict a gain take the belief for the truth, and a ridge
regression for the learner: they say how much nearer to the belief each label would bring that regression.
"""

import torch
from torch import Tensor

from apl_agents.learned.belief import Belief, centre_cosines
from apl_agents.learned.evidence import RIDGE, Evidence, Regression, mean_over, soft_log, take_columns, take_rows

_SIGNED_GAINS = ("slope", "bend", "correction", "unsettling", "own_slope")
_GAINS = (
    *("information", "variance", "variance_doubt", "variance_unknown"),
    *("herding", "coverage", "coverage_doubt", "coverage_errors", "coverage_unknown", "coverage_few_labels"),
)
FEATURES = (
    # Of the row. No pick changes these.
    *("real", "doubt", "log_doubt", "log_belief_doubt", "popularity", "density", "text_fit", "near_junk", "closeness"),
    *("confidence", "learner_agreement", "zero_shot_agreement", "neighbour_agreement", "centrality", "near_label"),
    *("class_size", "uniqueness", "leverage", "influence"),
    # Of the task.
    *("shots", "is_first_round", "names_trust", "labels_trust", "pool_per_class", "real_share", "unevenness"),
    *("mean_confidence", "concentration", "purity"),
    # Given the picks so far: each gain over its usual size, and the logarithm of its share of the largest.
    *_SIGNED_GAINS,
    *_GAINS,
    *(f"log_{name}" for name in _GAINS),
    *("fit_agreement", "fit_doubt", "fit_variance", "covered", "fit_error"),
    *("class_recall", "class_claims", "class_surplus", "class_unlabelled", "class_in_query"),
    *("mean_recall", "picks_left", *(f"size_of_{name}" for name in _SIGNED_GAINS)),
)
"""The names of a candidate's features, in order."""

_SCALE = 8.0  # turns the regression's scores into logits; softer than the learner's, for the gains' expansion to hold
_STEEPNESS = 2 / 0.6  # of herding's kernel
_SAME = 0.9999  # the cosine from which two rows are one image


class OpenQuery:
    """The picks of a round so far, for B tasks.

    Attributes:
        evidence: The round's evidence.
        free: The rows that may still be picked, shape `(B, N)`.
        repeats: The rows that are the same image as one that is asked about or picked, shape `(B, N)`.
        wanted: How many picks each task still needs, shape `(B,)`.
    """

    def __init__(self, evidence: Evidence, belief: Belief) -> None:
        self.evidence, state = evidence, evidence.state
        self.free, self.wanted = state.candidates, state.query_size
        self.repeats = evidence.nearest.amax(dim=1) > _SAME
        self._classes, self._real = belief.classes, (-belief.junk_logit).sigmoid().clamp(min=1e-4)
        self._members = self._classes * self._real * evidence.rows
        self._sizes = self._members.sum(2, keepdim=True) + 1
        self._balanced = self._members / self._sizes  # each class counts alike
        self._worth = self._balanced.sum(1, keepdim=True)
        self._unknown = self._worth * (1.01 - self._classes.square().sum(1, keepdim=True))
        self._in_query = torch.zeros_like(evidence.counts)
        is_first_round = evidence.of_task[:, 1, None, None]
        self._doubt = doubt_of(evidence.probabilities).maximum(is_first_round)

        labels = evidence.answers[:, :-1]
        fit = Regression.on(state.cosines, state.answers >= 0)
        expected = evidence.counts.sum(1, keepdim=True) + state.query_size[:, None, None]
        guess = evidence.prior(fit, labels, expected) * evidence.zero_shot
        self._mean = guess + fit.coefficients(labels - guess) @ fit.cosines
        self._covariance = state.cosines.baddbmm(fit.cosines.mT, fit.precision @ fit.cosines, alpha=-1)
        self._columns: list[Tensor] = []  # the covariance is still to lose their outer products

        self._similarity = (state.cosines - 1).mul_(_STEEPNESS).exp_()
        # A label covers its surroundings only as far as it is believed.
        believed = (labels * self._classes).sum(1, keepdim=True).sqrt() + evidence.answers[:, -1:]
        asked = evidence.asked.rows
        covers = take_rows(self._similarity, asked) * take_columns(believed, asked).mT
        self._covered = covers.amax(1, keepdim=True).maximum(evidence.answers.sum(1, keepdim=True))
        self._scratch = torch.empty_like(self._similarity)
        self._fixed = self._fixed_features()

    def features(self) -> Tensor:
        """Describe every row, shape `(B, N, len(FEATURES))`. Only the `free` rows' features mean anything."""
        if self._columns:
            columns, self._columns = torch.cat(self._columns, dim=1), []
            self._covariance.baddbmm_(columns.mT, columns, alpha=-1)
        evidence, classes, free = self.evidence, self._classes, self.free.float()[:, None]
        predicted = evidence.softmax(_SCALE * self._mean)
        right = (classes * predicted).sum(1, keepdim=True)
        variance = self._covariance.diagonal(dim1=1, dim2=2)[:, None].clamp(min=0)
        errors = classes - self._mean
        errors = (errors - mean_over(errors, evidence.classes, 1)) * evidence.classes
        counts = evidence.counts + self._in_query

        gains = torch.cat([self._fit_gains(predicted, errors, variance), self._coverage_gains(right, counts)], dim=1)
        gains *= self._real
        sizes, positive = mean_over(gains.square(), free).sqrt() + 1e-9, gains[:, len(_SIGNED_GAINS) :]
        shares = (positive / ((positive * free).amax(2, keepdim=True) + 1e-12)).clamp(max=1)

        recall = (self._balanced * predicted).sum(2, keepdim=True)
        claims = (self._worth * predicted).sum(2, keepdim=True)
        surplus = ((counts + 0.5) / (mean_over(counts, evidence.classes, 1) + 0.5)).log()
        unlabelled = (-2 * counts.clamp(max=10)).exp()
        of_classes = [2 * recall, (claims + 0.1).log(), surplus, 2 * unlabelled, self._in_query.log1p()]
        of_rows = [right, doubt_of(predicted), variance, self._covered, errors.square().sum(1, keepdim=True).sqrt()]
        picks_left = (self.wanted[:, None, None] / evidence.n_classes).clamp(max=1.2)
        usual = (sizes[:, : len(_SIGNED_GAINS)].log().clamp(min=-11) + 6) / 2
        of_task = torch.cat([2 * mean_over(recall, evidence.classes, 1), picks_left, usual], dim=1)
        parts = [self._fixed, (gains / sizes).clamp(-6, 6), (shares + 0.02).log() + 1, 2 * torch.cat(of_rows, dim=1)]
        parts += [torch.cat(of_classes, dim=2).mT @ classes, of_task.expand(-1, -1, free.shape[2])]
        return torch.cat(parts, dim=1).mT

    def add(self, picks: Tensor) -> Tensor:
        """Add a row to each query, as if its answer were the belief.

        Args:
            picks: A free row of each task, or −1 for none, shape `(B,)`.

        Returns:
            How much each row resembles the pick, in class or in looks, from 0 to 1, shape `(B, N)`.
        """
        rows, is_pick = picks.clamp(min=0)[:, None], picks >= 0
        real = take_columns(self._real, rows) * is_pick[:, None, None]
        classes, column = take_columns(self._classes, rows), take_rows(self._covariance, rows)
        if self._columns:
            pending = torch.cat(self._columns, dim=1)
            column = column - take_columns(pending, rows).mT @ pending
        precision = real / (take_columns(column, rows).clamp(min=0) + RIDGE)
        self._mean = self._mean + (classes - take_columns(self._mean, rows)) * (precision * column)
        self._columns.append(precision.sqrt() * column)
        similarity = take_rows(self._similarity, rows) * is_pick[:, None, None]
        self._covered = self._covered.maximum(similarity)
        self._in_query = self._in_query + classes * real
        self.free = self.free & (torch.arange(self.free.shape[1], device=picks.device) != picks[:, None])
        self.repeats = self.repeats | (similarity[:, 0] > _SAME**_STEEPNESS)
        self.wanted = self.wanted - is_pick.long()
        return similarity.maximum(classes.mT @ self._classes)[:, 0]

    def _fit_gains(self, predicted: Tensor, errors: Tensor, variance: Tensor) -> Tensor:
        """Predict what each label does for the regression: the signed gains, and the first four of the others.

        Row i's label moves row j's scores by covarianceᵢⱼ / (varianceᵢ + λ) times row i's errors. So a gain that is
        expanded to second order in that move is two matrix products.
        """
        n_classes, noise = errors.shape[1], variance + RIDGE
        # The first and second derivatives of the expected balanced accuracy by each row's logits.
        slope = predicted * (self._balanced - (self._balanced * predicted).sum(1, keepdim=True))
        bend, unsettled = slope * (1 - 2 * predicted), self._worth * predicted * (1 - predicted)
        worths = [self._worth, unsettled.sum(1, keepdim=True), self._unknown]
        linear = torch.cat([slope, self._worth * errors], dim=1) @ self._covariance / noise
        squares = torch.mul(self._covariance, self._covariance, out=self._scratch)
        quadratic = torch.cat([bend, unsettled, *worths], dim=1) @ squares / noise.square()
        slopes, corrections = linear.split(n_classes, dim=1)
        bends, unsettles, spreads = quadratic.split([n_classes, n_classes, len(worths)], dim=1)
        squared_errors, uncertainty = errors.square(), self._classes * (1 - self._classes)

        def total(left: Tensor, right: Tensor) -> Tensor:
            return (left * right).sum(1, keepdim=True)

        correction = 2 * total(corrections, errors) - squared_errors.sum(1, keepdim=True) * spreads[:, :1]
        gains = [total(slopes, errors), total(bends, squared_errors), correction, total(unsettles, squared_errors)]
        return torch.cat([*gains, total(slopes, self._classes), total(unsettles, uncertainty), spreads * noise], dim=1)

    def _coverage_gains(self, right: Tensor, counts: Tensor) -> Tensor:
        """Compute herding's gain under six ways of valuing the rows that get covered, shape `(B, 6, N)`."""
        few_labels = (self._sizes.rsqrt() / (counts + 0.5)).mT @ self._members * self._doubt.sqrt()
        worths = [self.evidence.state.row_mask[:, None] * self._doubt, self._worth, self._worth * self._doubt]
        worths += [self._worth * (1 - right).clamp(min=0), self._unknown, few_labels]
        uncovered = torch.sub(self._similarity, self._covered.mT, out=self._scratch).clamp_(min=0)
        return torch.cat(worths, dim=1) @ uncovered

    def _fixed_features(self) -> Tensor:
        """Compute the features that no pick changes."""
        evidence, classes, members, rows = self.evidence, self._classes, self._members, self.evidence.rows
        shares, real = (self._sizes / mean_over(self._sizes, evidence.classes, 1)).log(), self._real * rows
        by_class = [classes, evidence.probabilities, evidence.zero_shot, classes * self._real @ evidence.sharp.mT]
        by_class += [centre_cosines(members, evidence), evidence.nearest[:, :-1], shares / 2]
        expected = [2 * (classes * each).sum(1, keepdim=True) for each in by_class]
        popularity = torch.cat([rows @ evidence.sharp, rows @ evidence.wide], dim=1) / rows.clamp(min=1e-3)
        of_rows = [2 * self._real, 2 * self._doubt, soft_log(self._doubt), soft_log(doubt_of(classes))]
        of_rows += [(popularity + 0.1).log(), *(evidence.of_rows[:, sign, None] for sign in (0, 6, 9)), *expected, rows]
        # How much of what is unknown a row bears on in the whitened pool, where the belief learns from it.
        influence = self._unknown @ torch.mul(evidence.hat, evidence.hat, out=self._scratch) + 1e-12
        leverage = evidence.leverage + 1e-3
        of_rows += [(each / mean_over(each, rows)).log().clamp(-3, 3) for each in (leverage, influence / leverage)]
        of_task = [evidence.of_task[:, sign, None, None] for sign in (0, 1, 4, 5, 7)]
        of_task += [2 * mean_over(self._real, rows), mean_over(shares.abs(), evidence.classes, 1)]
        of_task += [mean_over(expected[0], real), 5 * evidence.concentration, mean_over(expected[3], real)]
        return torch.cat([*of_rows, torch.cat(of_task, dim=1).expand(-1, -1, rows.shape[2])], dim=1)


def doubt_of(probabilities: Tensor) -> Tensor:
    """Compute 1 minus the margin between the two likeliest classes of `(B, K, N)`, shape `(B, 1, N)`."""
    best = probabilities.amax(1, keepdim=True)
    is_best = (probabilities == best).float()
    is_tied = is_best.sum(1, keepdim=True) > 1
    second = (probabilities * (1 - is_best)).amax(1, keepdim=True).maximum(best * is_tied)
    return (1 - best + second).clamp(1e-6, 1)
