"""What an agent may see of many tasks at once, as padded tensors."""

from dataclasses import dataclass

from torch import Tensor

UNASKED = -2
"""In `BatchState.answers`, a row that has not been asked about. Junk is −1, and classes count from 0."""


@dataclass(frozen=True, kw_only=True, eq=False)
class BatchState:
    """The states of B tasks, padded to N rows and K classes. It holds no label that was not paid for.

    Rows keep their place when they are labelled. Padding is 0 in every float tensor. Treat the tensors as read-only,
    and as valid until the environment's next step.

    Attributes:
        cosines: Between the pool's embeddings, after centring them on the pool's mean, shape `(B, N, N)`.
        text_cosines: Between the plain embeddings and the class embeddings, shape `(B, N, K)`.
        probabilities: The current classifier's, shape `(B, N, K)`. They are 0 in a row that has been asked about.
        answers: The oracle's class, −1 for junk, or `UNASKED`, shape `(B, N)`. Padding is `UNASKED`.
        row_mask: Which rows exist, shape `(B, N)`.
        class_mask: Which classes exist, shape `(B, K)`.
        query_size: How many rows to pick now, shape `(B,)`.
    """

    cosines: Tensor
    text_cosines: Tensor
    probabilities: Tensor
    answers: Tensor
    row_mask: Tensor
    class_mask: Tensor
    query_size: Tensor

    @property
    def candidates(self) -> Tensor:
        """Which rows may be picked, shape `(B, N)`."""
        return self.row_mask & (self.answers == UNASKED)
