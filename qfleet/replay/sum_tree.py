"""A wide sum tree, compiled with Numba."""

import numba
import numpy as np

# Children per node. Eight doubles fill one cache line, so a level costs one miss.
_WIDTH = 8


class SumTree:
    """Draws slots in proportion to their weights.

    A parent is always summed afresh from its children, never adjusted by a difference, so
    rounding errors cannot build up however many updates there are.
    """

    def __init__(self, capacity: int) -> None:
        sizes = [-(-capacity // _WIDTH) * _WIDTH]
        while sizes[-1] > _WIDTH:
            sizes.append(-(-sizes[-1] // _WIDTH**2) * _WIDTH)
        self._level_starts = np.cumsum([0, *sizes])  # Leaves first; the root is the last node.
        self._nodes = np.zeros(sum(sizes) + 1)

    @property
    def total(self) -> float:
        return float(self._nodes[-1])

    def weights(self, slots: np.ndarray) -> np.ndarray:
        return self._nodes[slots]

    def set(self, slots: np.ndarray, weights: np.ndarray) -> None:
        """Where a slot is named twice, the later weight holds."""
        _set(self._nodes, self._level_starts, slots, weights)

    def find(self, fractions: np.ndarray) -> np.ndarray:
        """The slot that lies at each fraction of the total. Never one of weight zero."""
        return _find(self._nodes, self._level_starts, fractions * self.total)


@numba.njit(cache=True, nogil=True)
def _set(nodes: np.ndarray, starts: np.ndarray, slots: np.ndarray, weights: np.ndarray) -> None:
    for i in range(len(slots)):
        nodes[slots[i]] = weights[i]
    indices = slots.copy()
    for level in range(len(starts) - 1):
        for i in range(len(indices)):
            parent = indices[i] // _WIDTH
            first_child = starts[level] + parent * _WIDTH
            total = 0.0
            for child in range(_WIDTH):
                total += nodes[first_child + child]
            nodes[starts[level + 1] + parent] = total
            indices[i] = parent


@numba.njit(cache=True, nogil=True)
def _find(nodes: np.ndarray, starts: np.ndarray, targets: np.ndarray) -> np.ndarray:
    # Level by level, and counting instead of branching, so that the processor overlaps draws.
    indices = np.zeros(len(targets), np.int64)
    sums = np.zeros(_WIDTH + 1)
    for level in range(len(starts) - 2, -1, -1):
        for i in range(len(targets)):
            first_child = np.uint64(starts[level] + indices[i] * _WIDTH)
            target, running, chosen = targets[i], 0.0, 0
            for child in range(_WIDTH):
                running += nodes[first_child + np.uint64(child)]
                sums[child + 1] = running
                chosen += running <= target
            if chosen == _WIDTH:  # Rounding took the target past the end.
                chosen -= 1
                while nodes[first_child + np.uint64(chosen)] == 0.0:
                    chosen -= 1
            targets[i] = target - sums[chosen]
            indices[i] = indices[i] * _WIDTH + chosen
    return indices
