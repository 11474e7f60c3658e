"""The files that a project is taken away in."""

import io
import itertools
from collections.abc import Iterable, Mapping
from pathlib import Path

from apl_gym.data.names import shown
from apl_gym.data.places import write_whole
from apl_gym.data.spreadsheets import write_table
from apl_gym.errors import InputError
from apl_gym.exported import MODEL_NAME, Classifier, Prediction

PREDICTION_HEADER = ("path", "prediction", "confidence")


def prediction_row(prediction: Prediction) -> tuple[str, str, float]:
    return shown(prediction.path or ""), prediction.label, round(prediction.confidence, 4)


def table_content(header: Iterable[str], rows: Iterable[Iterable[object]]) -> bytes:
    """With the mark by which Excel knows UTF-8."""
    text = io.StringIO()
    write_table(text, header, rows)
    return text.getvalue().encode("utf-8-sig")


def write_labels(folder: Path, labels: Mapping[str, str]) -> list[Path]:
    """The file, and the earlier one if that differed: it may hold someone's edits, so it is moved aside."""
    file, earlier = folder / "labels.csv", []
    content = table_content(("path", "label"), ((shown(name), label) for name, label in labels.items()))
    try:
        if file.is_file() and file.read_bytes() != content:
            names = (folder / f"labels-{number}.csv" for number in itertools.count(1))
            earlier.append(file.rename(next(name for name in names if not name.exists())))
    except OSError as error:
        raise InputError(f"Cannot write {file}: {error.strerror}.") from None
    write_whole(file, content)
    return [file, *earlier]


def write_model(
    folder: Path, classifier: Classifier, predictions: Iterable[Prediction], labels: Mapping[str, str]
) -> list[Path]:
    table, model = folder / "predictions.csv", folder / MODEL_NAME
    rows = ((*prediction_row(each), labels.get(each.path or "", "")) for each in predictions)
    write_whole(table, table_content((*PREDICTION_HEADER, "label"), rows))
    classifier.save(model)
    return [table, model]
