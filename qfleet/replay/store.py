"""Holds each observation once, for as long as something points at it."""

import numba
import numpy as np

from qfleet.envs.spec import Observation
from qfleet.replay.cells import CompressedCells, PlainCells


class ObservationStore:
    """Reference-counted slots.

    A ring would be simpler, but it would overwrite what a slow actor's next block points at.
    Freed slots are used before new ones, so memory follows what is stored.
    """

    def __init__(self, cells: PlainCells | CompressedCells) -> None:
        self.cells = cells
        self._references = np.zeros(0, np.int32)
        self._free = np.empty(0, np.int32)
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
        self.cells.put(slots, observations)
        return slots

    def hold(self, slots: np.ndarray) -> None:
        _hold(self._references, slots.ravel())

    def release(self, slots: np.ndarray) -> None:
        self._free_count = _release(self._references, slots.ravel(), self._free, self._free_count)

    def _grow_to(self, needed: int) -> None:
        if needed > len(self._references):
            slots = needed + needed // 32
            self.cells.grow(slots)
            self._references.resize(slots, refcheck=False)
            self._free.resize(slots, refcheck=False)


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
