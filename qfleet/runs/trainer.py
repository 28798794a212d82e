# ruff: noqa
from qfleet.launch.trainer import Trainer  # noqa: F401  # MOVED  # fmt: skip
