"""The process between the supervisor and an engine.

Launchpad and Ray take over signal handlers and settings for good, so neither can run in the
caller's process. This one leads a process group, which is how it ends all that it started.
"""

import os
import select
import shutil
import signal
import sys
from collections.abc import Callable
from pathlib import Path

from qfleet.launch.mailbox import Mailbox
from qfleet.launch.private_network import bring_up_loopback


def host(engine: Callable[[Mailbox], None]) -> None:
    mailbox, supervisor, is_private = Mailbox(Path(sys.argv[1])), int(sys.argv[2]), sys.argv[3:]
    sys.argv[1:] = []  # Launchpad reads its flags from here.
    try:
        if is_private:
            bring_up_loopback()
        engine(mailbox)
    except Exception as error:
        mailbox.send_failure("launcher", error)
    finally:
        if os.getppid() != supervisor:
            shutil.rmtree(mailbox.folder, ignore_errors=True)
        os.killpg(0, signal.SIGKILL)


def is_dismissed(timeout: float) -> bool:
    """Whether the supervisor has closed our input, as it does to stop us or when it dies."""
    return bool(select.select([sys.stdin], [], [], timeout)[0])
