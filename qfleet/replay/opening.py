# ruff: noqa
from qfleet.launch.tables import open_table  # noqa: F401  # MOVED
