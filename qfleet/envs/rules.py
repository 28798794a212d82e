# ruff: noqa
from qfleet.envs.games import Rule  # noqa: F401  # MOVED
