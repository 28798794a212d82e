# ruff: noqa
from qfleet.launch.launchpad.program import ProgramJob as Job  # noqa: F401  # MOVED
