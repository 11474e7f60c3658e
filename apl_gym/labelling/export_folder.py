"""An export's folder, in which nothing is overwritten that this project could not write again."""

import hashlib
from collections.abc import Iterable, Mapping
from pathlib import Path

from apl_gym.labelling.import_export import PREDICTION_HEADER, prediction_row, table_content
from apl_gym.labelling.store import Database
from apl_gym.learners.classifier import MODEL_NAME, Classifier, Prediction
from apl_gym.utils.files import atomic_write, set_aside
from apl_gym.utils.text import shown


class ExportFolder:
    """Writes an export's three files. The store has the digests of the predictions and classifiers that it wrote.

    Args:
        folder: Where to write.
        database: The project's store.
        settings_key: A digest of the learner and its settings. Files made with others are kept, like a copied store's.

    Attributes:
        files: The files that were written so far, with the earlier ones' new paths after the first.
    """

    def __init__(self, folder: Path, database: Database, settings_key: str) -> None:
        self._db, self._maker = database, f"{database.file} {settings_key}"
        self._labels, self._predictions, self._classifier = (
            folder / name for name in ("labels.csv", "predictions.csv", MODEL_NAME)
        )
        self.files: list[Path] = []

    def begin(self, labels: Mapping[str, str]) -> None:
        """Write labels.csv, after renaming earlier labels that differ, and files that are edited or not the project's.

        They are renamed together, so an export that fails later leaves no other project's classifier by these labels.
        """
        content = table_content(("path", "label"), ((shown(name), label) for name, label in labels.items()))
        own = self._own() | {str(self._labels): hashlib.sha256(content).hexdigest()}
        files = (self._labels, self._predictions, self._classifier)
        earlier = set_aside(*(file for file in files if _digest(file) != own.get(str(file), "")))
        atomic_write(self._labels, content)
        self.files += [self._labels, *earlier]

    def write_predictions(self, predictions: Iterable[Prediction], labels: Mapping[str, str]) -> None:
        """Write predictions.csv, with each image's answer beside its prediction."""
        rows = ((*prediction_row(each), labels.get(each.path or "", "")) for each in predictions)
        atomic_write(self._predictions, table_content((*PREDICTION_HEADER, "label"), rows))
        self._record(self._predictions)

    def write_classifier(self, classifier: Classifier) -> None:
        """Write classifier.safetensors."""
        classifier.save(self._classifier)
        self._record(self._classifier)

    def _own(self) -> dict[str, str]:
        return (self._db.fact("exported") or {}).get(self._maker, {})

    def _record(self, file: Path) -> None:
        self.files.append(file)
        if self._db.is_writable:
            with self._db.transaction():
                self._db.set_fact("exported", {self._maker: self._own() | {str(file): _digest(file)}})


def _digest(file: Path) -> str | None:
    try:
        return hashlib.sha256(file.read_bytes()).hexdigest()
    except OSError:
        return None
