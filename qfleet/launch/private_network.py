# ruff: noqa
from qfleet.launch.isolation import require_private_network  # noqa: F401  # MOVED
