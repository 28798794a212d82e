"""A wide sum tree, compiled with Numba."""

import numpy as np

from qfleet.system.kernels import kernel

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
        spare = np.zeros(sum(sizes) + _WIDTH)
        self._nodes = spare[-spare.ctypes.data % (8 * _WIDTH) // 8 :][: sum(sizes) + 1]  # Aligned.

    @property
    def total(self) -> float:
        return float(self._nodes[-1])

    def set(self, slots: np.ndarray, weights: np.ndarray) -> None:
        """Where a slot is named twice, the later weight holds."""
        _set(self._nodes, self._level_starts, slots, weights)

    def find(self, fractions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The slot that lies at each fraction of the total, and its weight, which is never 0."""
        return _find(self._nodes, self._level_starts, fractions)


@kernel
def _set(nodes: np.ndarray, starts: np.ndarray, slots: np.ndarray, weights: np.ndarray) -> None:
    indices = slots.astype(np.uint64)  # Numba would check a signed index for being negative.
    for i in range(len(indices)):
        nodes[indices[i]] = weights[i]
    for level in range(len(starts) - 1):
        children = nodes[starts[level] : starts[level + 1]].reshape(-1, _WIDTH)
        parents = nodes[starts[level + 1] :]
        if len(children) < len(indices):  # Near the root, summing every node is less work.
            indices = np.arange(len(children)).astype(np.uint64) * np.uint64(_WIDTH)
        for i in range(len(indices)):
            parent = indices[i] = indices[i] // np.uint64(_WIDTH)
            total = 0.0
            for child in range(_WIDTH):
                total += children[parent, child]
            parents[parent] = total


@kernel
def _find(
    nodes: np.ndarray, starts: np.ndarray, fractions: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    # Level by level, and counting instead of branching, so that the processor overlaps draws.
    targets, indices = fractions * nodes[-1], np.zeros(len(fractions), np.uint64)
    sums, fetched = np.zeros(_WIDTH + 1), np.empty(len(targets))
    for level in range(len(starts) - 2, -1, -1):
        children = nodes[starts[level] : starts[level + 1]].reshape(-1, _WIDTH)
        # Nothing reads `fetched`. So short a loop has many cache misses under way at once, which
        # saves over a quarter of the time with a million slots.
        for i in range(len(targets)):
            fetched[i] = children[indices[i], 0]
        for i in range(len(targets)):
            parent, target, running, chosen = indices[i], targets[i], 0.0, 0
            for child in range(_WIDTH):
                running += children[parent, child]
                sums[child + 1] = running
                chosen += running <= target
            if chosen == _WIDTH:  # Rounding took the target past the end.
                chosen -= 1
                while children[parent, chosen] == 0.0:
                    chosen -= 1
            targets[i] = target - sums[np.uint64(chosen)]
            indices[i] = parent * np.uint64(_WIDTH) + np.uint64(chosen)
    return indices.view(np.int64), nodes[indices]
