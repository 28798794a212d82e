"""Holds each observation once, for as long as something points at it."""

import numba
import numpy as np

from qfleet.envs.spec import Observation
from qfleet.replay.table import Layout


class ObservationStore:
    """Reference-counted slots.

    A ring would be simpler, but it would overwrite what a slow actor's next block points at.
    Freed slots are used before new ones, so memory follows what is stored.
    """

    def __init__(self, layout: Layout) -> None:
        slots = 64
        self._arrays = {
            name: np.empty((slots, *shape), dtype)
            for name, (dtype, shape) in layout.observation.items()
        }
        self._references = np.zeros(slots, np.int32)
        self._free = np.empty(slots, np.int32)
        self._free_count = 0
        self.slots_used = 0  # The high-water mark.

    def add(self, observations: Observation) -> np.ndarray:
        """Stores observations, each with one reference, and returns their slots."""
        count = len(next(iter(observations.values())))
        reused = min(count, self._free_count)
        fresh = np.arange(self.slots_used, self.slots_used + count - reused, dtype=np.int32)
        self._free_count -= reused
        self.slots_used += len(fresh)
        self._grow_to(self.slots_used)
        slots = np.concatenate([self._free[self._free_count :][:reused], fresh])
        self._references[slots] = 1
        for name, array in self._arrays.items():
            array[slots] = observations[name]
        return slots

    def hold(self, slots: np.ndarray) -> None:
        _hold(self._references, slots.ravel())

    def release(self, slots: np.ndarray) -> None:
        self._free_count = _release(self._references, slots.ravel(), self._free, self._free_count)

    def gather(self, slots: np.ndarray) -> Observation:
        return {name: array.take(slots, axis=0) for name, array in self._arrays.items()}

    def contents(self) -> Observation:
        """Views of every slot in use, valid until the next `add`."""
        return {name: array[: self.slots_used] for name, array in self._arrays.items()}

    def _grow_to(self, needed: int) -> None:
        if needed > len(self._references):
            slots = needed + needed // 32
            for array in (*self._arrays.values(), self._references, self._free):
                # In place: a copy would need twice the table's memory for a moment.
                array.resize((slots, *array.shape[1:]), refcheck=False)


@numba.njit(cache=True, nogil=True)
def _hold(references: np.ndarray, slots: np.ndarray) -> None:
    for slot in slots:
        references[slot] += 1


@numba.njit(cache=True, nogil=True)
def _release(references: np.ndarray, slots: np.ndarray, free: np.ndarray, free_count: int) -> int:
    for slot in slots:
        references[slot] -= 1
        if references[slot] == 0:
            free[free_count] = slot
            free_count += 1
    return free_count
