"""What a labelling project hands out."""

from dataclasses import dataclass
from pathlib import Path

NONE_OF_THESE = "(none of these)"
SKIPPED = "(skipped)"
NO_CLASS = (NONE_OF_THESE, SKIPPED)


@dataclass(frozen=True)
class Answer:
    id: str
    image: str
    label: str  # a class, `NONE_OF_THESE` or `SKIPPED`
    source: str  # "answer", "review" or "import"


@dataclass(frozen=True, kw_only=True)
class Question:
    """An image to look at."""

    id: str  # follows the content, so it outlasts a new name
    name: str
    path: Path | None
    guesses: tuple[tuple[str, float], ...]  # classes with their probabilities, the likeliest first
    label: str | None = None  # the answer that it has now

    @property
    def guess(self) -> str:
        return self.guesses[0][0]

    @property
    def confidence(self) -> float:
        return self.guesses[0][1]


@dataclass(frozen=True, kw_only=True)
class Progress:
    """Copies of an image count once, and images that have left the folder not at all."""

    images: int
    counts: dict[str, int]  # labels by class
    none_of_these: int
    skipped: int
    guessed: int  # labelled images for which a guess was on record before the answer
    guessed_right: int

    @property
    def labelled(self) -> int:
        return sum(self.counts.values())

    @property
    def left(self) -> int:
        return self.images - self.labelled - self.none_of_these - self.skipped
