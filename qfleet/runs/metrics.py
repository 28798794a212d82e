"""Rows of metrics, written to `metrics.jsonl` and to TensorBoard events."""

import itertools
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

from qfleet.errors import notify
from qfleet.runs.counters import Counters
from qfleet.runs.directory import RunDirectory
from qfleet.runs.events import EventsFile
from qfleet.system.files import writing
from qfleet.version import FORMAT_VERSION

FEWEST_ROWS = 100
_SECONDS_BETWEEN_ROWS = 1.0

Row = dict[str, float]
_TAIL_BYTES = 2**18  # Holds several rows of any width.


def read_rows(path: Path) -> Iterator[Row]:
    """Every whole line: the last may be cut off, or still being written."""
    with path.open("rb") as file:
        for number, line in enumerate(file, start=1):
            if line.strip() and line.endswith(b"\n"):
                try:
                    yield json.loads(line)
                except ValueError:
                    notify(f"{path}, line {number}, is damaged, and is passed over.")


def is_row_due(seconds: float, steps: int, budget: int) -> bool:
    """After that many seconds and steps since the last row."""
    return seconds >= _SECONDS_BETWEEN_ROWS or steps >= budget / FEWEST_ROWS


class MetricsLog:
    def __init__(self, directory: RunDirectory, counters: Counters) -> None:
        """Drops the rows after a checkpoint's `counters`, whose steps will be taken again.

        It reads only the file's ends, so that a resume costs the same at any length.
        """
        self._path = directory.metrics
        with writing(self._path):
            self._first_row_seconds = self._own_first_row_seconds(counters)
            self._file = self._path.open("a+b", buffering=0)
            end, newest = _last_row(self._file, self._file.seek(0, os.SEEK_END))
            cut, last = _last_row(self._file, min(end, counters.metrics_bytes))
            self._file.truncate(cut)
        self.last_env_steps = int(last.get("env_steps", 0))
        self.rewound_steps = int(newest.get("env_steps", 0)) - self.last_env_steps
        with writing(directory.events):
            rows = filter(is_row, read_rows(self._path))
            self._events = EventsFile(directory.events, counters.events_bytes, last, rows)

    def write(self, row: Row) -> None:
        line = f"{json.dumps({**row, 'format_version': FORMAT_VERSION})}\n".encode()
        with writing(self._path):
            while line:  # A nearly full disk takes part of a write without an error.
                line = line[self._file.write(line) :]
        self._events.write(row)
        self.last_env_steps = int(row["env_steps"])
        self._first_row_seconds = self._first_row_seconds or row["wall_seconds"]

    def durable_position(self) -> dict[str, Any]:
        """The counters that tell a resume where the log was."""
        with writing(self._path):
            os.fsync(self._file.fileno())
        return {
            "metrics_bytes": os.fstat(self._file.fileno()).st_size,
            "events_bytes": self._events.flush(),
            "first_row_seconds": self._first_row_seconds,
        }

    def close(self) -> None:
        self._file.close()
        self._events.close()

    def _own_first_row_seconds(self, counters: Counters) -> float | None:
        """Moves another run's file aside."""
        if not self._path.exists():
            return None
        with self._path.open("rb") as file:
            first = _parsed(file.readline(_TAIL_BYTES))
        if not first or counters.first_row_seconds in (None, first["wall_seconds"]):
            return first.get("wall_seconds") if counters.metrics_bytes else None
        names = (self._path.with_name(f"metrics.other-{n}.jsonl") for n in itertools.count(1))
        aside = self._path.rename(next(name for name in names if not name.exists()))
        notify(
            f"{self._path} does not begin with this run's first row, so it may be another run's. "
            f"It is now {aside.name}, and this run's rows go on in a new file."
        )
        return None


def _last_row(file: BinaryIO, end: int) -> tuple[int, Row]:
    """Where the last whole line before `end` ends, and the last sound row up to there."""
    start = file.seek(max(0, end - _TAIL_BYTES))
    whole, newline, _ = file.read(end - start).rpartition(b"\n")
    rows = map(_parsed, reversed(whole.split(b"\n")))
    return start + len(whole + newline), next(filter(None, rows), {})


def _parsed(line: bytes) -> Row:
    try:
        return row if is_row(row := json.loads(line)) else {}
    except ValueError:
        return {}


def is_row(row: Any) -> bool:
    if not isinstance(row, dict):
        return False
    return all(isinstance(row.get(name), int | float) for name in ("env_steps", "wall_seconds"))
