"""A copy of the metrics for TensorBoard."""

import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from qfleet.system.files import writing

_SECONDS_BETWEEN_WRITES = 3  # tensorboardX is slow to import, and each write goes to the disk.


class EventsFile:
    """The events of one start of the learner, in a file of their own.

    An open TensorBoard keeps its place in a file, so none is ever cut back. Each begins instead
    with the event that tensorboardX's `purge_step` writes, which drops the steps that will be taken
    again. `SummaryWriter` itself writes in a thread, and would hang once the disk is full.
    """

    def __init__(
        self,
        first: Path,
        size: int | None,
        last: dict[str, float],
        rows: Iterable[dict[str, float]],
    ) -> None:
        """`first` is the run's first file, and `size` that of all at the `last` of its `rows`.

        The rows are written again only if the files have lost some.
        """
        earlier = _files(first)
        self._earlier_bytes = sum(path.stat().st_size for path in earlier.values())
        self._path = first.with_name(f"{first.name}.{max(earlier) + 1:06d}") if earlier else first
        self._start_time = time.time() - last.get("wall_seconds", 0)
        self._writes_at = time.monotonic() + _SECONDS_BETWEEN_WRITES
        self._unwritten: list[dict[str, float]] = []
        self._writer: Any = None
        if last and self._earlier_bytes < (size or 1):
            self._purge_step = 0
            self._write(rows)
        else:
            self._purge_step = int(last["env_steps"]) + 1 if last else 0

    def write(self, row: dict[str, float]) -> None:
        self._unwritten.append(row)
        if time.monotonic() >= self._writes_at:
            self.flush()

    def flush(self) -> int:
        """Gives the size of all the run's files."""
        rows, self._unwritten = self._unwritten, []
        with writing(self._path):
            if rows:
                self._write(rows)
                self._writes_at = time.monotonic() + _SECONDS_BETWEEN_WRITES
            return self._earlier_bytes + (self._path.stat().st_size if self._writer else 0)

    def close(self) -> None:
        self.flush()
        if self._writer:
            with writing(self._path):
                self._writer.close()

    def _write(self, rows: Iterable[dict[str, float]]) -> None:
        from tensorboardX.proto.event_pb2 import Event
        from tensorboardX.proto.summary_pb2 import Summary

        if not self._writer:
            self._begin()
        for row in rows:
            values = [
                Summary.Value(tag=name, simple_value=value)
                for name, value in row.items()
                if name not in ("env_steps", "format_version")
            ]
            wall_time, step = self._start_time + row["wall_seconds"], int(row["env_steps"])
            event = Event(wall_time=wall_time, step=step, summary=Summary(value=values))
            self._writer.write(event.SerializeToString())
        self._writer.flush()

    def _begin(self) -> None:
        from tensorboardX.proto.event_pb2 import Event, SessionLog
        from tensorboardX.record_writer import RecordWriter

        self._writer = RecordWriter(str(self._path))
        start = Event(step=self._purge_step, session_log=SessionLog(status=SessionLog.START))
        # TensorBoard purges nothing at the first start that it sees, and older files have none.
        for event in (Event(file_version="brain.Event:2"), start, start):
            self._writer.write(event.SerializeToString())


def _files(first: Path) -> dict[int, Path]:
    """By their numbers, which put them in the order in which TensorBoard must read them."""
    later = first.parent.glob(f"{first.name}.{'[0-9]' * 6}")
    files = {int(path.suffix[1:]): path for path in later}
    if first.exists():
        files[0] = first
    return files
