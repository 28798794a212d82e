"""What a replay table is, and what goes in and out of one."""

import dataclasses
import enum
from collections.abc import Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np

from qfleet.envs.ragged import is_ragged, with_length
from qfleet.envs.spec import Observation


class ItemKind(str, enum.Enum):
    """What one item of a table is. `replay/items.py` has the batch that each kind makes."""

    TRANSITION = "transition"  # An n-step transition, with its first single steps if asked for.
    SEQUENCE = "sequence"  # Consecutive steps after a burn-in, for an agent with memory.
    ROLLOUT = "rollout"  # A whole block of one environment, which is not replayed.


@dataclasses.dataclass(frozen=True)
class Layout:
    """The kind of a table's items, and the arrays of an observation and of an item."""

    observation: dict[str, tuple[str, tuple[int, ...]]]  # Each array's dtype and shape.
    pointers: dict[str, int]  # How many observations each pointer gathers.
    fields: dict[str, str]  # The dtype of each of the item's own arrays, with any shape.
    length: int = 1  # The transitions that each row of a batch trains.
    period: int = 1  # An environment's steps from one item to the next.
    kind: ItemKind = ItemKind.TRANSITION

    @classmethod
    def from_json(cls, table: dict[str, Any]) -> "Layout":
        """The reverse of `dataclasses.asdict`, after a trip through JSON."""
        arrays = {
            name: (dtype, tuple(shape)) for name, (dtype, shape) in table["observation"].items()
        }
        return cls(**{**table, "observation": arrays, "kind": ItemKind(table["kind"])})

    @property
    def single_steps(self) -> int:
        """How many of its first steps a transition also holds one by one, as `Steps`."""
        if "steps_s_t" not in self.pointers:
            return 0
        return self.pointers["steps_s_t"] // self.pointers["s_t"]

    def items_for(self, transitions: int) -> int:
        """How many items hold so many transitions. Settings count those, and tables items."""
        return -(-transitions // self.period)

    @property
    def observation_dtype(self) -> np.dtype[Any]:
        """An observation as one record. A ragged array has its least padded length there."""
        arrays = self.observation.items()
        return np.dtype([(name, dtype, with_length(shape)) for name, (dtype, shape) in arrays])

    @property
    def is_ragged(self) -> bool:
        return any(is_ragged(shape) for _, shape in self.observation.values())

    @property
    def sampled_bytes(self) -> int:
        """The size of the observations that one item brings to a batch."""
        return sum(self.pointers.values()) * self.observation_dtype.itemsize


class Block(NamedTuple):
    """Consecutive steps of one writer's environments.

    A writer numbers its observations from 0 and sends each once. Items point at them by number,
    also at those of earlier blocks, as far back as the last block's `keep_from`.
    """

    writer: int
    start: int  # The number of the first observation here.
    keep_from: int  # No later block points at a lower number.
    observations: Observation
    pointers: dict[str, np.ndarray]  # [items, observations gathered]
    fields: dict[str, np.ndarray]  # [items, ...]
    priorities: np.ndarray | None  # None stands for the largest priority seen so far.

    @property
    def items(self) -> int:
        return len(next(iter(self.pointers.values())))


class Sample(NamedTuple):
    """Items drawn from a table, each with its key and the chance with which it was drawn."""

    keys: Any  # Made of uint64. They stay on the host: JAX would cut them to 32 bits.
    probabilities: np.ndarray
    data: Any  # From a table, an observation for each pointer, an array for each field.
    priorities: np.ndarray | None = None
    reads: Sequence[Future[None]] = ()  # The observations are whole only once these have ended.


class TableWriter(Protocol):
    """A table, as an actor sees it."""

    def insert(self, block: Block) -> None:
        """Stores the block's items, unless this block was inserted before."""


class TableSampler(Protocol):
    """A table, as the learner sees it."""

    def sample(self, count: int) -> Sample:
        """Draws independently, with replacement."""

    def update_priorities(self, keys: Any, priorities: np.ndarray) -> None:
        """Sets the priorities of items. Keys of those that have been removed are passed over."""


class Saveable(Protocol):
    """A table, as a checkpoint sees it."""

    def __len__(self) -> int: ...

    def size_on_disk(self) -> int:
        """At most how many bytes `save` would write."""

    def save(self, folder: Path) -> None: ...


class Table(TableWriter, TableSampler, Saveable, Protocol):
    """Prioritised replay: it samples by priority ** exponent, and drops the oldest when full."""

    def close(self) -> None: ...


def packed(columns: dict[str, np.ndarray], dtype: np.dtype[Any]) -> np.ndarray:
    """One record for each row of the columns."""
    records = np.empty(len(next(iter(columns.values()))), dtype)
    for name, column in columns.items():
        records[name] = column
    return records


def total_priority(drawn: Sample, exponent: float) -> float:
    """The sum of priority ** exponent over a table, from any one item drawn from it."""
    assert drawn.priorities is not None
    return float(drawn.priorities[-1] ** exponent / drawn.probabilities[-1])


class PriorityCheck:
    """Refuses priorities that would corrupt sampling, and remembers the largest."""

    def __init__(self) -> None:
        self.largest = 1.0

    def check(self, priorities: np.ndarray) -> np.ndarray:
        priorities = np.asarray(priorities, np.float64)
        if priorities.size:
            lowest, highest = priorities.min(), priorities.max()
            if not (lowest >= 0 and highest < np.inf):  # NaN fails both.
                raise ValueError("Priorities must be finite and not negative.")
            self.largest = max(self.largest, float(highest))
        return priorities

    def of_block(self, block: Block) -> np.ndarray:
        if block.priorities is None:
            return np.full(block.items, self.largest)
        return self.check(block.priorities)


class RecentObservations:
    """For each writer, one entry per observation that its later blocks may still point at."""

    def __init__(self) -> None:
        self._windows: dict[int, tuple[int, np.ndarray]] = {}

    def is_repeat(self, block: Block) -> bool:
        oldest, entries = self._windows.get(block.writer, (0, np.empty(0)))
        if block.start > oldest + len(entries):
            raise ValueError(f"An earlier block of writer {block.writer} never arrived.")
        return block.start < oldest + len(entries)

    def count(self, writer: int) -> int:
        return len(self._windows.get(writer, (0, ()))[1])

    def forget(self, writer: int) -> np.ndarray:
        """Lets a writer number from 0 again. Returns the entries that it could still point at."""
        return self._windows.pop(writer, (0, np.empty(0, np.int32)))[1]

    def resolve(self, block: Block, new: np.ndarray) -> tuple[dict[str, np.ndarray], np.ndarray]:
        """The entries that each pointer means, and those that no later block can point at."""
        oldest, entries = self._windows.get(block.writer, (0, new[:0]))
        entries = np.concatenate([entries, new])
        retired = block.keep_from - oldest
        self._windows[block.writer] = (block.keep_from, entries[retired:])
        pointed_at = {name: entries[numbers - oldest] for name, numbers in block.pointers.items()}
        return pointed_at, entries[:retired]


class RolloutQueue:
    """The table of an agent without replay, which holds one block until the learner takes it."""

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
        """Hands over the block. `count` is the number of environments."""
        return Sample(None, np.ones(count), self._waiting.pop())

    def update_priorities(self, keys: Any, priorities: np.ndarray) -> None:
        pass

    def size_on_disk(self) -> int:
        return 0

    def save(self, folder: Path) -> None:
        pass

    def close(self) -> None:
        pass
