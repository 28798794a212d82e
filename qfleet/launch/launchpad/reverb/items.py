"""The two forms in which items go to a Reverb server, and come back."""

import contextlib
from typing import Any

import numpy as np

from qfleet.launch.launchpad.extra import reverb_library
from qfleet.launch.launchpad.reverb.inserts import insert_request
from qfleet.replay.table import Block, Layout, PriorityCheck, RecentObservations, packed

TABLE = "replay"
_SMALLEST_FRAME = 256  # Bytes. Below this, a chunk of its own costs more than sending copies.
ROWS_PER_CHUNK = 16
_BYTES_PER_ITEM, _BYTES_PER_COLUMN = 1000, 200  # Roughly what Reverb itself keeps.
_MOST_PENDING = 48  # Items. From 50, Reverb's writer prints a warning for every tenth.
_ROWS_PER_REQUEST = 4096
_ALIGNMENT = 64


def is_streamed(layout: Layout) -> bool:
    return layout.observation_dtype.itemsize >= _SMALLEST_FRAME


def items_for(layout: Layout) -> "Rows":
    return Streams(layout) if is_streamed(layout) else Rows(layout)


class Batch:
    """Room for sampled items. `parts` lists the dtypes of their columns, and how many have each."""

    def __init__(self, count: int, parts: list[tuple[np.dtype[Any], int]]) -> None:
        self.keys = np.empty(count, np.uint64)
        self.probabilities, self.priorities = np.empty((2, count))
        sizes = [count * repeats * dtype.itemsize for dtype, repeats in parts]
        starts = np.cumsum([0, *(-(-size // _ALIGNMENT) * _ALIGNMENT for size in sizes)]).tolist()
        self.data = np.empty(starts.pop(), np.uint8)
        self.parts, columns = [], []
        for (dtype, repeats), start, size in zip(parts, starts, sizes, strict=True):
            self.parts.append(self.data[start : start + size].view(dtype).reshape(count, repeats))
            width = dtype.itemsize
            columns += [(start + n * width, repeats * width, width) for n in range(repeats)]
        self.columns = np.array(columns)  # Where each starts in `data`, its stride and its width.


class Rows:
    """Each item is one row, with copies of its observations. Small ones are fastest so."""

    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        pointers = [(name, layout.observation_dtype, (n,)) for name, n in layout.pointers.items()]
        self._dtype = np.dtype([*pointers, *layout.fields.items()])
        self._recent = RecentObservations()
        self.priority_check = PriorityCheck()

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
        """`client` is a `ReverbClient`. Waits for as long as its server is away."""
        priorities = self.priority_check.of_block(block)
        if not self._recent.is_repeat(block):
            observations = packed(block.observations, self._layout.observation_dtype)
            self._write(block, observations, priorities, client)

    def empty_batch(self, count: int) -> Batch:
        return Batch(count, [(self._dtype, 1)])

    def unpack(self, batch: Batch) -> dict[str, Any]:
        rows = batch.parts[0][:, 0]
        return self._arrays([rows[pointer] for pointer in self._layout.pointers], rows)

    def close(self) -> None:
        pass

    def _arrays(self, observations: list[np.ndarray], fields: np.ndarray) -> dict[str, Any]:
        stacks = {
            pointer: {
                name: np.require(stack[name], None, ["C", "A"]) for name in self._layout.observation
            }
            for pointer, stack in zip(self._layout.pointers, observations, strict=True)
        }
        return stacks | {name: fields[name].copy() for name in self._layout.fields}

    def _write(self, block: Block, new: np.ndarray, priorities: np.ndarray, client: Any) -> None:
        rows = _as_bytes(packed(self._recent.resolve(block, new)[0] | block.fields, self._dtype))
        # Rows share chunks, which saves memory. A sample fetches its whole chunk, though, so
        # large rows go alone.
        per_chunk = max(1, min(ROWS_PER_CHUNK, 1024 // self._dtype.itemsize))
        for start in range(0, len(rows), _ROWS_PER_REQUEST):
            part = slice(start, start + _ROWS_PER_REQUEST)
            request = insert_request(TABLE, rows[part], priorities[part], per_chunk)
            client.send_items(request, len(rows[part]))


class Streams(Rows):
    """Each frame is sent once, as a compressed chunk to which items refer."""

    def __init__(self, layout: Layout) -> None:
        super().__init__(layout)
        self._fields = np.dtype([*layout.fields.items()])
        self._writers: dict[int, Any] = {}
        self._kept: dict[int, int] = {}

    @property
    def bytes_per_item(self) -> int:
        own = self._layout.period * self._layout.observation_dtype.itemsize + self._fields.itemsize
        columns = sum(self._layout.pointers.values()) + 1
        return own + _BYTES_PER_ITEM + columns * _BYTES_PER_COLUMN

    def shard_of(self, block: Block, turn: int) -> int:
        """A stream stays on one server, since its items refer to frames of earlier blocks."""
        return block.writer

    def empty_batch(self, count: int) -> Batch:
        stacks = [(self._layout.observation_dtype, n) for n in self._layout.pointers.values()]
        return Batch(count, [*stacks, (self._fields, 1)])

    def unpack(self, batch: Batch) -> dict[str, Any]:
        return self._arrays(batch.parts[:-1], batch.parts[-1][:, 0])

    def close(self) -> None:
        while self._writers:
            with contextlib.suppress(RuntimeError):  # The server may have gone first.
                self._writers.popitem()[1].Close()

    def _write(self, block: Block, new: np.ndarray, priorities: np.ndarray, client: Any) -> None:
        writer = self._writer_of(block, len(new), client)
        references = np.empty(len(new), object)
        references[:] = [writer.Append([frame, None])[0] for frame in _as_bytes(new)]
        pointers = self._recent.resolve(block, references)[0]
        # A column for each frame: within one, Reverb takes a repeated frame for the next in line.
        frames = np.concatenate([pointers[name] for name in self._layout.pointers], axis=1)
        fields = _as_bytes(packed(block.fields, self._fields))
        items = zip(frames[..., None].tolist(), fields, priorities.tolist(), strict=True)
        for count, (columns, row, priority) in enumerate(items, start=1):
            columns.append(writer.Append([None, row])[1:])
            writer.CreateItem(TABLE, priority, columns, [True] * len(columns))
            if count % _MOST_PENDING == 0:
                writer.Flush(0, -1)
        writer.EndEpisode(False, None)  # A flush that also resets its 32-bit count of steps.

    def _writer_of(self, block: Block, new: int, client: Any) -> Any:
        """It keeps as many frames alive as this block can point at."""
        options = reverb_library().ConstantChunkerOptions
        if block.writer not in self._writers:
            self._writers[block.writer] = client.new_writer(options(ROWS_PER_CHUNK, ROWS_PER_CHUNK))
        writer, reach = self._writers[block.writer], self._recent.count(block.writer) + new
        if reach > self._kept.get(block.writer, 0):
            self._kept[block.writer] = reach
            writer.ConfigureChunker(0, options(1, reach))
        return writer


def _as_bytes(records: np.ndarray) -> np.ndarray:
    return records.view(np.uint8).reshape(len(records), records.itemsize)
