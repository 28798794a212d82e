# ruff: noqa
from qfleet.replay.items import Sequences, mixed_priority, to_sequences, to_transitions  # noqa: F401  # MOVED
