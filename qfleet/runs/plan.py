# ruff: noqa
from qfleet.launch.planner import plan_new, plan_resumed  # noqa: F401  # MOVED  # fmt: skip
