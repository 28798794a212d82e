# ruff: noqa
from qfleet.launch.isolation import private_folder  # noqa: F401  # MOVED
