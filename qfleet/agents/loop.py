# ruff: noqa
from qfleet.launch.acme import EnvironmentLoop  # noqa: F401  # MOVED
