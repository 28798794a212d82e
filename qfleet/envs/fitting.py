# ruff: noqa
from qfleet.envs.spaces import packed  # noqa: F401  # MOVED
