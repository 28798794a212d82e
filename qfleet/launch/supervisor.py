"""The supervisor and its restart policy, for workers on any engine."""

import collections
import contextlib
import time
from collections.abc import Callable, Sequence
from typing import Protocol

from qfleet.errors import InputError, RunError, notify
from qfleet.messages import Disconnected

POLL_SECONDS = 0.25  # The longest that a role waits before it sees whether to stop.
SECONDS_TO_CLOSE = 3  # For a worker with nothing to save.
KILLED = "It was killed, hung, ran out of memory or crashed in native code."
_WINDOW_SECONDS = 3600  # So that rare faults never add up to end a long run.
_MOST_RECONNECTIONS = 100  # They are seldom the worker's own fault, so they count apart.


class Crash(Exception):
    """A worker failed in a way that a new one might not. The text may be a traceback."""


class Worker(Protocol):
    name: str
    max_restarts: int
    saves: bool  # Once asked to stop, it may take as long as it needs.

    def start(self, is_restart: bool) -> None: ...

    def poll(self) -> bool:
        """Whether it has ended well. If it has failed, this raises the reason, once."""

    def stop(self) -> None:
        """Asks it to end."""

    def kill(self) -> None: ...


def supervise(
    workers: Sequence[Worker], should_stop: Callable[[], bool], is_restart: bool = False
) -> None:
    """Keeps the workers going until one has ended well, which means that the run is over.

    A `Crash` or a `Disconnected` leads to a restart, and any other error ends the run. Workers that
    save are stopped last, one by one from the end of the list.
    """
    policy = RestartPolicy()
    with contextlib.ExitStack() as stack:
        for worker in workers:
            if worker.saves:
                stack.callback(_stop, [worker])
        stack.callback(_stop, [worker for worker in workers if not worker.saves])
        for worker in workers:
            worker.start(is_restart)
        while not should_stop():
            for worker in workers:
                try:
                    if worker.poll():
                        return
                except (Crash, Disconnected) as fault:
                    if should_stop():
                        return
                    policy.allow(worker.name, worker.max_restarts, fault)
                    worker.start(is_restart=True)
            time.sleep(0.05)


class RestartPolicy:
    def __init__(self) -> None:
        self._times: dict[tuple[str, type], list[float]] = collections.defaultdict(list)
        self._last_cause = ""

    def allow(self, name: str, most: int, fault: Crash | Disconnected) -> None:
        """Tells of the fault, and raises if it is one too many within the hour."""
        now, times, cause = time.monotonic(), self._times[name, type(fault)], str(fault)
        times[:] = [*(then for then in times if now - then < _WINDOW_SECONDS), now]
        if isinstance(fault, Disconnected):
            if len(times) > _MOST_RECONNECTIONS:
                raise RunError(f"{cause} The {name} has started over too often.")
            notify(f"{cause} The {name} starts over.")
        elif len(times) > most:
            raise RunError(f"The {name} failed after {most} restarts (max_restarts).\n{cause}")
        else:
            shown = cause.splitlines()[-1] if cause == self._last_cause else cause
            self._last_cause = cause
            notify(f"The {name} failed. Restart {len(times)} of {most}. {shown}")


def _stop(workers: list[Worker]) -> None:
    with contextlib.ExitStack() as stack:
        for worker in workers:
            stack.callback(worker.kill)
            worker.stop()
        deadline = time.monotonic() + SECONDS_TO_CLOSE
        while workers := [worker for worker in workers if not _has_stopped(worker, deadline)]:
            time.sleep(0.02)


def _has_stopped(worker: Worker, deadline: float) -> bool:
    try:
        return worker.poll() or (not worker.saves and time.monotonic() > deadline)
    except Crash as crash:
        if worker.saves:
            notify(f"The {worker.name} failed while it stopped. {crash}")
    except (InputError, RunError):
        if worker.saves:  # Its last checkpoint failed, or it knows why the others did.
            raise
    except Disconnected:
        pass
    return True
