"""The host memory for observations with ragged arrays, each of which takes only its own rows."""

import dataclasses
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from qfleet.envs.ragged import is_ragged, padded_length, used_lengths
from qfleet.envs.spec import Observation
from qfleet.replay.cells import PlainCells
from qfleet.replay.table import Layout

_READ_AT_ONCE = 1024  # Observations.


class _Rows:
    """One ragged array of each slot, end to end. Row 0 is all zeros, and stands for padding."""

    def __init__(self, dtype: str, shape: tuple[int, ...]) -> None:
        self.axis = shape[0]
        self.rows = np.zeros((1, *shape[1:]), dtype)
        self.starts, self.lengths = np.zeros(0, np.int64), np.zeros(0, np.int64)
        self._end = 1

    def put(self, slots: np.ndarray, padded: np.ndarray) -> None:
        lengths = used_lengths(padded)
        rows = padded[np.arange(padded.shape[1]) < lengths[:, None]]
        self.lengths[slots] = 0
        if self._end + len(rows) > len(self.rows):
            self.repack(spare=len(rows) + int(self.lengths.sum()) // 2)
        self.starts[slots], self.lengths[slots] = self._end + lengths.cumsum() - lengths, lengths
        self.rows[self._end : self._end + len(rows)] = rows
        self._end += len(rows)

    def take(self, slots: np.ndarray, length: int) -> np.ndarray:
        places = np.arange(length)
        is_row = places < self.lengths[slots][..., None]
        return self.rows.take((self.starts[slots][..., None] + places) * is_row, axis=0)

    def repack(self, spare: int) -> None:
        """Leaves out the rows of observations that have been replaced."""
        starts, self._end = 1 + self.lengths.cumsum() - self.lengths, 1 + int(self.lengths.sum())
        sources = np.repeat(self.starts - starts, self.lengths) + np.arange(1, self._end)
        rows = np.zeros((self._end + spare, *self.rows.shape[1:]), self.rows.dtype)
        self.rows.take(sources, axis=0, out=rows[1 : self._end], mode="clip")
        self.rows, self.starts = rows, starts


class RaggedCells:
    """Observations with their padding taken off. A draw is padded to its own longest list."""

    def __init__(self, layout: Layout) -> None:
        fixed = {name: x for name, x in layout.observation.items() if not is_ragged(x[1])}
        self._fixed = PlainCells(dataclasses.replace(layout, observation=fixed))
        self._ragged = {x: _Rows(*y) for x, y in layout.observation.items() if x not in fixed}

    def grow(self, slots: int) -> None:
        self._fixed.grow(slots)
        for each in self._ragged.values():
            more = (0, slots - len(each.starts))
            each.starts, each.lengths = np.pad(each.starts, more), np.pad(each.lengths, more)

    def put(self, slots: np.ndarray, observations: Observation) -> None:
        self._fixed.put(slots, observations)
        for name, each in self._ragged.items():
            each.put(slots, observations[name])

    def take(self, pointers: dict[str, np.ndarray]) -> dict[str, Observation]:
        """The observations in each array of slots, all padded alike."""
        drawn = np.concatenate(list(pointers.values()), axis=None)
        lengths: dict[int, int] = {}
        for each in self._ragged.values():
            longest = padded_length(int(each.lengths[drawn].max()))
            lengths[each.axis] = max(lengths.get(each.axis, 0), longest)
        return {
            pointer: self._fixed.take(slots)
            | {name: x.take(slots, lengths[x.axis]) for name, x in self._ragged.items()}
            for pointer, slots in pointers.items()
        }

    def size_on_disk(self, count: int) -> int:
        ragged = sum(x.rows[0].nbytes * x.lengths.sum() + 8 * count for x in self._ragged.values())
        return self._fixed.size_on_disk(count) + int(ragged)

    def save(self, folder: Path, count: int) -> None:
        self._fixed.save(folder, count)
        for index, each in enumerate(self._ragged.values()):
            each.repack(spare=0)
            np.save(folder / f"rows-{index}.npy", each.rows)
            np.save(folder / f"row-counts-{index}.npy", each.lengths[:count])

    def read_saved(self, folder: Path) -> Iterator[Observation]:
        """Maps what `save` wrote into these cells, and gives it in order, a part at a time."""
        for index, each in enumerate(self._ragged.values()):
            each.rows = np.load(folder / f"rows-{index}.npy", mmap_mode="r")
            each.lengths = np.load(folder / f"row-counts-{index}.npy")
            each.starts, count = 1 + each.lengths.cumsum() - each.lengths, len(each.lengths)
        self._fixed.load(folder)
        for start in range(0, count, _READ_AT_ONCE):
            yield self.take({"part": np.arange(start, min(count, start + _READ_AT_ONCE))})["part"]
