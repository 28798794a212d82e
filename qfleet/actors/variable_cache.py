# ruff: noqa
from qfleet.actors.variables import VariableCache, pack  # noqa: F401  # MOVED
