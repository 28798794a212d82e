# ruff: noqa
from qfleet.envs.workers import EpisodesLost  # noqa: F401  # MOVED
