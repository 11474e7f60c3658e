"""A project's classes. One that has labels stays, whatever the list says."""

from collections.abc import Sequence

from apl_gym.data.names import folded
from apl_gym.errors import InputError, unknown_name
from apl_gym.labelling.database import Database
from apl_gym.labelling.records import NO_CLASS

_HAS_LABELS = "EXISTS (SELECT 1 FROM answers WHERE class = classes.id AND status = 'standing')"
_IN_USE = f"(origin != 'dropped' OR {_HAS_LABELS})"


class ClassTable:
    def __init__(self, database: Database) -> None:
        self._db = database

    def names(self) -> tuple[str, ...]:
        rows = self._db.rows(f"SELECT name FROM classes WHERE origin != 'reserved' AND {_IN_USE} ORDER BY id")
        return tuple(name for (name,) in rows)

    def number(self, label: object) -> int:
        """The id of a class, or of one of the answers that name none."""
        typed = folded(label) if isinstance(label, str) else ""
        is_text = typed.encode(errors="ignore").decode() == typed
        if is_text and (number := self._db.value(f"SELECT id FROM classes WHERE folded = ? AND {_IN_USE}", typed)):
            return number
        names = self.names()
        raise unknown_name("class", str(label), names) if len(names) <= 30 else InputError(f"Unknown class {label!r}.")

    def relist(self, names: Sequence[str]) -> list[str]:
        """Make these the listed classes. Gives those that are not listed any more, but stay for their labels."""
        with self._db.transaction():
            self._db.rows("UPDATE classes SET origin = 'dropped' WHERE origin = 'listed'")
            for name in names:
                self._put(name, "listed")
            rows = self._db.rows(f"SELECT name FROM classes WHERE origin = 'dropped' AND {_HAS_LABELS}")
        return [name for (name,) in rows]

    def add(self, name: str) -> None:
        with self._db.transaction():
            if folded(name) not in map(folded, self.names()):
                self._put(name, "added")

    def remove(self, name: str) -> bool:
        """Whether there was such a class."""
        with self._db.transaction():
            if folded(name) not in map(folded, names := self.names()):
                return False
            if self._db.value(f"SELECT {_HAS_LABELS} FROM classes WHERE folded = ?", folded(name)):
                raise InputError(f"The class {name!r} has labels, so it stays. Give those images another class first.")
            if len(names) <= 2:
                raise InputError("At least two classes are needed. Add another first.")
            self._db.rows("UPDATE classes SET origin = 'dropped' WHERE folded = ?", folded(name))
        return True

    def _put(self, name: str, origin: str) -> None:
        if folded(name) in NO_CLASS:
            raise InputError(f"{name!r} is an answer of its own, and cannot be a class.")
        self._db.rows(
            "INSERT INTO classes VALUES (NULL, ?, ?, ?) "
            "ON CONFLICT (folded) DO UPDATE SET name = excluded.name, origin = excluded.origin",
            *(folded(name), name, origin),
        )
