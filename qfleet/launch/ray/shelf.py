"""Parameters in Ray's object store."""

import threading
from typing import Any, NamedTuple

import ray

from qfleet.messages import VariableSource
from qfleet.xla import on_host


class Stored(NamedTuple):
    version: int
    reference: Any


class Shelf:
    """Stores a version when it is first asked for. Ray frees it when nobody holds it."""

    def __init__(self, source: VariableSource) -> None:
        self._source = source
        self._stored = Stored(-1, None)
        self._storing = threading.Lock()

    def newest(self, held_version: int) -> Stored | None:
        with self._storing:
            if snapshot := self._source.fetch(self._stored.version):
                self._stored = Stored(snapshot.version, ray.put(on_host(snapshot.params)))
            return None if self._stored.version == held_version else self._stored
