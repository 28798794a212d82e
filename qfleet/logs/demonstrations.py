# ruff: noqa
from qfleet.logs.playback import with_demonstrations  # noqa: F401  # MOVED
