# ruff: noqa
from qfleet.config.settings import LearningSettings, NetworkSettings, importance_exponent  # noqa: F401  # MOVED  # fmt: skip
