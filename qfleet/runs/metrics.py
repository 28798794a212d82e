"""Rows of metrics, written to `metrics.jsonl` and to TensorBoard events."""

import json
import os
import time
from pathlib import Path

from tensorboardX.proto.event_pb2 import Event
from tensorboardX.proto.summary_pb2 import Summary
from tensorboardX.record_writer import RecordWriter

from qfleet.errors import notify
from qfleet.runs.directory import RunDirectory, writing
from qfleet.settings.files import FORMAT_VERSION

Row = dict[str, float]


def read_rows(path: Path) -> list[Row]:
    return _rows_in(path.read_bytes(), path)


def _rows_in(text: bytes, path: Path) -> list[Row]:
    """Every whole line: the last may be cut off, or still being written."""
    rows = []
    for number, line in enumerate(text.split(b"\n")[:-1], start=1):
        try:
            rows += [json.loads(line)] if line.strip() else []
        except ValueError:
            notify(f"{path}, line {number}, is damaged, and is passed over.")
    return rows


class MetricsLog:
    def __init__(self, directory: RunDirectory, keep_bytes: int) -> None:
        """Drops the rows after a checkpoint's `keep_bytes`, whose steps will be taken again."""
        self._path = directory.metrics
        with writing(self._path):
            self._file = self._path.open("ab", buffering=0)
            written = self._path.read_bytes()
            cut = written.rfind(b"\n", 0, keep_bytes) + 1
            self._file.truncate(cut)
            # Events are written afresh from the rows, so the two can never disagree.
            self._events = RecordWriter(str(directory.events))
            self._events.write(Event(file_version="brain.Event:2").SerializeToString())
            rows = _rows_in(written[:cut], self._path)
            self._start_time = time.time() - (rows[-1]["wall_seconds"] if rows else 0)
            for row in rows:
                self._write_event(row)
        self.last_env_steps = int(rows[-1]["env_steps"]) if rows else 0
        dropped = _rows_in(written[cut:], self._path)
        self.rewound_steps = int(dropped[-1]["env_steps"]) - self.last_env_steps if dropped else 0

    def write(self, row: Row) -> None:
        line = f"{json.dumps({**row, 'format_version': FORMAT_VERSION})}\n".encode()
        with writing(self._path):
            while line:  # A nearly full disk takes part of a write without an error.
                line = line[self._file.write(line) :]
            self._write_event(row)
            self._events.flush()
        self.last_env_steps = int(row["env_steps"])

    def durable_bytes(self) -> int:
        with writing(self._path):
            os.fsync(self._file.fileno())
        return os.fstat(self._file.fileno()).st_size

    def close(self) -> None:
        self._file.close()
        with writing(self._path):
            self._events.close()

    def _write_event(self, row: Row) -> None:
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
        self._events.write(event.SerializeToString())
