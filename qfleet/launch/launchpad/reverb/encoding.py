"""How blocks become Reverb's items, and how sampled items become arrays again.

An item takes one of three forms. With small observations it is one row of bytes, and many rows go
in one request, which this module writes: Reverb's own writers take an item at a time, which costs
more than acting does. With large ones, each frame is a chunk of its own, to which items refer. With
ragged ones, it is a row of its own length.
"""

import contextlib
import functools
import itertools
import os
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from qfleet.envs.ragged import SHORTEST, concatenated, is_ragged, padded_length, used_lengths
from qfleet.launch.launchpad.extra import reverb_library
from qfleet.replay.table import Block, Layout, PriorityCheck, RecentObservations, packed

if TYPE_CHECKING:
    from qfleet.launch.launchpad.reverb.client import ReverbClient

T = TypeVar("T")

TABLE = "replay"
_SMALLEST_FRAME = 256  # Bytes. Below this, a chunk of its own costs more than sending copies.
ROWS_PER_CHUNK = 16
_BYTES_PER_ITEM, _BYTES_PER_COLUMN = 1000, 200  # Roughly what Reverb itself keeps.
_MOST_PENDING = 48  # Items. From 50, Reverb's writer prints a warning for every tenth.
_ROWS_PER_REQUEST = 4096
_ALIGNMENT = 64
_VARINT, _DOUBLE, _MESSAGE = 0, 1, 2  # Protobuf's wire types.
_DT_UINT8 = 4
_SNAPPY_LITERAL = 63 << 2  # What follows is a length of four bytes, less one, and plain bytes.

Wire = np.ndarray  # Bytes: a row for each message, or one row that all of them share.


def is_streamed(layout: Layout) -> bool:
    """Whether observations are large enough to be sent once each, and not copied into items."""
    return not layout.is_ragged and layout.observation_dtype.itemsize >= _SMALLEST_FRAME


def form_for(layout: Layout) -> "RowForm":
    if layout.is_ragged:
        return RaggedForm(layout)
    return StreamForm(layout) if is_streamed(layout) else RowForm(layout)


class SampleBuffer:
    """Room for sampled items. `parts` lists the dtypes of their columns, and how many have each."""

    def __init__(self, count: int, parts: list[tuple[np.dtype[Any], int]]) -> None:
        self.is_ragged = False  # An item may be shorter than its place.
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


class RowForm:
    """Items as rows that hold copies of their observations, which is fastest for small ones."""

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
        return 50 + 21 * self._columns

    @property
    def _columns(self) -> int:
        return 1

    def shard_of(self, block: Block, turn: int) -> int:
        """A number that picks the block's shard. Rows go to each in turn."""
        return turn

    def insert(self, block: Block, client: "ReverbClient") -> None:
        """Writes the block's items. Waits for as long as the server is away."""
        priorities = self.priority_check.of_block(block)
        if not self._recent.is_repeat(block):
            observations = packed(block.observations, self._layout.observation_dtype)
            self._write(block, observations, priorities, client)

    def drawn(self, count: int, draw: Callable[[SampleBuffer], T]) -> tuple[SampleBuffer, T]:
        """A buffer that `draw` has filled with so many items, and what that gave."""
        batch = self.empty_buffer(count)
        return batch, draw(batch)

    def empty_buffer(self, count: int) -> SampleBuffer:
        return SampleBuffer(count, [(self._dtype, 1)])

    def unpack(self, batch: SampleBuffer) -> dict[str, Any]:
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

    def _write(
        self, block: Block, new: np.ndarray, priorities: np.ndarray, client: "ReverbClient"
    ) -> None:
        rows = _as_bytes(packed(self._recent.resolve(block, new)[0] | block.fields, self._dtype))
        # Rows share chunks, which saves memory. A sample fetches its whole chunk, though, so
        # large rows go alone.
        per_chunk = max(1, min(ROWS_PER_CHUNK, 1024 // self._dtype.itemsize))
        for start in range(0, len(rows), _ROWS_PER_REQUEST):
            part = slice(start, start + _ROWS_PER_REQUEST)
            request = insert_request(TABLE, rows[part], priorities[part], per_chunk)
            client.send_items(request, len(rows[part]))


class StreamForm(RowForm):
    """Items that refer to frames, each of which is sent once, as a compressed chunk."""

    def __init__(self, layout: Layout) -> None:
        super().__init__(layout)
        self._fields = np.dtype([*layout.fields.items()])
        self._writers: dict[int, Any] = {}
        self._kept: dict[int, int] = {}

    @property
    def bytes_per_item(self) -> int:
        own = self._layout.period * self._layout.observation_dtype.itemsize + self._fields.itemsize
        return own + _BYTES_PER_ITEM + self._columns * _BYTES_PER_COLUMN

    @property
    def _columns(self) -> int:
        return sum(self._layout.pointers.values()) + 1

    def shard_of(self, block: Block, turn: int) -> int:
        """A stream stays on one server, since its items refer to frames of earlier blocks."""
        return block.writer

    def empty_buffer(self, count: int) -> SampleBuffer:
        stacks = [(self._layout.observation_dtype, n) for n in self._layout.pointers.values()]
        return SampleBuffer(count, [*stacks, (self._fields, 1)])

    def unpack(self, batch: SampleBuffer) -> dict[str, Any]:
        return self._arrays(batch.parts[:-1], batch.parts[-1][:, 0])

    def close(self) -> None:
        while self._writers:
            with contextlib.suppress(RuntimeError):  # The server may have gone first.
                self._writers.popitem()[1].Close()

    def _write(
        self, block: Block, new: np.ndarray, priorities: np.ndarray, client: "ReverbClient"
    ) -> None:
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

    def _writer_of(self, block: Block, new: int, client: "ReverbClient") -> Any:
        """The writer of a block's stream, set to keep every frame that the block points at."""
        options = reverb_library().ConstantChunkerOptions
        if block.writer not in self._writers:
            self._writers[block.writer] = client.new_writer(options(ROWS_PER_CHUNK, ROWS_PER_CHUNK))
        writer, reach = self._writers[block.writer], self._recent.count(block.writer) + new
        if reach > self._kept.get(block.writer, 0):
            self._kept[block.writer] = reach
            writer.ConfigureChunker(0, options(1, reach))
        return writer


class RaggedForm(RowForm):
    """Items as rows that begin with the lengths of their ragged axes, and padded only to those."""

    def __init__(self, layout: Layout) -> None:
        super().__init__(layout)
        arrays = layout.observation.items()
        self._axis_of = {name: shape[0] for name, (_, shape) in arrays if is_ragged(shape)}
        self._axes = sorted(set(self._axis_of.values()))
        self._width = self._record([SHORTEST] * len(self._axes)).itemsize  # Room for the longest.

    def insert(self, block: Block, client: "ReverbClient") -> None:
        priorities = self.priority_check.of_block(block)
        if self._recent.is_repeat(block):
            return
        arrays = block.observations
        each = [dict(zip(arrays, x, strict=True)) for x in zip(*arrays.values(), strict=True)]
        pointed_at = self._recent.resolve(block, np.array(each, object))[0]
        if not block.items:
            return
        items: dict[str, Any] = dict(block.fields)
        lengths = np.zeros((block.items, len(self._axes)), int)
        for pointer, observations in pointed_at.items():
            items[pointer] = {
                name: concatenated([x[name][None, None] for x in observations.flat])
                for name in arrays
            }
            for name, axis in self._axis_of.items():
                longest = lengths[:, self._axes.index(axis)]
                np.maximum(longest, used_lengths(items[pointer][name][:, 0]), out=longest)
        for own, group in _groups(np.vectorize(padded_length)(lengths)):
            rows = np.zeros(len(group), self._record(own))
            rows["lengths"] = own
            self._copy(items, group, rows, slice(None))
            request = insert_request(TABLE, _as_bytes(rows), priorities[group], per_chunk=1)
            client.send_items(request, len(group))

    def drawn(self, count: int, draw: Callable[[SampleBuffer], T]) -> tuple[SampleBuffer, T]:
        while True:
            try:
                return super().drawn(count, draw)
            except OverflowError:  # An item is longer than any before.
                self._width *= 2

    def empty_buffer(self, count: int) -> SampleBuffer:
        batch = SampleBuffer(count, [(np.dtype(f"V{self._width}"), 1)])
        batch.is_ragged = True
        return batch

    def unpack(self, batch: SampleBuffer) -> dict[str, Any]:
        wire = _as_bytes(batch.parts[0][:, 0])
        lengths = wire[:, : 4 * len(self._axes)].copy().view(np.int32)
        items = np.zeros(len(wire), self._record(lengths.max(axis=0).tolist()))
        for own, group in _groups(lengths):
            record = self._record(own)
            rows = np.ascontiguousarray(wire[group, : record.itemsize]).view(record)[:, 0]
            self._copy(rows, slice(None), items, group)
        return self._arrays([items[pointer] for pointer in self._layout.pointers], items)

    def _record(self, lengths: list[int]) -> np.dtype[Any]:
        """The dtype of an item with these lengths."""
        sizes = dict(zip(self._axes, lengths, strict=True))
        observation = [
            (name, dtype, tuple(sizes.get(size, size) for size in shape))
            for name, (dtype, shape) in self._layout.observation.items()
        ]
        pointers = [(name, observation, (n,)) for name, n in self._layout.pointers.items()]
        header = "lengths", np.int32, (len(lengths),)
        return np.dtype([header, *pointers, *self._layout.fields.items()])

    def _copy(self, source: Any, chosen: Any, target: np.ndarray, places: Any) -> None:
        """Copies the `chosen` items to `places`. They may be padded to other lengths there."""
        for name in self._layout.fields:
            target[name][places] = source[name][chosen]
        for pointer, name in itertools.product(self._layout.pointers, self._layout.observation):
            array, into = source[pointer][name], target[pointer][name]
            common = tuple(map(slice, np.minimum(array.shape, into.shape)[1:]))
            into[(places, *common)] = array[(chosen, *common)]


def _groups(lengths: np.ndarray) -> list[tuple[list[int], np.ndarray]]:
    """Each different row of lengths, with the places of the items that have it."""
    kinds, numbers = np.unique(lengths, axis=0, return_inverse=True)
    return [(x, np.flatnonzero(numbers == index)) for index, x in enumerate(kinds.tolist())]


def _as_bytes(records: np.ndarray) -> np.ndarray:
    return records.view(np.uint8).reshape(len(records), records.itemsize)


def insert_request(table: str, rows: np.ndarray, priorities: np.ndarray, per_chunk: int) -> bytes:
    """A request of Reverb's InsertStream, with an item for each row of bytes.

    Sending it twice adds nothing. Numbers that vary are written at full width, so that every item
    has its fields in the same places. The fields are those of Reverb 0.7's `reverb_service.proto`
    and `schema.proto`.
    """
    count, width = rows.shape
    per_chunk = min(per_chunk, count)
    content = np.pad(rows, [(0, -count % per_chunk), (0, 0)]).reshape(-1, per_chunk * width)
    size = content.shape[1]
    chunk, offset = np.divmod(np.arange(count), per_chunk)
    keys = np.frombuffer(os.urandom(8 * (count + len(content) + 1)), np.uint64)
    item_keys, chunk_keys, episode = keys[:count], keys[count:-1], keys[-1:]

    snappy = [_varint(size), _bytes(bytes([_SNAPPY_LITERAL]) + (size - 1).to_bytes(4, "little"))]
    shape = [_message(2, _integer(1, length)) for length in (per_chunk, width)]
    tensor = [_integer(1, _DT_UINT8), _message(2, *shape), _message(4, *snappy, content)]
    chunks = _message(
        1,
        _integer(1, chunk_keys),
        _message(2, _integer(1, episode), _integer(3, per_chunk - 1)),  # SequenceRange
        _message(5, _message(1, *tensor)),
        _integer(6, 1),  # The number of tensors.
    )
    cell = _message(1, _integer(1, chunk_keys[chunk]), _integer(2, offset), _integer(3, 1))
    items = _message(
        2,
        _integer(1, item_keys),
        _message(2, _bytes(table.encode())),
        _joined(_varint(5 << 3 | _DOUBLE), priorities.astype("<f8")[:, None].view(np.uint8)),
        _message(8, _message(1, cell, _integer(2, 1))),  # One column, which is squeezed.
    )
    return chunks.tobytes() + items.tobytes()


def _message(number: int, *parts: Wire) -> Wire:
    length = sum(part.shape[1] for part in parts)
    return _joined(_varint(number << 3 | _MESSAGE), _varint(length), *parts)


def _integer(number: int, value: int | np.ndarray) -> Wire:
    digits = _varint(value) if isinstance(value, int) else _wide_varints(value)
    return _joined(_varint(number << 3 | _VARINT), digits)


@functools.lru_cache(1000)
def _varint(value: int) -> Wire:
    """A number as protobuf writes it: seven bits to a byte, whose eighth says that more follow."""
    shifts = range(0, max(1, value.bit_length()), 7)
    return _bytes(bytes(value >> n & 127 | 128 * (n < shifts[-1]) for n in shifts))


def _wide_varints(values: np.ndarray) -> Wire:
    digits = values.astype(np.uint64)[:, None] >> np.arange(0, 70, 7, dtype=np.uint64)
    return digits.astype(np.uint8) & 127 | np.array([128] * 9 + [0], np.uint8)


def _bytes(data: bytes) -> Wire:
    return np.frombuffer(data, np.uint8)[None]


def _joined(*parts: Wire) -> Wire:
    whole = np.empty((max(map(len, parts)), sum(part.shape[1] for part in parts)), np.uint8)
    end = 0
    for part in parts:
        start, end = end, end + part.shape[1]
        whole[:, start:end] = part
    return whole
