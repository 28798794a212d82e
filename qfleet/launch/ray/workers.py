"""The Ray actors.

They import the rest only once they have work: a process that died while starting would be
started again without end, unseen by the driver.
"""

import os
import pickle
import sys
import threading
import time
import traceback
from collections.abc import Sequence
from typing import Any, NamedTuple

from qfleet.errors import InputError, RunError, concealed, concealing_errors
from qfleet.launch.mailbox import Mailbox
from qfleet.messages import Disconnected
from qfleet.system.restarts import Crash


class News(NamedTuple):
    """What a call to work returns. Errors come back as values, so that Ray does not log them."""

    rows: Sequence[dict[str, float]] = ()
    has_ended: bool = False
    error: Exception | None = None


class _Worker:
    """On a cluster there is no mailbox at hand, and Ray passes on what is printed."""

    def __init__(self, mailbox: Mailbox | None) -> None:
        self._has_crashed = False
        sys.unraisablehook = _report_unless_exit
        if mailbox:  # Ray's own logs either grow without end or, if rotated, lose the last lines.
            mailbox.redirect_output()

    def ready(self) -> None:
        """Only a fresh process answers. Ray asks the next one when this one is killed."""
        if self._has_crashed:
            time.sleep(5)
            os._exit(1)  # The driver never heard of the crash, as after a partition.

    def work(self, *arguments: Any) -> News:
        try:
            with concealing_errors():
                news = self._work(*arguments)
        except (InputError, RunError) as error:
            news = News(error=error)
        except (Exception, SystemExit):
            news = News(error=Crash(concealed(traceback.format_exc()).rstrip()))
        self._has_crashed = isinstance(news.error, Crash)
        return news

    def _work(self, job: bytes, *arguments: Any) -> News:
        """Plays until the learner has gone, and is then called again."""
        from qfleet.launch.ray.link import play
        from qfleet.system.backends import start_on_one_cpu_thread

        start_on_one_cpu_thread()
        play(_unpickled(job), *arguments)
        return News()


class Learner(_Worker):
    """Its methods run side by side, in Ray's threads."""

    def __init__(self, mailbox: Mailbox | None) -> None:
        super().__init__(mailbox)
        self._has_started, self._stop = threading.Event(), threading.Event()
        self._service: Any = None

    def stop(self) -> None:
        self._stop.set()

    def serve(self, method: str, *arguments: Any) -> Any:
        self._has_started.wait()
        try:
            return self._service.serve(method, *arguments)
        except Disconnected as error:
            return error

    def _work(self, job: bytes, *arguments: Any) -> News:
        """Starts training unless it has, and tells what has happened since the last call."""
        if self._service is None:
            from qfleet.launch.ray.service import LearnerService
            from qfleet.system.backends import cpu_only, start_without_async_dispatch

            start_without_async_dispatch()
            with cpu_only():  # The plan says which device to open.
                plan = _unpickled(job)
            probe, is_restart = arguments
            self._service = LearnerService(plan, probe, is_restart, self._stop)
            self._has_started.set()
        return News(*self._service.news())


class Actor(_Worker):
    """Ray names processes and log lines after the class."""


class Evaluator(_Worker):
    pass


def _report_unless_exit(unraisable: Any) -> None:
    """Ray ends a worker by raising SystemExit wherever it is, which may be in a finaliser."""
    if unraisable.exc_type is not SystemExit:
        sys.__unraisablehook__(unraisable)


def _unpickled(data: bytes) -> Any:
    try:
        return pickle.loads(data)
    except ImportError as error:
        raise InputError(
            f"A Ray worker cannot import what the run needs ({error}). Install it on every node."
        ) from None
