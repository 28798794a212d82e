"""The process that launches a program and outlives its nodes.

`lp.launch` takes over signal handlers and flags for good, so it cannot run in the caller's
process. This one leads a process group, which is how it ends every node at once.
"""

import fcntl
import itertools
import os
import pickle
import re
import select
import shutil
import signal
import socket
import struct
import sys
import time
from pathlib import Path

import psutil

from qfleet.launch.launchpad.mailbox import Mailbox
from qfleet.replay.reverb_import import import_from_extra

_POLL_SECONDS = 0.1
_SECONDS_TO_CLOSE_ENVIRONMENTS = 2


class _Host:
    def __init__(self, mailbox: Mailbox) -> None:
        self._mailbox = mailbox
        self._nodes: dict[str, psutil.Process] = {}
        self._is_stopping = False

    def launch(self) -> None:
        lp = import_from_extra("launchpad")
        import_from_extra("reverb")
        from launchpad.nodes.python.local_multi_processing import PythonProcess

        from qfleet.launch.launchpad.program import build_program

        plan = pickle.loads(self._mailbox.plan.read_bytes())
        if plan.config.private_network:
            _bring_up_loopback()
        no_accelerator = {
            "CUDA_VISIBLE_DEVICES": "",
            "JAX_PLATFORMS": "cpu",
            "OMP_NUM_THREADS": "1",
        }
        program = build_program(plan, self._mailbox)
        resources = {
            label: PythonProcess(env={} if label == "learner" else no_accelerator)
            for label in program.groups
        }
        lp.launch(program, "local_mp", local_resources=resources, terminal="current_terminal")
        for kind in (signal.SIGTERM, signal.SIGINT):  # `lp.stop` sends the first.
            signal.signal(kind, lambda *_: setattr(self, "_is_stopping", True))
        for child in psutil.Process().children():
            titles = [word for word in child.cmdline() if re.fullmatch(r"[a-z]+/\d+", word)]
            self._nodes |= dict.fromkeys(titles[:1], child)

    def watch(self) -> None:
        """Returns when a node asks for a stop or dies, or the supervisor closes our input."""
        while not select.select([sys.stdin], [], [], _POLL_SECONDS)[0]:
            if self._is_stopping or not all(map(self._is_alive, self._nodes)):
                # A node may be asking for the stop because a call to a dying one has failed.
                time.sleep(2 * _POLL_SECONDS)
                for name in itertools.filterfalse(self._is_alive, self._nodes):
                    self._mailbox.send("death", name)
                return

    def stop(self) -> None:
        deadline = time.monotonic() + _SECONDS_TO_CLOSE_ENVIRONMENTS
        while self._is_learner_saving() or (
            self._is_anyone_acting() and time.monotonic() < deadline
        ):
            os.killpg(0, signal.SIGTERM)  # Again and again: a node that is starting ignores it.
            time.sleep(_POLL_SECONDS)

    def _is_learner_saving(self) -> bool:
        return self._mailbox.unsaved_work.exists() and self._is_alive("learner/0")

    def _is_anyone_acting(self) -> bool:
        return any(self._is_alive(name) for name in self._nodes if name.startswith("actor"))

    def _is_alive(self, name: str) -> bool:
        return name in self._nodes and self._nodes[name].status() != psutil.STATUS_ZOMBIE


def _bring_up_loopback() -> None:
    set_flags, up = 0x8914, 0x1  # SIOCSIFFLAGS and IFF_UP: this way `ip` need not be installed.
    with socket.socket() as handle:
        fcntl.ioctl(handle, set_flags, struct.pack("16sH22x", b"lo", up))


def main() -> None:
    mailbox, supervisor = Mailbox(Path(sys.argv[1])), int(sys.argv[2])
    sys.argv[1:] = []  # Launchpad reads its flags from here.
    host = _Host(mailbox)
    try:
        host.launch()
        host.watch()
        host.stop()
    except Exception as error:
        mailbox.send_failure("launching", error)
    finally:
        if os.getppid() != supervisor:
            shutil.rmtree(mailbox.folder, ignore_errors=True)
        os.killpg(0, signal.SIGKILL)


if __name__ == "__main__":
    main()
