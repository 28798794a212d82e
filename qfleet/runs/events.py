"""A copy of the metrics for TensorBoard."""

import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from qfleet.system.files import writing

_SECONDS_BEFORE_WRITING = 3  # tensorboardX takes up to half a second to import.


class EventsFile:
    """Is cut back with the metrics. It is written afresh from `rows` only if it lacks some."""

    def __init__(
        self, path: Path, size: int | None, last: dict[str, float], rows: Iterable[dict[str, float]]
    ) -> None:
        """`size` is the file's at the `last` row. If a checkpoint lacks it, nothing is cut."""
        self._path, self._file = path, path.open("ab")
        self._start_time = time.time() - last.get("wall_seconds", 0)
        self._writes_at = time.monotonic() + _SECONDS_BEFORE_WRITING
        self._unwritten: list[dict[str, float]] = []
        size = self._file.tell() if size is None else size
        is_whole = last and 0 < size <= self._file.tell()
        self._file.seek(self._file.truncate(size if is_whole else 0))
        if last and not is_whole:
            self._write(rows)

    def write(self, row: dict[str, float]) -> None:
        self._unwritten.append(row)
        if time.monotonic() >= self._writes_at:
            self.flush()

    def flush(self) -> int:
        """Gives the file's size."""
        rows, self._unwritten = self._unwritten, []
        if rows:
            with writing(self._path):
                self._write(rows)
        return self._file.tell()

    def close(self) -> None:
        self.flush()
        with writing(self._path):
            self._file.close()

    def _write(self, rows: Iterable[dict[str, float]]) -> None:
        from tensorboardX.proto.event_pb2 import Event
        from tensorboardX.proto.summary_pb2 import Summary

        if not self._file.tell():
            self._write_record(Event(file_version="brain.Event:2"))
        for row in rows:
            values = [
                Summary.Value(tag=name, simple_value=value)
                for name, value in row.items()
                if name not in ("env_steps", "format_version")
            ]
            wall_time, step = self._start_time + row["wall_seconds"], int(row["env_steps"])
            self._write_record(Event(wall_time=wall_time, step=step, summary=Summary(value=values)))
        self._file.flush()

    def _write_record(self, event: Any) -> None:
        """tensorboardX's own writer cannot append."""
        from tensorboardX.record_writer import masked_crc32c

        data = event.SerializeToString()
        for part in (len(data).to_bytes(8, "little"), data):
            self._file.write(part + masked_crc32c(part).to_bytes(4, "little"))
