"""The supervisor, for workers on any engine."""

import contextlib
import time
from collections.abc import Callable, Sequence
from typing import Protocol

from qfleet.errors import InputError, RunError, notify
from qfleet.messages import Disconnected
from qfleet.system.restarts import Crash, RestartPolicy

POLL_SECONDS = 0.25  # The longest that a role waits before it sees whether to stop.
SECONDS_TO_CLOSE = 3  # For a worker with nothing to save.


class Worker(Protocol):
    """Something that runs a role, and can be started again: a process, a thread or a Ray actor."""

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
