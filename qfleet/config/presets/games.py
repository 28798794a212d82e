# ruff: noqa
from qfleet.config.presets import GAMES as PRESETS  # noqa: F401  # MOVED  # fmt: skip
