"""Makes one request of Reverb's InsertStream out of many rows, all at once.

Reverb's own writers take an item at a time, which costs more than acting does. Numbers that
vary are written at full width, so that every item has its fields in the same places. They are
those of Reverb 0.7's `reverb_service.proto` and `schema.proto`.
"""

import functools
import os

import numpy as np

_VARINT, _DOUBLE, _MESSAGE = 0, 1, 2  # Protobuf's wire types.
_DT_UINT8 = 4
_SNAPPY_LITERAL = 63 << 2  # What follows is a length of four bytes, less one, and plain bytes.

Wire = np.ndarray  # Bytes: a row for each message, or one row that all of them share.


def insert_request(table: str, rows: np.ndarray, priorities: np.ndarray, per_chunk: int) -> bytes:
    """An item for each row of bytes. Sending the same request twice adds nothing."""
    (count, width), per_chunk = rows.shape, min(per_chunk, len(rows))
    content = np.pad(rows, [(0, -count % per_chunk), (0, 0)]).reshape(-1, per_chunk * width)
    size, (chunk, offset) = content.shape[1], np.divmod(np.arange(count), per_chunk)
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
    """Seven bits to a byte, whose eighth says that more follow."""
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
