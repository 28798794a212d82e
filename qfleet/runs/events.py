"""A copy of the metrics for TensorBoard."""

import time
from pathlib import Path
from typing import Any

_SECONDS_BEFORE_OPENING = 3  # tensorboardX takes up to half a second to import.


class EventsFile:
    """Is written afresh from all the rows, so that the two can never disagree."""

    def __init__(self, path: Path, rows: list[dict[str, float]]) -> None:
        self._path = path
        self._unwritten = list(rows)
        self._start_time = time.time() - (rows[-1]["wall_seconds"] if rows else 0)
        self._opens_at = time.monotonic() + _SECONDS_BEFORE_OPENING
        self._file: Any = None

    def write(self, row: dict[str, float]) -> None:
        self._unwritten.append(row)
        if time.monotonic() >= self._opens_at:
            self._flush()

    def close(self) -> None:
        self._flush()
        self._file.close()

    def _flush(self) -> None:
        from tensorboardX.proto.event_pb2 import Event
        from tensorboardX.proto.summary_pb2 import Summary
        from tensorboardX.record_writer import RecordWriter

        if self._file is None:
            self._file = RecordWriter(str(self._path))
            self._file.write(Event(file_version="brain.Event:2").SerializeToString())
        rows, self._unwritten = self._unwritten, []
        for row in rows:
            values = [
                Summary.Value(tag=name, simple_value=value)
                for name, value in row.items()
                if name not in ("env_steps", "format_version")
            ]
            event = Event(
                wall_time=self._start_time + row["wall_seconds"],
                step=int(row["env_steps"]),
                summary=Summary(value=values),
            )
            self._file.write(event.SerializeToString())
        self._file.flush()
