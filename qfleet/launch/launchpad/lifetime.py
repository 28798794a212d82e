"""What every node does to start cleanly and to end with its program."""

import contextlib
import os
import signal
import threading
import time
import traceback
from collections.abc import Iterator
from typing import NamedTuple

import psutil
from absl import logging

from qfleet.errors import InputError, RunError
from qfleet.launch.mailbox import Mailbox
from qfleet.launchpad_extra import import_launchpad_module

lp = import_launchpad_module("launchpad")

_SECONDS_LEFT_TO_ORPHANS = 10


class Lifeline(NamedTuple):
    """A node's tie to the process that launched it."""

    launcher_pid: int
    mailbox: Mailbox | None  # None when users launch the program themselves.

    @property
    def has_own_process(self) -> bool:
        return os.getpid() != self.launcher_pid

    def attach(self) -> threading.Event:
        """Called first by each node, in its main thread. Returns the event that stops it."""
        stop: threading.Event = lp.stop_event()
        if self.has_own_process:
            logging.set_verbosity(logging.WARNING)
            if self.mailbox:
                # Launchpad pipes a node into `sed`, which holds lines back. A simulator that
                # inherited that pipe would also make a dead node look alive.
                self.mailbox.redirect_output()
            # Launchpad's handler would kill the node 10 s later, even in mid-checkpoint.
            for kind in (signal.SIGTERM, signal.SIGINT):
                signal.signal(kind, lambda *_: stop.set())
            threading.Thread(target=self._end_after_launcher, daemon=True).start()
        return stop

    @contextlib.contextmanager
    def reporting(self, node: str, restartable: bool = False) -> Iterator[None]:
        """Passes an error on. If another process might do better, this one ends to make way."""
        try:
            yield
        except Exception as error:
            if not self.mailbox:
                traceback.print_exception(error)
            elif restartable and not isinstance(error, InputError | RunError):
                self.mailbox.leave_last_words(node, traceback.format_exc().rstrip())
                os._exit(1)
            else:
                self.mailbox.send_failure(f"{node} node", error)

    def stop_program(self) -> None:
        """Waits to be told to stop in turn, so that only a node that died ends on its own."""
        if is_running(self.launcher_pid):
            lp.stop()
            lp.stop_event().wait(_SECONDS_LEFT_TO_ORPHANS)

    def _end_after_launcher(self) -> None:
        while is_running(self.launcher_pid):
            time.sleep(0.5)
        os.kill(os.getpid(), signal.SIGTERM)
        time.sleep(_SECONDS_LEFT_TO_ORPHANS)
        os._exit(1)


def is_running(pid: int) -> bool:
    try:
        return bool(psutil.Process(pid).status() != psutil.STATUS_ZOMBIE)
    except psutil.NoSuchProcess:
        return False
