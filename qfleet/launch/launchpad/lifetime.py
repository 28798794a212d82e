"""What every node does to start cleanly and to end with its program."""

import os
import signal
import threading
import time
import traceback
from typing import NamedTuple

import psutil
from absl import logging

from qfleet.launch.launchpad.mailbox import Mailbox
from qfleet.replay.reverb_import import import_from_extra

lp = import_from_extra("launchpad")

_SECONDS_LEFT_TO_ORPHANS = 10


class Lifeline(NamedTuple):
    """A node's tie to the process that launched it."""

    launcher_pid: int
    mailbox: Mailbox | None  # None when users launch the program themselves.

    @property
    def has_own_process(self) -> bool:
        return os.getpid() != self.launcher_pid

    def attach(self) -> None:
        """Called first by each node, in its main thread."""
        if not self.has_own_process:
            return
        logging.set_verbosity(logging.WARNING)
        # Launchpad's handler would kill the node 10 s later, even in the middle of a checkpoint.
        stop = lp.stop_event()
        for kind in (signal.SIGTERM, signal.SIGINT):
            signal.signal(kind, lambda *_: stop.set())
        threading.Thread(target=self._end_after_launcher, daemon=True).start()

    def report(self, node: str, error: BaseException) -> None:
        if self.mailbox:
            self.mailbox.send_failure(node, error)
        else:
            traceback.print_exception(error)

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
