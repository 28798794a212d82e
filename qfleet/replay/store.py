"""The observation store, which holds each observation once for as long as an item points at it."""

import collections
import math
import mmap
import weakref
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from pathlib import Path
from typing import Any

import numpy as np

from qfleet.envs.spec import Observation
from qfleet.errors import notify
from qfleet.replay.cells import CompressedCells, PlainCells, frames_per_part
from qfleet.replay.device_cells import DeviceCells
from qfleet.replay.ragged_cells import RaggedCells
from qfleet.replay.table import Layout
from qfleet.system.hardware import usable_cores
from qfleet.system.kernels import kernel

_Cells = PlainCells | CompressedCells | RaggedCells

_DRAWS_UNDER_WAY = 4
_MOST_THREADS = 8
_BYTES_PER_TASK = 2**22  # Each task takes the GIL a few times, so it should last far longer.
_WORTH_A_THREAD = 2**19


class ObservationStore:
    """Reference-counted slots, on the host or, while they fit, in `on_device`.

    A ring would be simpler, but it would overwrite what a slow actor's next block points at.
    Freed slots are used before new ones, so memory follows what is stored.
    """

    def __init__(
        self,
        layout: Layout,
        compressed: bool = False,
        reads_ahead: bool = False,
        on_device: DeviceCells | None = None,
    ) -> None:
        self._layout, self._on_device = layout, on_device
        self._kind = CompressedCells if compressed else PlainCells
        self._cells: _Cells = RaggedCells(layout) if layout.is_ragged else self._kind(layout)
        self._readers = Readers(layout) if reads_ahead else None
        self._draws: collections.deque[tuple[np.ndarray, list[Future[None]]]] = collections.deque()
        self._references = np.zeros(0, np.int32)
        self._free = np.empty(0, np.int32)
        self._free_count = 0
        self.slots_used = 0  # The high-water mark.

    def add(self, observations: Observation) -> np.ndarray:
        """Stores observations, each with one reference, and returns their slots."""
        count = len(next(iter(observations.values())))
        reused = min(count, self._free_count)
        fresh = np.arange(self.slots_used, self.slots_used + count - reused, dtype=np.int32)
        self._grow_to(self.slots_used + len(fresh))
        self._free_count -= reused
        self.slots_used += len(fresh)
        slots = np.concatenate([self._free[self._free_count :][:reused], fresh])
        self._references[slots] = 1
        (self._on_device or self._cells).put(slots, observations)
        return slots

    def take(self, pointers: dict[str, np.ndarray]) -> tuple[dict[str, Any], list[Future[None]]]:
        """The observations in each array of slots, and any reads that have yet to fill them."""
        if self._on_device:
            return self._on_device.take(pointers), []
        if isinstance(self._cells, RaggedCells):
            return self._cells.take(pointers), []
        frames = sum(slots.size for slots in pointers.values())
        if not (self._readers and self._readers.is_worthwhile(frames)):
            return {name: self._cells.take(slots) for name, slots in pointers.items()}, []
        if len(self._draws) == _DRAWS_UNDER_WAY:
            slots, reads = self._draws.popleft()
            wait(reads)
            self.release(slots)
        held = np.concatenate(list(pointers.values()), axis=None)
        self.hold(held)  # So that inserts may go on during the reads.
        started = {name: self._readers.start(self._cells.read, x) for name, x in pointers.items()}
        reads = [read for _, reads in started.values() for read in reads]
        self._draws.append((held, reads))
        return {name: arrays for name, (arrays, _) in started.items()}, reads

    def hold(self, slots: np.ndarray) -> None:
        """Adds a reference to each slot."""
        _hold(self._references, slots.ravel())

    def release(self, slots: np.ndarray) -> None:
        """Takes a reference from each slot, and frees those that have none left."""
        self._free_count = _release(self._references, slots.ravel(), self._free, self._free_count)

    def size_on_disk(self) -> int:
        if self._on_device:  # LZ4 adds at most one byte in 255, and a few for each frame.
            return int(self.slots_used * (1.004 * self._layout.observation_dtype.itemsize + 24))
        return self._cells.size_on_disk(self.slots_used)

    def save(self, folder: Path) -> None:
        self._on_host().save(folder, self.slots_used)

    def close(self) -> None:
        if self._readers:
            self._readers.close()

    def _grow_to(self, needed: int) -> None:
        if self._on_device and needed > self._on_device.slots:
            notify("Replay's frames have outgrown their place on the device, and move to the host.")
            self._cells, self._on_device = self._on_host(), None
        if needed > len(self._references):
            slots = needed + needed // 32
            if not self._on_device:
                wait([read for _, reads in self._draws for read in reads])  # The cells may move.
                self._cells.grow(slots)
            self._references.resize(slots, refcheck=False)
            self._free.resize(slots, refcheck=False)

    def _on_host(self) -> _Cells:
        if not self._on_device:
            return self._cells
        cells, part = self._kind(self._layout), frames_per_part(self._layout)
        cells.grow(len(self._references))
        for start in range(0, self.slots_used, part):
            # Every part has one size, so that one program serves.
            slots = np.arange(start, start + part, dtype=np.int32).clip(max=self.slots_used - 1)
            count = min(part, self.slots_used - start)
            frames = {name: np.asarray(x) for name, x in self._on_device.take(slots).items()}
            cells.put(slots[:count], {name: x[:count] for name, x in frames.items()})
        return cells


@kernel
def _hold(references: np.ndarray, slots: np.ndarray) -> None:
    for slot in slots:
        references[slot] += 1


@kernel
def _release(references: np.ndarray, slots: np.ndarray, free: np.ndarray, free_count: int) -> int:
    for slot in slots:
        references[slot] -= 1
        if references[slot] == 0:
            free[free_count] = slot
            free_count += 1
    return free_count


class Readers:
    """Threads that decompress and stack sampled observations ahead of the learner."""

    def __init__(self, layout: Layout) -> None:
        self._layout, self._frame_bytes = layout, layout.observation_dtype.itemsize
        self._threads = ThreadPoolExecutor(min(_MOST_THREADS, usable_cores()), "reader")
        self._unused: dict[int, list[mmap.mmap]] = defaultdict(list)

    def is_worthwhile(self, frames: int) -> bool:
        return frames * self._frame_bytes >= _WORTH_A_THREAD

    def start(
        self, read: Callable[[np.ndarray, Observation], None], slots: np.ndarray
    ) -> tuple[Observation, list[Future[None]]]:
        """Arrays for the observations in [items, frames] slots, and the tasks that fill them."""
        arrays = self._layout.observation.items()
        into = {name: self._buffer((*slots.shape, *shape), kind) for name, (kind, shape) in arrays}
        rows = max(1, _BYTES_PER_TASK // (slots.shape[1] * self._frame_bytes))
        parts = [slice(start, start + rows) for start in range(0, len(slots), rows)]
        return into, [
            self._threads.submit(read, slots[part], {name: x[part] for name, x in into.items()})
            for part in parts
        ]

    def close(self) -> None:
        self._threads.shutdown(cancel_futures=True)

    def _buffer(self, shape: tuple[int, ...], dtype: str) -> np.ndarray:
        """An array whose memory is used again once no view of it is left, JAX's included.

        New memory would cost a page fault for every 4 KB, which is more than filling it.
        """
        count = math.prod(shape)
        size = max(1, count * np.dtype(dtype).itemsize)
        unused = self._unused[size]
        memory = unused.pop() if unused else mmap.mmap(-1, size, access=mmap.ACCESS_COPY)
        array = np.frombuffer(memory, dtype, count)
        weakref.finalize(array, unused.append, memory)
        return array.reshape(shape)
