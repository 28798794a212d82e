# ruff: noqa
from qfleet.report.wording import scored  # noqa: F401  # MOVED
