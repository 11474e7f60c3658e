"""TensorBoard logs of finished runs. They are made from the records, so a run can be logged at any later time."""

import io
import re
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter

from apl_bench.results.records import LOSSES, MEASURES, Cell, Record, write_file

LOG_FOLDER = "tensorboard"

_UNSAFE_IN_A_PATH = re.compile(r"[^\w=+,.-]+|^\.+")  # leading dots would hide a folder, or climb out of this one
_MAX_NAME_LENGTH = 60


def log_path(folder: Path, cell: Cell, seed: int) -> Path:
    """Return a run's event file, `tensorboard/[CONDITION/]DATA/ROW-ID/seed-N/events.out.tfevents` in `folder`.

    TensorBoard names a run after its folder. The setup's id keeps rows of the same name but other settings apart.
    """
    *groups, row = (_UNSAFE_IN_A_PATH.sub("_", part)[:_MAX_NAME_LENGTH] for part in cell.place)
    return folder.joinpath(LOG_FOLDER, *groups, f"{row}-{cell.setup}", f"seed-{seed}", "events.out.tfevents")


def write_log(path: Path, record: Record) -> None:
    """Write all of a run's rounds, with the round as the step. The file is replaced, so no step is logged twice."""
    writer, now = RecordWriter(content := io.BytesIO()), time.time()
    writer.write(Event(wall_time=now, file_version="brain.Event:2").SerializeToString())
    for measures in record.rounds:
        summary = Summary(value=[Summary.Value(tag=tag, simple_value=value) for tag, value in _scalars(measures)])
        writer.write(Event(wall_time=now, step=measures["round"], summary=summary).SerializeToString())
    write_file(path, content.getvalue())


def _scalars(measures: Mapping[str, Any]) -> Iterator[tuple[str, float]]:
    for name in MEASURES:
        if name != "round" and measures.get(name) is not None:
            yield f"agent/{name}" if name in LOSSES else name, measures[name]
    for name, value in measures.get("metrics", {}).items():
        yield f"agent/{name}", value
