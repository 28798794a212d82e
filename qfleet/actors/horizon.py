# ruff: noqa
from qfleet.actors.scores import LONGEST_WAIT, limits_of, needs_search  # noqa: F401  # MOVED
from qfleet.actors.scores import wait_in_training, warm_up_steps  # noqa: F401  # MOVED
