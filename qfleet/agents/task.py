# ruff: noqa
from qfleet.runs.task import Task  # noqa: F401  # MOVED
