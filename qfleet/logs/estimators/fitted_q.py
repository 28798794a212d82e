# ruff: noqa
from qfleet.logs.estimators.methods import FittedQ  # noqa: F401  # MOVED
