# ruff: noqa
from qfleet.config.settings import ENDS, IGNORE, IS_BORROWED, IS_TRAINED_ON, KNOWN, ONE_DECISION, REWARD_OFFSET, ROLES, SHOWN, LogSettings  # noqa: F401  # MOVED  # fmt: skip
