"""Serves the learner's parameters to other processes."""

import threading
from collections.abc import Callable
from typing import Any

from qfleet.messages import Params, Snapshot, VariableSource
from qfleet.system.xla import on_host


class VariableServer:
    """Hands out the newest parameters in the form in which they are sent.

    `pack` makes that form: bytes, or a reference into Ray's object store. Each version is packed
    once, when it is first asked for, and in the thread that asks.
    """

    def __init__(self, source: VariableSource, pack: Callable[[Params], Any]) -> None:
        self._source, self._pack = source, pack
        self._packed = Snapshot(-1, None)
        self._packing = threading.Lock()

    def fetch(self, held_version: int) -> Snapshot | None:
        with self._packing:
            if snapshot := self._source.fetch(self._packed.version):
                self._packed = Snapshot(snapshot.version, self._pack(on_host(snapshot.params)))
            return None if self._packed.version == held_version else self._packed
