"""The restart policy, for a worker of any kind."""

import collections
import signal
import time

from qfleet.errors import RunError, concealed, notify
from qfleet.messages import Disconnected

KILLED = "It was killed, hung, ran out of memory or crashed in native code."
_WINDOW_SECONDS = 3600  # So that rare faults never add up to end a long run.
_MOST_RECONNECTIONS = 100  # They are seldom the worker's own fault, so they count apart.


class Crash(Exception):
    """A worker failed in a way that a new one might not. The text may be a traceback."""


class RestartPolicy:
    """Counts each worker's faults of the last hour, and ends the run when there are too many."""

    def __init__(self) -> None:
        self._times: dict[tuple[str, type], list[float]] = collections.defaultdict(list)
        self._last_cause = ""

    def allow(self, name: str, most: int, fault: Crash | Disconnected) -> None:
        """Tells of the fault, and raises if it is one too many within the hour."""
        now, cause, key = time.monotonic(), str(fault), (name, type(fault))
        times = [then for then in self._times[key] if now - then < _WINDOW_SECONDS]
        times.append(now)
        self._times[key] = times
        if isinstance(fault, Disconnected):
            if len(times) > _MOST_RECONNECTIONS:
                raise RunError(f"{cause} The {name} has started over too often.")
            notify(f"{cause} The {name} starts over.")
        elif len(times) > most:
            raise RunError(f"The {name} failed after {most} restarts (max_restarts).\n{cause}")
        else:
            shown = cause.splitlines()[-1] if cause == self._last_cause else cause
            self._last_cause = cause
            first, _, rest = concealed(shown).partition("\n")
            notify(f"The {name} failed. Restart {len(times)} of {most}. {first}", rest)


def cause_of_exit(status: int) -> str:
    """A process's exit status in words. A negative one is the signal that ended it."""
    if status < 0:
        return f"{KILLED} ({signal.strsignal(-status)}.)"
    return f"It exited with status {status}. What it last wrote is above."
