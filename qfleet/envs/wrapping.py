# ruff: noqa
from qfleet.envs.introspection import layers_of  # noqa: F401  # MOVED
