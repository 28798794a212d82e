"""The host: the process in which an engine runs, and which supervises the run's workers.

The caller's process will not do. Ray takes over its signal handlers and settings for good, and
Launchpad's nodes cannot be forked from a process that has used JAX.
"""

import os
import pickle
import select
import shutil
import signal
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from qfleet.launch.mailbox import Mailbox
from qfleet.launch.private_network import bring_up_loopback
from qfleet.launch.supervisor import Worker, supervise
from qfleet.system import interrupts


def host(engine: Callable[[Any, Mailbox], None]) -> None:
    """Gives the engine its job, and at the end kills what is left of this process group."""
    mailbox, caller = Mailbox(Path(sys.argv[1])), int(sys.argv[2])
    try:
        if "private" in sys.argv[3:]:
            bring_up_loopback()
        engine(pickle.loads(mailbox.job.read_bytes()), mailbox)
    except Exception as error:
        mailbox.send_failure(error)
    finally:
        if os.getppid() != caller:
            shutil.rmtree(mailbox.folder, ignore_errors=True)
        os.killpg(0, signal.SIGKILL)


def supervise_for_caller(workers: Sequence[Worker], mailbox: Mailbox) -> None:
    """The caller closes our input to stop us, and so does its death."""

    def should_stop() -> bool:
        return interrupts.is_pending() or bool(select.select([sys.stdin], [], [], 0)[0])

    with interrupts.held():
        mailbox.unsaved_work.touch()
        try:
            if not should_stop():
                supervise(workers, should_stop, is_restart="restart" in sys.argv[3:])
        finally:
            mailbox.unsaved_work.unlink()
