"""The questions that were put, with the guesses that were made then."""

import json
from collections.abc import Iterable, Mapping

from apl_gym.labelling.class_table import ClassTable
from apl_gym.labelling.database import Database

Guesses = tuple[tuple[str, float], ...]

_LABEL = "(SELECT label FROM standing WHERE standing.image = questions.image)"
_PRESENT = "image IN present"


class Batches:
    def __init__(self, database: Database, classes: ClassTable) -> None:
        self._db, self._classes = database, classes

    def count(self) -> int:
        return self._db.value("SELECT coalesce(max(batch), 0) FROM questions")

    def open_number(self) -> int | None:
        """The earliest batch that lacks an answer, so that undo leads back through the batches."""
        return self._db.value(f"SELECT min(batch) FROM questions WHERE +{_PRESENT} AND {_LABEL} IS NULL")

    def questions(self, number: int | None) -> list[tuple[str, Guesses, str | None]]:
        """Each image of a batch, its guesses among the classes of today, and its answer."""
        with self._db.transaction(write=False):
            names = self._classes.names()
            rows = self._db.rows(
                f"SELECT image, guesses, {_LABEL} FROM questions WHERE batch = ? AND +{_PRESENT} ORDER BY id", number
            )
        return [(image, _among(json.loads(guesses), names), label) for image, guesses, label in rows]

    def pose(self, guesses: Mapping[str, Guesses]) -> None:
        """Begin a batch, unless one was opened while this one was being chosen."""
        with self._db.transaction():
            if self.open_number() is not None:
                return
            number, names = self.count() + 1, set(self._classes.names())
            for image, best in guesses.items():
                if best[0][0] in names and not self._db.rows("SELECT 1 FROM standing WHERE image = ?", image):
                    self._db.rows(
                        "INSERT OR REPLACE INTO questions VALUES (NULL, ?, ?, ?, ?)",
                        *(image, number, self._classes.number(best[0][0]), json.dumps(best)),
                    )

    def withdraw(self) -> None:
        """Drop the questions that never had an answer, since their guesses are out of date."""
        self._db.rows("DELETE FROM questions WHERE image NOT IN (SELECT image FROM answers)")


def _among(guesses: Iterable[tuple[str, float]], names: tuple[str, ...]) -> Guesses:
    return tuple((name, share) for name, share in guesses if name in names) or ((names[0], 0.0),)
