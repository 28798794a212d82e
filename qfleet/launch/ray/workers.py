"""The Ray actors.

They import the rest only once they have work: a process that died while starting would be
started again without end, unseen by the driver.
"""

import os
import pickle
import threading
import time
import traceback
from pathlib import Path
from typing import Any, NamedTuple

from qfleet.errors import InputError, RunError
from qfleet.launch.mailbox import Mailbox
from qfleet.messages import Disconnected


class News(NamedTuple):
    rows: list[dict[str, float]]
    has_ended: bool = False
    error: Exception | None = None


class Crash(NamedTuple):
    traceback: str


class _Worker:
    """On a cluster there is no mailbox at hand, and Ray passes on what is printed."""

    def __init__(self, mailbox: Mailbox | None) -> None:
        if mailbox:  # Ray's own logs either grow without end or, if rotated, lose the last lines.
            mailbox.redirect_output()


class Learner(_Worker):
    """Its methods run side by side, in Ray's threads."""

    def __init__(self, mailbox: Mailbox | None) -> None:
        super().__init__(mailbox)
        self._starting = threading.Lock()
        self._has_started = threading.Event()
        self._service: Any = None

    def ready(self) -> None:
        pass

    def train(self, plan: bytes, probe: Path | None, is_restart: bool) -> News:
        """Starts training unless it has, and tells what has happened since the last call."""
        with self._starting:
            if self._service is None:
                try:
                    from qfleet.launch.ray.service import LearnerService

                    self._service = LearnerService(_unpickled(plan), probe, is_restart)
                except InputError as error:
                    return News([], has_ended=True, error=error)
                self._has_started.set()
        return self._service.news()

    def stop(self) -> News | None:
        """Returns after the last checkpoint."""
        with self._starting:
            return self._service and self._service.stop()

    def serve(self, method: str, *arguments: Any) -> Any:
        """An error comes back as a value, so that Ray does not log it as a fault."""
        self._has_started.wait()
        try:
            return self._service.serve(method, *arguments)
        except Disconnected as error:
            return error


class _Player(_Worker):
    def __init__(self, mailbox: Mailbox | None) -> None:
        super().__init__(mailbox)
        self._is_spent = False

    def ready(self) -> None:
        """Only a fresh process answers. Ray asks the next one when this one is killed."""
        if self._is_spent:
            time.sleep(5)
            os._exit(1)  # The driver never heard of the crash, as after a partition.

    def play(self, task: bytes, learner: Any, slot: int | None) -> Crash | Exception | None:
        """Returns nothing when the learner has gone, and is then called again."""
        try:
            from qfleet.launch.ray.link import play

            play(_unpickled(task), learner, slot)
        except (InputError, RunError) as error:
            return error
        except (Exception, SystemExit):
            self._is_spent = True
            return Crash(traceback.format_exc().rstrip())
        return None


class Actor(_Player):
    """Ray names processes and log lines after the class."""


class Evaluator(_Player):
    pass


def _unpickled(data: bytes) -> Any:
    try:
        return pickle.loads(data)
    except ImportError as error:
        raise InputError(
            f"A Ray worker cannot import what the run needs ({error}). Install it on every node."
        ) from None
