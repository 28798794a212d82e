"""The Reverb node. It has a module of its own so that its process never imports JAX."""

import threading
import time
from pathlib import Path

from qfleet.launch.launchpad.lifetime import Lifeline, lp
from qfleet.malloc import release_freed_memory
from qfleet.replay.reverb import server_checkpointer, server_tables
from qfleet.runs.directory import RunDirectory

_SECONDS_BETWEEN_RELEASES = 20


class ReplayNode(lp.ReverbNode):  # type: ignore[name-defined]
    def __init__(
        self,
        capacity: int,
        priority_exponent: float,
        saved: Path | None,
        directory: RunDirectory,
        lifeline: Lifeline,
    ) -> None:
        super().__init__(
            lambda: server_tables(capacity, priority_exponent),
            lambda: server_checkpointer(directory.reverb_staging, saved),
        )
        self._directory = directory
        self._lifeline = lifeline

    def run(self) -> None:
        stop = self._lifeline.attach()
        threading.Thread(target=_release_memory_until, args=(stop,), daemon=True).start()
        with self._lifeline.reporting("replay/0"):
            super().run()
            # All nodes are told to stop at once, but the learner has still to save this table.
            while self._directory.is_locked():
                time.sleep(0.1)
            return
        self._lifeline.stop_program()


def _release_memory_until(stop: threading.Event) -> None:
    """The learner asks for saves, so this node does not know when one has ended."""
    while not stop.wait(_SECONDS_BETWEEN_RELEASES):
        release_freed_memory()
