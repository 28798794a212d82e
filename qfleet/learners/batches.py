# ruff: noqa
from qfleet.learners.learner import BatchSource, ReplayBatches  # noqa: F401  # MOVED
