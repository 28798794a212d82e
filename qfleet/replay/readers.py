"""Threads that decompress and stack sampled observations ahead of the learner."""

import math
import mmap
import weakref
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import numpy as np

from qfleet.envs.spec import Observation
from qfleet.replay.table import Layout
from qfleet.system.hardware import usable_cores

_MOST_THREADS = 8
_BYTES_PER_TASK = 2**22  # Each task takes the GIL a few times, so it should last far longer.
_WORTH_A_THREAD = 2**19


class Readers:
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

    def _buffer(self, shape: tuple[int, ...], dtype: Any) -> np.ndarray:
        """Its memory is used again once no view is left, JAX's included.

        New memory would cost a page fault for every 4 KB, which is more than filling it.
        """
        count = math.prod(shape)
        unused = self._unused[size := max(1, count * np.dtype(dtype).itemsize)]
        memory = unused.pop() if unused else mmap.mmap(-1, size, access=mmap.ACCESS_COPY)
        array = np.frombuffer(memory, dtype, count)
        weakref.finalize(array, unused.append, memory)
        return array.reshape(shape)
