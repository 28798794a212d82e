# ruff: noqa
from qfleet.config.settings import GameSettings, is_atari, is_minatar  # noqa: F401  # MOVED  # fmt: skip
