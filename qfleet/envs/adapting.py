# ruff: noqa
from qfleet.envs.table_observations import in_environment  # noqa: F401  # MOVED
