"""Rows of metrics, written to `metrics.jsonl` and to TensorBoard events."""

import json
import os
from pathlib import Path

from qfleet.errors import notify
from qfleet.runs.directory import RunDirectory
from qfleet.runs.events import EventsFile
from qfleet.system.files import writing
from qfleet.version import FORMAT_VERSION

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
        rows = _rows_in(written[:cut], self._path)
        self._events = EventsFile(directory.events, rows)
        self.last_env_steps = int(rows[-1]["env_steps"]) if rows else 0
        dropped = _rows_in(written[cut:], self._path)
        self.rewound_steps = int(dropped[-1]["env_steps"]) - self.last_env_steps if dropped else 0

    def write(self, row: Row) -> None:
        line = f"{json.dumps({**row, 'format_version': FORMAT_VERSION})}\n".encode()
        with writing(self._path):
            while line:  # A nearly full disk takes part of a write without an error.
                line = line[self._file.write(line) :]
            self._events.write(row)
        self.last_env_steps = int(row["env_steps"])

    def durable_bytes(self) -> int:
        with writing(self._path):
            os.fsync(self._file.fileno())
        return os.fstat(self._file.fileno()).st_size

    def close(self) -> None:
        self._file.close()
        with writing(self._path):
            self._events.close()
