# ruff: noqa
from qfleet.launch.launchpad.transport import ManyHosts as Network  # noqa: F401  # MOVED
