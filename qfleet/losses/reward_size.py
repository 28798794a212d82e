# ruff: noqa
from qfleet.losses.scaling import NOTHING_SEEN, updated_size  # noqa: F401  # MOVED
