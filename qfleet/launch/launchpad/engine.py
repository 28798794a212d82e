"""The Launchpad engine: a program of forked nodes on this machine, with replay on Reverb."""

import re

from qfleet.launch.hosting import Hosting
from qfleet.launch.launchpad.program import ProgramJob

HOSTING = Hosting(
    "qfleet.launch.launchpad.host",
    ProgramJob.of,
    chatter=re.compile(r"^\[(reverb/cc|courier)/(?!.*Check failed)"),
    restarts_host=True,
)
