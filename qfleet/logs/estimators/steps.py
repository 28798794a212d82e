# ruff: noqa
from qfleet.logs.estimators.methods import Decisions, PolicySteps as Steps  # noqa: F401  # MOVED
