# ruff: noqa
from qfleet.logs.episodes import Recorder  # noqa: F401  # MOVED
