"""The table that lives in the learner's process."""

import json
from pathlib import Path

import numpy as np

from qfleet.replay.cells import CompressedCells, PlainCells, saved_observations
from qfleet.replay.store import ObservationStore
from qfleet.replay.sum_tree import SumTree
from qfleet.replay.table import Block, Layout, PriorityGate, RecentObservations, Sample

Columns = dict[str, np.ndarray]


class EmbeddedTable:
    """A ring of items over a store of observations. An item's key is its place in arrival order."""

    def __init__(
        self,
        layout: Layout,
        capacity: int,
        priority_exponent: float,
        seed: int,
        compressed: bool = False,
    ) -> None:
        self._layout = layout
        self._capacity = capacity
        self._exponent = priority_exponent
        self._random = np.random.default_rng(seed)
        self._store = ObservationStore((CompressedCells if compressed else PlainCells)(layout))
        self._recent = RecentObservations()
        self._gate = PriorityGate()
        self._tree = SumTree(capacity)
        self._pointers = {
            name: np.empty((capacity, width), np.int32) for name, width in layout.pointers.items()
        }
        self._fields = {name: np.empty(capacity, dtype) for name, dtype in layout.fields.items()}
        self._priorities = np.empty(capacity)
        self._next_key = 0
        self.dropped_updates = 0

    @staticmethod
    def overhead_per_item(layout: Layout) -> int:
        """In bytes, beside its one observation."""
        fields = sum(np.dtype(dtype).itemsize for dtype in layout.fields.values())
        bookkeeping = 26  # A priority, its tree nodes, a reference count and a free-list entry.
        pointers = 4 * sum(layout.pointers.values())
        return pointers + fields + bookkeeping

    def __len__(self) -> int:
        return min(self._next_key, self._capacity)

    def insert(self, block: Block) -> None:
        priorities = self._gate.of_block(block)
        if self._recent.is_repeat(block):
            return
        pointers, retired = self._recent.resolve(block, self._store.add(block.observations))
        self._add_items(pointers, block.fields, priorities)
        self._store.release(retired)

    def forget(self, writer: int) -> None:
        """Ends a writer's stream, so that no item of its successor can point into it."""
        self._store.release(self._recent.forget(writer))

    def sample(self, count: int) -> Sample:
        if not len(self):
            raise ValueError("Cannot sample from an empty table.")
        if self._tree.total > 0:
            slots = self._tree.find(self._random.random(count))
            probabilities = self._tree.weights(slots) / self._tree.total
        else:
            slots = self._random.integers(len(self), size=count)
            probabilities = np.full(count, 1 / len(self))
        newest = self._next_key - 1
        keys = newest - (newest - slots) % self._capacity
        observations = {
            name: self._store.cells.take(column.take(slots, axis=0))
            for name, column in self._pointers.items()
        }
        fields = {name: column.take(slots, axis=0) for name, column in self._fields.items()}
        priorities = self._priorities.take(slots)
        return Sample(keys.view(np.uint64), probabilities, observations | fields, priorities)

    def update_priorities(self, keys: np.ndarray, priorities: np.ndarray) -> None:
        priorities = self._gate.check(priorities)
        keys = keys.astype(np.int64)
        live = (keys >= self._next_key - len(self)) & (keys < self._next_key)
        self.dropped_updates += len(keys) - int(np.count_nonzero(live))
        self._set_priorities(keys[live] % self._capacity, priorities[live])

    def size_on_disk(self) -> int:
        observations = self._store.cells.size_on_disk(self._store.slots_used)
        return observations + len(self) * self.overhead_per_item(self._layout)

    def save(self, folder: Path) -> None:
        """Writes the contents as one block, oldest item first."""
        order = np.arange(self._next_key - len(self), self._next_key) % self._capacity
        self._store.cells.save(folder, self._store.slots_used)
        columns = self._pointers | self._fields | {"priorities": self._priorities}
        for name, column in columns.items():
            np.save(folder / f"{name}.npy", column[order])
        state = {"largest_priority": self._gate.largest, "random": self._random.bit_generator.state}
        (folder / "table.json").write_text(json.dumps(state))

    def restore(self, folder: Path) -> None:
        """Fills an empty table, whose settings may differ from those of the saved one."""

        def load(name: str) -> np.ndarray:
            return np.load(folder / f"{name}.npy", mmap_mode="r")

        # An empty store hands out its slots in order, so the saved pointers still hold.
        for part in saved_observations(folder, self._layout):
            self._store.add(part)
        pointers = {name: load(name) for name in self._pointers}
        fields = {name: load(name) for name in self._fields}
        self._add_items(pointers, fields, self._gate.check(load("priorities")))
        self._store.release(np.arange(self._store.slots_used, dtype=np.int32))
        state = json.loads((folder / "table.json").read_text())
        self._gate.largest = state["largest_priority"]
        self._random.bit_generator.state = state["random"]

    def close(self) -> None:
        pass

    def _add_items(self, pointers: Columns, fields: Columns, priorities: np.ndarray) -> None:
        kept = slice(-self._capacity, None)  # A block may be larger than the whole table.
        slots = np.arange(self._next_key, self._next_key + len(priorities))[kept] % self._capacity
        overwritten = slots[slots < len(self)]
        for name, column in self._pointers.items():
            self._store.hold(pointers[name][kept])
            self._store.release(column[overwritten])
            column[slots] = pointers[name][kept]
        for name, values in self._fields.items():
            values[slots] = fields[name][kept]
        self._set_priorities(slots, priorities[kept])
        self._next_key += len(priorities)

    def _set_priorities(self, slots: np.ndarray, priorities: np.ndarray) -> None:
        self._priorities[slots] = priorities
        self._tree.set(slots, priorities**self._exponent)
