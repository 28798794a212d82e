"""The table that lives in the learner's process."""

import json
from pathlib import Path
from typing import Any

import numpy as np

from qfleet.config.settings import LearningSettings
from qfleet.errors import InputError
from qfleet.replay.cells import saved_observations
from qfleet.replay.ragged_cells import RaggedCells
from qfleet.replay.store import ObservationStore
from qfleet.replay.sum_tree import SumTree
from qfleet.replay.table import Block, Layout, PriorityCheck, RecentObservations, Sample
from qfleet.seeds import derive_seed
from qfleet.system.kernels import kernel

Columns = dict[str, np.ndarray]
_PRIORITY = "priorities"


class EmbeddedTable:
    """A ring of items over a store of observations. An item's key is its place in arrival order."""

    def __init__(
        self,
        layout: Layout,
        capacity: int,
        priority_exponent: float,
        seed: int,
        store: ObservationStore | None = None,
    ) -> None:
        self._layout = layout
        self._capacity = capacity
        self._exponent = priority_exponent
        self._random = np.random.default_rng(seed)
        self._store = store or ObservationStore(layout)
        self._recent = RecentObservations()
        self._priority_check = PriorityCheck()
        self._tree = SumTree(capacity)
        self._items = np.empty(capacity, _item_dtype(layout))
        self._priorities = self._items[_PRIORITY]
        self._next_key = 0
        self.dropped_updates = 0

    @staticmethod
    def overhead_per_item(layout: Layout) -> int:
        """The bytes that an item takes beside its one observation."""
        bookkeeping = 18  # Its tree nodes, a reference count and a free-list entry.
        return _item_dtype(layout).itemsize + bookkeeping

    def __len__(self) -> int:
        return min(self._next_key, self._capacity)

    def insert(self, block: Block) -> None:
        priorities = self._priority_check.of_block(block)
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
        if total := self._tree.total:
            slots, weights = self._tree.find(self._random.random(count))
            probabilities = weights / total
        else:
            slots = self._random.integers(len(self), size=count)
            probabilities = np.full(count, 1 / len(self))
        items = self._items.take(slots)
        data, reads = self._store.take({name: items[name] for name in self._layout.pointers})
        data |= {name: items[name] for name in self._layout.fields}
        keys = _keys_of(slots, self._next_key, self._capacity)
        return Sample(keys, probabilities, data, items[_PRIORITY], reads)

    def update_priorities(self, keys: np.ndarray, priorities: np.ndarray) -> None:
        priorities = self._priority_check.check(priorities)
        slots, priorities = _still_held(keys, priorities, self._next_key, self._capacity)
        self.dropped_updates += len(keys) - len(slots)
        self._set_priorities(slots, priorities)

    def size_on_disk(self) -> int:
        return self._store.size_on_disk() + len(self) * self.overhead_per_item(self._layout)

    def save(self, folder: Path) -> None:
        """Writes the contents as one block, oldest item first."""
        order = np.arange(self._next_key - len(self), self._next_key) % self._capacity
        self._store.save(folder)
        for name in (*self._layout.pointers, *self._layout.fields, _PRIORITY):
            np.save(folder / f"{name}.npy", self._items[name][order])
        state = {
            "largest_priority": self._priority_check.largest,
            "random": self._random.bit_generator.state,
        }
        (folder / "table.json").write_text(json.dumps(state))

    def restore(self, folder: Path) -> None:
        """Fills an empty table, whose settings may differ from those of the saved one."""

        def load(name: str) -> np.ndarray:
            return np.load(folder / f"{name}.npy", mmap_mode="r")

        # An empty store hands out its slots in order, so the saved pointers still hold.
        layout = self._layout
        read = RaggedCells(layout).read_saved if layout.is_ragged else None
        for part in read(folder) if read else saved_observations(folder, layout):
            self._store.add(part)
        pointers = {name: load(name) for name in self._layout.pointers}
        for name, slots in pointers.items():  # The store's kernels check no bounds.
            if slots.size and not 0 <= slots.min() <= slots.max() < self._store.slots_used:
                raise InputError(
                    f"{folder / name}.npy points at observations that were not saved with it. "
                    "Delete its folder, and the table will refill."
                )
        fields = {name: load(name) for name in self._layout.fields}
        self._add_items(pointers, fields, self._priority_check.check(load(_PRIORITY)))
        self._store.release(np.arange(self._store.slots_used, dtype=np.int32))
        state = json.loads((folder / "table.json").read_text())
        self._priority_check.largest = state["largest_priority"]
        self._random.bit_generator.state = state["random"]

    def close(self) -> None:
        self._store.close()

    def _add_items(self, pointers: Columns, fields: Columns, priorities: np.ndarray) -> None:
        done = 0
        while done < len(priorities):  # Once for each time that they reach the ring's end.
            first = self._next_key % self._capacity
            count = min(len(priorities) - done, self._capacity - first)
            items, part = self._items[first : first + count], slice(done, done + count)
            for name, column in pointers.items():
                self._store.hold(column[part])
                if self._next_key >= self._capacity:
                    self._store.release(items[name])
                items[name] = column[part]
            for name in self._layout.fields:
                items[name] = fields[name][part]
            self._set_priorities(np.arange(first, first + count), priorities[part])
            self._next_key += count
            done += count

    def _set_priorities(self, slots: np.ndarray, priorities: np.ndarray) -> None:
        self._priorities[slots] = priorities
        self._tree.set(slots, priorities**self._exponent)


def open_embedded_table(
    settings: LearningSettings,
    layout: Layout,
    saved: Path | None = None,
    store: ObservationStore | None = None,
) -> EmbeddedTable:
    """A table as the settings ask, filled from the folder `saved`.

    It keeps its observations in `store`, by default a simple one on the host.
    """
    capacity = layout.items_for(settings.max_replay_size)
    seed = derive_seed(settings.seed, "table")
    store = store or ObservationStore(layout, settings.replay_compression)
    table = EmbeddedTable(layout, capacity, settings.priority_exponent, seed, store)
    if saved:
        table.restore(saved)
    return table


def _item_dtype(layout: Layout) -> np.dtype[Any]:
    """An item as one record, so that drawing it costs one cache miss, not one for each field."""
    pointers = [(name, np.int32, (width,)) for name, width in layout.pointers.items()]
    return np.dtype([(_PRIORITY, np.float64), *pointers, *layout.fields.items()], align=True)


@kernel
def _keys_of(slots: np.ndarray, next_key: int, capacity: int) -> np.ndarray:
    laps, end = divmod(next_key, capacity)
    return (slots + capacity * (laps - (slots >= end))).astype(np.uint64)


@kernel
def _still_held(
    keys: np.ndarray, priorities: np.ndarray, next_key: int, capacity: int
) -> tuple[np.ndarray, np.ndarray]:
    """The slots and priorities of the keys whose items have not been removed."""
    keys = keys.astype(np.int64)
    is_held = (keys >= max(0, next_key - capacity)) & (keys < next_key)
    return keys[is_held] % capacity, priorities[is_held]
