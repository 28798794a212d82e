# ruff: noqa
from qfleet.config.references import file_of  # noqa: F401  # MOVED  # fmt: skip
