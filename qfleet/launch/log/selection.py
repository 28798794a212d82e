# ruff: noqa
from qfleet.launch.log.log_selection import is_surely_worse  # noqa: F401  # MOVED  # fmt: skip
