"""The two forms in which items go to a Reverb server. Both come back as packed rows of bytes."""

import contextlib
from typing import Any

import numpy as np

from qfleet.launchpad_extra import import_launchpad_module
from qfleet.replay.table import Block, Layout, PriorityGate, RecentObservations, packed

TABLE = "replay"
_SMALLEST_FRAME = 256  # Bytes. Below this, a chunk of its own costs more than sending copies.
_ROWS_PER_CHUNK = 16
_BYTES_PER_ITEM, _BYTES_PER_COLUMN = 1000, 200  # Roughly what Reverb itself keeps.


def is_streamed(layout: Layout) -> bool:
    return layout.observation_dtype.itemsize >= _SMALLEST_FRAME


def items_for(layout: Layout) -> "Rows":
    return Streams(layout) if is_streamed(layout) else Rows(layout)


class Rows:
    """Each item is one row, with copies of its observations. Small ones are fastest so."""

    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        pointers = [(name, layout.observation_dtype, (n,)) for name, n in layout.pointers.items()]
        self._dtype = np.dtype([*pointers, *layout.fields.items()])
        self._recent = RecentObservations()
        self._writers: dict[Any, Any] = {}
        self.gate = PriorityGate()

    @property
    def bytes_per_item(self) -> int:
        return self._dtype.itemsize + _BYTES_PER_ITEM

    @property
    def bytes_per_record(self) -> int:
        """Roughly what an item adds to the one protobuf in which Reverb saves them all."""
        columns = 1 + is_streamed(self._layout) * sum(self._layout.pointers.values())
        return 50 + 21 * columns

    def shard_of(self, block: Block, turn: int) -> int:
        return turn

    def insert(self, block: Block, client: Any) -> None:
        """Waits for as long as the server is away."""
        priorities = self.gate.of_block(block)
        if not self._recent.is_repeat(block):
            observations = packed(block.observations, self._layout.observation_dtype)
            self._write(block, observations, priorities.tolist(), client)

    def dataset(self, address: str, **options: Any) -> Any:
        reverb, tf = import_launchpad_module("reverb"), import_launchpad_module("tensorflow")
        shape = tf.TensorShape([self._dtype.itemsize])
        return reverb.TimestepDataset(address, TABLE, tf.uint8, shape, **options)

    def as_rows(self, batch: Any) -> Any:
        """From a batch of the dataset, in TensorFlow."""
        return batch

    def unpack(self, drawn: np.ndarray) -> dict[str, Any]:
        rows = drawn.view(self._dtype)[:, 0]
        observations = {
            pointer: {name: rows[pointer][name].copy() for name in self._layout.observation}
            for pointer in self._layout.pointers
        }
        return observations | {name: rows[name].copy() for name in self._layout.fields}

    def close(self) -> None:
        while self._writers:
            with contextlib.suppress(RuntimeError):  # The server may have gone first.
                self._close(self._writers.popitem()[1])

    def _write(self, block: Block, new: np.ndarray, priorities: list[float], client: Any) -> None:
        if client not in self._writers:
            # Rows share chunks, which halves the cost of an insert. A sample fetches its whole
            # chunk, though, so large rows go alone.
            chunk = max(1, min(_ROWS_PER_CHUNK, 1024 // self._dtype.itemsize))
            self._writers[client] = client.writer(
                chunk, chunk_length=chunk, max_in_flight_items=None
            )
        writer = self._writers[client]
        rows = packed(self._recent.resolve(block, new)[0] | block.fields, self._dtype)
        for row, priority in zip(_as_bytes(rows), priorities, strict=True):
            writer.append(row)
            writer.create_item(TABLE, 1, priority)
        # The first flush only sends what is pending; the second waits until the server has it.
        writer.flush()
        writer.flush()

    def _close(self, writer: Any) -> None:
        writer.close(retry_on_unavailable=False)


class Streams(Rows):
    """Each frame is sent once, as a compressed chunk to which items refer."""

    def __init__(self, layout: Layout) -> None:
        super().__init__(layout)
        self._fields = np.dtype([*layout.fields.items()])
        # A column for each frame: within one, Reverb takes a repeated frame for the next in line.
        frames = [layout.observation_dtype.itemsize] * sum(layout.pointers.values())
        self._widths = [*frames, self._fields.itemsize]
        self._kept: dict[int, int] = {}

    @property
    def bytes_per_item(self) -> int:
        return sum(self._widths[-2:]) + _BYTES_PER_ITEM + len(self._widths) * _BYTES_PER_COLUMN

    def shard_of(self, block: Block, turn: int) -> int:
        """A stream stays on one server, since its items refer to frames of earlier blocks."""
        return block.writer

    def dataset(self, address: str, **options: Any) -> Any:
        reverb, tf = import_launchpad_module("reverb"), import_launchpad_module("tensorflow")
        shapes = tuple(tf.TensorShape([width]) for width in self._widths)
        return reverb.TrajectoryDataset(
            address, TABLE, (tf.uint8,) * len(shapes), shapes, **options
        )

    def as_rows(self, batch: Any) -> Any:
        return import_launchpad_module("tensorflow").concat(batch, axis=1)

    def _write(self, block: Block, new: np.ndarray, priorities: list[float], client: Any) -> None:
        # Reverb's Python writer finds a frame by its age, at several times the cost. The one
        # inside it hands out references.
        writer = self._writer_of(block, len(new), client)._writer
        references = np.empty(len(new), object)
        references[:] = [writer.Append([frame, None])[0] for frame in _as_bytes(new)]
        pointers = self._recent.resolve(block, references)[0]
        frames = np.concatenate([pointers[name] for name in self._layout.pointers], axis=1)
        fields = _as_bytes(packed(block.fields, self._fields))
        for columns, row, priority in zip(
            frames[..., None].tolist(), fields, priorities, strict=True
        ):
            columns.append(writer.Append([None, row])[1:])
            writer.CreateItem(TABLE, priority, columns, [True] * len(columns))
        writer.Flush(0, -1)

    def _writer_of(self, block: Block, new: int, client: Any) -> Any:
        """It keeps as many frames alive as this block can point at."""
        options = import_launchpad_module("reverb").pybind.ConstantChunkerOptions
        if block.writer not in self._writers:
            writer = self._writers[block.writer] = client.trajectory_writer(_ROWS_PER_CHUNK)
            writer._writer.ConfigureChunker(1, options(_ROWS_PER_CHUNK, _ROWS_PER_CHUNK))
        writer, reach = self._writers[block.writer], self._recent.count(block.writer) + new
        if reach > self._kept.get(block.writer, 0):
            self._kept[block.writer] = reach
            writer._writer.ConfigureChunker(0, options(1, reach))
        return writer

    def _close(self, writer: Any) -> None:
        writer.close()


def _as_bytes(records: np.ndarray) -> np.ndarray:
    return records.view(np.uint8).reshape(len(records), records.itemsize)
