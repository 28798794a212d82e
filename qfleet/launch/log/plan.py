# ruff: noqa
from qfleet.launch.planner import plan_new  # noqa: F401  # MOVED  # fmt: skip
