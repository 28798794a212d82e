"""The host of a run on Launchpad, which forks the program's nodes from itself and supervises them.

`lp.launch` would have each import everything anew, and tells nobody which has died, or why.
"""

import gc
import os
from typing import TYPE_CHECKING

from qfleet.launch.forking import ForkedWorker
from qfleet.launch.hosting import Mailbox, serve_caller, supervise_for_caller
from qfleet.launch.launchpad.extra import import_launchpad_module, reverb_library

if TYPE_CHECKING:
    from qfleet.launch.launchpad.program import ProgramJob


def _run(job: "ProgramJob", mailbox: Mailbox) -> None:
    from qfleet.launch.launchpad.program import build_program

    reverb_library()
    lp = import_launchpad_module("launchpad")
    # `lp.ReverbNode` is a `PyNode` whose module imports TensorFlow.
    program = build_program(job, str(mailbox.folder), lp.PyNode, mailbox.send_row)
    supervise_for_caller([ForkedWorker(*node.worker) for node in program.get_all_nodes()], mailbox)


if __name__ == "__main__":
    os.environ.setdefault("OMP_NUM_THREADS", "1")  # Before anything has imported NumPy.
    gc.set_threshold(100_000)  # Imports make many objects and little garbage.
    serve_caller(_run)
