"""A project's answers. An image has at most one that stands."""

import uuid

from apl_gym.labelling.class_table import ClassTable
from apl_gym.labelling.database import Database
from apl_gym.labelling.records import NO_CLASS, NONE_OF_THESE, SKIPPED, Answer, Progress

_ANSWERS = "SELECT request, image, label, source FROM standing"


class Answers:
    def __init__(self, database: Database, classes: ClassTable) -> None:
        self._db, self._classes = database, classes

    def standing(self) -> list[Answer]:
        """In the order given."""
        return [Answer(*row) for row in self._db.rows(f"{_ANSWERS} ORDER BY id")]

    def label_of(self, image: str) -> str | None:
        return self._db.value("SELECT label FROM standing WHERE image = ?", image)

    def has(self, request: str) -> bool:
        return bool(self._db.rows("SELECT 1 FROM answers WHERE request = ?", request))

    def add(self, image: str, file: str, label: str, source: str, request: str | None = None) -> None:
        """`file` is only for whoever reads the database. `request` becomes the answer's id."""
        with self._db.transaction():
            number = self._classes.number(label)
            earlier = self._db.value("SELECT id FROM answers WHERE image = ? AND status = 'standing'", image)
            self._db.rows("UPDATE answers SET status = 'replaced' WHERE id = ?", earlier)
            self._db.rows(
                "INSERT INTO answers (request, image, file, class, source, replaces) VALUES (?, ?, ?, ?, ?, ?)",
                *(request or uuid.uuid4().hex, image, file, number, source, earlier),
            )

    def last(self) -> Answer | None:
        """The one that undo would take back. Undo stops at an import."""
        rows = self._db.rows(f"{_ANSWERS} ORDER BY id DESC LIMIT 1")
        return Answer(*rows[0]) if rows and rows[0][-1] != "import" else None

    def undo(self, request: str) -> None:
        """The answer that it replaced stands again. Doing it twice changes nothing more."""
        with self._db.transaction():
            for number, earlier in self._db.rows("SELECT id, replaces FROM standing WHERE request = ?", request):
                self._db.rows("UPDATE answers SET status = 'undone' WHERE id = ?", number)
                self._db.rows("UPDATE answers SET status = 'standing' WHERE id = ?", earlier)

    def unskip(self) -> None:
        with self._db.transaction():
            skipped = "(SELECT {} FROM standing WHERE label = ?)"
            self._db.rows(f"DELETE FROM questions WHERE image IN {skipped.format('image')}", SKIPPED)
            self._db.rows(f"UPDATE answers SET status = 'undone' WHERE id IN {skipped.format('id')}", SKIPPED)

    def absent(self) -> int:
        """Answers whose images have left the folder."""
        return self._db.value("SELECT count(*) FROM answers WHERE status = 'standing' AND image NOT IN present")

    def progress(self, images: int) -> Progress:
        with self._db.transaction(write=False):
            names = self._classes.names()
            counts = dict(self._db.rows("SELECT label, count(*) FROM standing GROUP BY class"))
            [(guessed, right)] = self._db.rows(
                "SELECT count(*), total(guess = class) FROM questions CROSS JOIN standing USING (image) "
                "WHERE source != 'import' AND label NOT IN (?, ?)",
                *NO_CLASS,
            )
        return Progress(
            images=images,
            counts={name: counts.get(name, 0) for name in names},
            none_of_these=counts.get(NONE_OF_THESE, 0),
            skipped=counts.get(SKIPPED, 0),
            guessed=guessed,
            guessed_right=int(right),
        )
