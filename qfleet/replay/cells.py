"""Where observations lie: in arrays as they are, or compressed one by one."""

from collections.abc import Iterator
from pathlib import Path

import lz4.block
import numpy as np

from qfleet.envs.spec import Observation
from qfleet.replay.table import Layout, packed

_BYTES_READ_AT_ONCE = 2**25


class PlainCells:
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

    def size_on_disk(self, count: int) -> int:
        return sum(array[:count].nbytes for array in self._arrays.values())

    def save(self, folder: Path, count: int) -> None:
        # Numbered, since an observation's keys may hold anything.
        for index, array in enumerate(self._arrays.values()):
            np.save(folder / f"observation-{index}.npy", array[:count])


class CompressedCells:
    """LZ4, which unpacks an Atari frame in a few microseconds."""

    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self._blobs: list[bytes] = []

    def grow(self, slots: int) -> None:
        self._blobs += [b""] * (slots - len(self._blobs))

    def put(self, slots: np.ndarray, observations: Observation) -> None:
        records = packed(observations, self._layout.observation_dtype)
        for index, slot in enumerate(slots.tolist()):
            self._blobs[slot] = lz4.block.compress(records[index : index + 1].tobytes())

    def take(self, slots: np.ndarray) -> Observation:
        records = _unpacked([self._blobs[slot] for slot in slots.ravel().tolist()], self._layout)
        return {name: x.reshape(*slots.shape, *x.shape[1:]) for name, x in records.items()}

    def size_on_disk(self, count: int) -> int:
        return sum(map(len, self._blobs[:count])) + 4 * count

    def save(self, folder: Path, count: int) -> None:
        np.save(folder / "lengths.npy", np.fromiter(map(len, self._blobs), np.uint32, count))
        with (folder / "observations.lz4").open("wb") as file:
            file.writelines(self._blobs[:count])


def saved_observations(folder: Path, layout: Layout) -> Iterator[Observation]:
    """What either kind saved, in order and a part at a time."""
    part = max(1, _BYTES_READ_AT_ONCE // layout.observation_dtype.itemsize)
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
