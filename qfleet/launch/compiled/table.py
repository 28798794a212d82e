# ruff: noqa
from qfleet.launch.compiled.device_table import DeviceTable  # noqa: F401  # MOVED  # fmt: skip
