# ruff: noqa
from qfleet.learners.update import RolloutUpdate  # noqa: F401  # MOVED
