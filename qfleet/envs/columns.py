# ruff: noqa
from qfleet.envs.table_columns import Column, column_features  # noqa: F401  # MOVED
