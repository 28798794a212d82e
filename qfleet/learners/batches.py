"""Where the learner's batches come from."""

from typing import Any, Protocol

import numpy as np

from qfleet.replay.items import Steps, Transitions
from qfleet.replay.rollouts import Rollouts
from qfleet.replay.sequences import Sequences
from qfleet.replay.table import Sample, TableSampler


class BatchSource(Protocol):
    def sample(self, count: int) -> Sample:
        """Its `data` is that many of the agent's items."""

    def update_priorities(self, keys: Any, priorities: np.ndarray) -> None: ...


class ReplayBatches:
    """Makes items of the columns that a table holds."""

    def __init__(self, table: TableSampler, frame_stack: int = 1) -> None:
        self._table, self._frame_stack = table, frame_stack
        self.update_priorities = table.update_priorities

    def sample(self, count: int) -> Sample:
        sample = self._table.sample(count)
        data = sample.data
        if "s" in data:
            data["s"] = _by_step(data["s"], self._frame_stack)
            return sample._replace(data=Sequences(**data))
        if "is_valid" in data:
            data |= {name: _by_step(data[name], self._frame_stack) for name in ("s_tm1", "s_t")}
            return sample._replace(data=Rollouts(**data))
        if "steps_r_t" in data:
            steps = Steps(*(data.pop(f"steps_{name}") for name in Steps._fields))
            data["steps"] = steps._replace(s_t=_by_step(steps.s_t, self._frame_stack))
        return sample._replace(data=Transitions(**data))


def _by_step(frames: dict[str, np.ndarray], depth: int) -> dict[str, np.ndarray]:
    """From [batch, steps * frame stack, ...] to [batch, steps, frame stack, ...]."""
    return {name: x.reshape(len(x), -1, depth, *x.shape[2:]) for name, x in frames.items()}
