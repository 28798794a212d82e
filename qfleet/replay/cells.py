"""The host memory in which a store keeps observations: plain arrays, or LZ4 blocks."""

import inspect
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import llvmlite.binding
import lz4.block
import numpy as np
from numba import types

from qfleet.envs.spec import Observation
from qfleet.replay.table import Layout, packed
from qfleet.system.kernels import kernel

_BYTES_READ_AT_ONCE = 2**25
_HEADER_BYTES = 4  # Python's lz4 writes the size before a block.

# The library's own C function. Its Python wrapper would take the GIL and allocate for each frame.
_decompress_in_c: Any = types.ExternalFunction(
    "LZ4_decompress_safe", types.intc(types.uintp, types.uintp, types.intc, types.intc)
)
_lz4_extension: Any = inspect.getmodule(lz4.block.decompress)
llvmlite.binding.load_library_permanently(_lz4_extension.__file__)


class PlainCells:
    """Observations as they are, in one array for each of their fields."""

    def __init__(self, layout: Layout) -> None:
        self._arrays = {
            name: np.empty((0, *shape), dtype)
            for name, (dtype, shape) in layout.observation.items()
        }

    def grow(self, slots: int) -> None:
        for array in self._arrays.values():
            # In place: a copy would need twice the table's memory for a moment.
            array.resize((slots, *array.shape[1:]), refcheck=False)

    def put(self, slots: np.ndarray, observations: Observation) -> None:
        for name, array in self._arrays.items():
            array[slots] = observations[name]

    def take(self, slots: np.ndarray) -> Observation:
        return {name: array.take(slots, axis=0) for name, array in self._arrays.items()}

    def read(self, slots: np.ndarray, into: Observation) -> None:
        for name, array in self._arrays.items():
            array.take(slots, axis=0, out=into[name], mode="clip")  # Other modes use a buffer.

    def size_on_disk(self, count: int) -> int:
        return sum(array[:count].nbytes for array in self._arrays.values())

    def save(self, folder: Path, count: int) -> None:
        # Numbered, since an observation's keys may hold anything.
        for index, array in enumerate(self._arrays.values()):
            np.save(folder / f"observation-{index}.npy", array[:count])

    def load(self, folder: Path) -> None:
        """Maps what `save` wrote, only to be read."""
        for index, name in enumerate(self._arrays):
            self._arrays[name] = np.load(folder / f"observation-{index}.npy", mmap_mode="r")


class CompressedCells:
    """Observations compressed one by one. LZ4 unpacks an Atari frame in a few microseconds."""

    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self._blobs: list[bytes] = []
        self._places = np.zeros((0, 2), np.uintp)  # The address and length of each blob.

    def grow(self, slots: int) -> None:
        self._blobs += [b""] * (slots - len(self._blobs))
        self._places.resize((slots, 2), refcheck=False)

    def put(self, slots: np.ndarray, observations: Observation) -> None:
        records = packed(observations, self._layout.observation_dtype)
        for index, slot in enumerate(slots.tolist()):
            blob = self._blobs[slot] = lz4.block.compress(records[index : index + 1].tobytes())
            self._places[slot] = np.frombuffer(blob, np.uint8).ctypes.data, len(blob)

    def take(self, slots: np.ndarray) -> Observation:
        arrays = self._layout.observation.items()
        into = {name: np.empty((*slots.shape, *shape), dtype) for name, (dtype, shape) in arrays}
        self.read(slots, into)
        return into

    def read(self, slots: np.ndarray, into: Observation) -> None:
        """Unpacks into contiguous arrays. A lone array is written directly, with no copy."""
        dtype, places = self._layout.observation_dtype, self._places[slots.ravel()]
        first, *others = into.values()
        records = np.empty(slots.shape, dtype) if others else first
        _decompress(places, records.ctypes.data, dtype.itemsize)
        if others:
            for name, array in into.items():
                array[...] = records[name]

    def size_on_disk(self, count: int) -> int:
        return sum(map(len, self._blobs[:count])) + 4 * count

    def save(self, folder: Path, count: int) -> None:
        np.save(folder / "lengths.npy", np.fromiter(map(len, self._blobs), np.uint32, count))
        with (folder / "observations.lz4").open("wb") as file:
            file.writelines(self._blobs[:count])


def frames_per_part(layout: Layout) -> int:
    """How many frames to handle at once, so that going through a table takes little memory."""
    return max(1, _BYTES_READ_AT_ONCE // layout.observation_dtype.itemsize)


def saved_observations(folder: Path, layout: Layout) -> Iterator[Observation]:
    """The observations that either kind of cells saved, in order and a part at a time."""
    part = frames_per_part(layout)
    if (folder / "lengths.npy").exists():
        lengths = np.load(folder / "lengths.npy").tolist()
        with (folder / "observations.lz4").open("rb") as file:
            for start in range(0, len(lengths), part):
                yield _unpacked(list(map(file.read, lengths[start : start + part])), layout)
        return
    arrays = {
        name: np.load(folder / f"observation-{index}.npy", mmap_mode="r")
        for index, name in enumerate(layout.observation)
    }
    for start in range(0, len(next(iter(arrays.values()))), part):
        yield {name: array[start : start + part] for name, array in arrays.items()}


def _unpacked(blobs: list[bytes], layout: Layout) -> Observation:
    data = bytearray().join(map(lz4.block.decompress, blobs))
    records = np.frombuffer(data, layout.observation_dtype)
    return {name: np.ascontiguousarray(records[name]) for name in layout.observation}


@kernel
def _decompress(places: np.ndarray, address: int, size: int) -> None:
    for index in range(len(places)):
        start, length = np.int64(places[index, 0]), np.int64(places[index, 1])
        target = address + index * size
        if _decompress_in_c(start + _HEADER_BYTES, target, length - _HEADER_BYTES, size) != size:
            raise ValueError("A compressed observation is damaged.")
