# ruff: noqa
from qfleet.logs.log_table import write_frame  # noqa: F401  # MOVED
