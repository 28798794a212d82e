"""Bounds how often a role may be started again."""

import collections
import time

from qfleet.errors import RunError, notify

KILLED = "It was killed, hung, ran out of memory or crashed in native code."
_WINDOW_SECONDS = 3600  # So that rare faults never add up to end a long run.


class Restarts:
    def __init__(self, most: int) -> None:
        self.most = most
        self._times: dict[str, list[float]] = collections.defaultdict(list)
        self._last_cause = ""

    def count(self, role: str) -> int:
        """Which restart of the last hour this is, or 0 if it is one too many."""
        now = time.monotonic()
        recent = [then for then in self._times[role] if now - then < _WINDOW_SECONDS]
        self._times[role] = [*recent, now]
        return len(recent) + 1 if len(recent) < self.most else 0

    def allow(self, role: str, cause: str) -> None:
        """Logs a failure, and raises if it is one too many. `cause` may be a traceback."""
        if not (number := self.count(role)):
            raise RunError(f"The {role} failed after {self.most} restarts (max_restarts).\n{cause}")
        shown = cause.splitlines()[-1] if cause == self._last_cause else cause
        self._last_cause = cause
        notify(f"The {role} failed. Restart {number} of {self.most}. {shown}")
