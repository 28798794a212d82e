# ruff: noqa
from qfleet.replay.items import Rollouts  # noqa: F401  # MOVED
from qfleet.replay.table import RolloutQueue  # noqa: F401  # MOVED
