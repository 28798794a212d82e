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

    def allow(self, role: str, cause: str) -> None:
        """Logs a failure, and raises if it is one too many. `cause` may be a traceback."""
        now = time.monotonic()
        recent = [then for then in self._times[role] if now - then < _WINDOW_SECONDS]
        if len(recent) >= self.most:
            raise RunError(
                f"The {role} failed after {len(recent)} restarts (max_restarts).\n{cause}"
            )
        self._times[role] = [*recent, now]
        shown = cause.splitlines()[-1] if cause == self._last_cause else cause
        self._last_cause = cause
        notify(f"The {role} failed. Restart {len(recent) + 1} of {self.most}. {shown}")
