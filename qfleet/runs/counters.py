# ruff: noqa
from qfleet.runs.checkpoints import Counters  # noqa: F401  # MOVED  # fmt: skip
