"""Launches a run's Launchpad program, with its nodes forked from this process.

`lp.launch` would have each import everything anew, and tells nobody which has died, or why.
"""

import gc
import os

from qfleet.launch.host import host, supervise_for_caller
from qfleet.launch.launchpad.extra import reverb_library
from qfleet.launch.launchpad.job import Job
from qfleet.launch.mailbox import Mailbox
from qfleet.launch.workers import Process


def _run(job: Job, mailbox: Mailbox) -> None:
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    gc.set_threshold(100_000)  # As the command does, and for the same reason.
    reverb_library()
    from qfleet.launch.launchpad.program import build_program, lp

    # `lp.ReverbNode` is a `PyNode` whose module imports TensorFlow.
    program = build_program(job, str(mailbox.folder), lp.PyNode, mailbox.send_row)
    supervise_for_caller([Process(*node.worker) for node in program.get_all_nodes()], mailbox)


if __name__ == "__main__":
    host(_run)
