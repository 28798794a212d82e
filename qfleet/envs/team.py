# ruff: noqa
from qfleet.envs.games import Team  # noqa: F401  # MOVED
