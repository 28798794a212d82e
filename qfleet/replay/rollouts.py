"""Rollouts, which an agent without replay learns from as soon as they are made."""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from qfleet.replay.table import Block, Layout, RecentObservations, Sample, packed


class Rollouts(NamedTuple):
    """A block of steps. Each array is [environments, time, ...]."""

    s_tm1: Any
    a_tm1: Any
    r_t: Any
    discount_t: Any
    ended: Any
    s_t: Any  # Before any reset, so that a time limit can bootstrap.
    is_valid: Any  # False for padding, and where an environment only reset.
    state: Any = None  # The actor's, before each `s_tm1`.


class RolloutQueue:
    """Stands in the table's place, and holds one block until the learner takes it."""

    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self._recent = RecentObservations()
        self._waiting: list[dict[str, Any]] = []

    def __len__(self) -> int:
        return 0  # Nothing is kept, so nothing is saved.

    def insert(self, block: Block) -> None:
        records = packed(block.observations, self._layout.observation_dtype)
        observations = {
            pointer: {name: x[name] for name in self._layout.observation}
            for pointer, x in self._recent.resolve(block, records)[0].items()
        }
        self._waiting.append(observations | block.fields)

    def sample(self, count: int) -> Sample:
        """`count` is the number of environments."""
        return Sample(None, np.ones(count), self._waiting.pop())

    def update_priorities(self, keys: Any, priorities: np.ndarray) -> None:
        pass

    def size_on_disk(self) -> int:
        return 0

    def save(self, folder: Path) -> None:
        pass

    def close(self) -> None:
        pass
