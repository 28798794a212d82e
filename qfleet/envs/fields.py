# ruff: noqa
from qfleet.envs.spec import Field, field_name  # noqa: F401  # MOVED
