"""Reads the answers of Reverb's SampleStream straight into arrays.

Reverb's own clients make several tensors for each item, which costs more than learning from it.
The numbers here are those of the fields in Reverb 0.7's `reverb_service.proto` and `schema.proto`.
"""

import ctypes
import functools
from collections.abc import Iterable
from typing import Any

import llvmlite.binding
import numpy as np
from numba import types

from qfleet.launch.launchpad.extra import tensorflow_library
from qfleet.launch.launchpad.reverb.encoding import ROWS_PER_CHUNK, SampleBuffer
from qfleet.system.kernels import kernel

_VARINT, _DOUBLE, _MESSAGE = 0, 1, 2  # Protobuf's wire types.
_BROKEN = "Reverb sent an item that is damaged, or not of this run's shape."
_CHUNK, _ROW_IN_CHUNK, _IS_AWAITED = 0, 1, 2  # What is known of a column of the current item.

# The Snappy with which Reverb compressed its chunks.
_SNAPPY = "_ZN10tensorflow4port17Snappy_UncompressEPKcmPc"
_snappy = ctypes.cast(getattr(tensorflow_library(), _SNAPPY), ctypes.c_void_p)
llvmlite.binding.add_symbol(_SNAPPY, _snappy.value)
_uncompress: Any = types.ExternalFunction(_SNAPPY, types.uint8(*[types.intp] * 3))

# Numba's counting of references would take most of the time, and nothing here allocates.
_OPTIONS: Any = {"_nrt": False, "forceinline": True}
_compiled: Any = functools.partial(kernel, boundscheck=True, **_OPTIONS)


def read_samples(responses: Iterable[bytes], batch: SampleBuffer, rows: np.ndarray) -> None:
    """Fills these rows of the batch with the items of one stream, or raises `ValueError`."""
    cells = np.zeros((len(batch.columns), 3), np.int64)  # A row for each column of an item.
    begun = np.zeros(1, np.int64)  # The number of items.
    scratch = np.empty(ROWS_PER_CHUNK * batch.columns[-1, 2], np.uint8)  # For a shared chunk.
    for response in responses:
        _read_response(
            np.frombuffer(response, np.uint8),
            rows,
            batch.keys.view(np.int64),
            batch.probabilities,
            batch.priorities,
            batch.columns,
            batch.data,
            cells,
            begun,
            scratch,
            batch.is_ragged,
        )
    if begun[0] != len(rows) or cells[:, _IS_AWAITED].any():
        raise ValueError(_BROKEN)


@_compiled
def _read_response(
    wire: np.ndarray,
    rows: np.ndarray,
    keys: np.ndarray,
    probabilities: np.ndarray,
    priorities: np.ndarray,
    columns: np.ndarray,
    data: np.ndarray,
    cells: np.ndarray,
    begun: np.ndarray,
    scratch: np.ndarray,
    is_ragged: bool,
) -> None:
    """Reads one response. An item's description comes first, and its chunks may be in the next."""
    entry_end = 0
    while entry_end < len(wire):
        _, end, entry_end = _field(wire, entry_end, len(wire))
        while end < entry_end:
            number, start, end = _field(wire, end, entry_end)
            if number == 1:  # SampleInfo
                if begun[0] == len(rows):
                    raise ValueError(_BROKEN)
                row = rows[begun[0]]
                begun[0] += 1
                probabilities[row] = _double(wire, start, end, 2)
                item_start, item_end = _find(wire, start, end, 1)
                keys[row] = _integer(wire, item_start, item_end, 1)
                priorities[row] = _double(wire, item_start, item_end, 5)
                _read_trajectory(wire, _find(wire, item_start, item_end, 8), cells)
            elif number == 2:  # ChunkData
                key = _integer(wire, start, end, 1)
                first, last = _find(wire, start, end, 5)  # Its tensors,
                first, last = _find(wire, first, last, 1)  # the only one of them,
                first, last = _find(wire, first, last, 4)  # and the content of that.
                size = _varint(wire, first, last)[0]  # Snappy writes exactly so many bytes.
                for column in range(len(cells)):
                    if cells[column, _CHUNK] != key or not cells[column, _IS_AWAITED]:
                        continue
                    origin, stride, width = columns[column]
                    if is_ragged:  # Its chunk holds it alone.
                        if size > width:
                            raise OverflowError(_BROKEN)
                        width = size
                    target = data[origin + stride * rows[begun[0] - 1] :][:width]
                    whole = target if size == width else scratch
                    if not 0 < size <= len(whole) or size % width:
                        raise ValueError(_BROKEN)
                    if not 0 <= cells[column, _ROW_IN_CHUNK] < size // width:
                        raise ValueError(_BROKEN)
                    if not _uncompress(wire.ctypes.data + first, last - first, whole.ctypes.data):
                        raise ValueError(_BROKEN)
                    offset = cells[column, _ROW_IN_CHUNK] * width
                    for byte in range(width if size > width else 0):
                        target[byte] = scratch[offset + byte]
                    cells[column, _IS_AWAITED] = False


@_compiled
def _read_trajectory(wire: np.ndarray, span: tuple[int, int], cells: np.ndarray) -> None:
    end = span[0]
    for column in range(len(cells)):
        if cells[column, _IS_AWAITED]:  # The item before this one never got it.
            raise ValueError(_BROKEN)
        _, start, end = _field(wire, end, span[1])
        first, last = _find(wire, start, end, 1)  # The column's only ChunkSlice.
        cells[column, _CHUNK] = _integer(wire, first, last, 1)
        cells[column, _ROW_IN_CHUNK] = _integer(wire, first, last, 2)
        cells[column, _IS_AWAITED] = True
    if end < span[1]:
        raise ValueError(_BROKEN)


@_compiled
def _integer(wire: np.ndarray, start: int, end: int, number: int) -> int:
    first, last = _find(wire, start, end, number)
    return _varint(wire, first, last)[0] if last > first else 0


@_compiled
def _double(wire: np.ndarray, start: int, end: int, number: int) -> float:
    first, last = _find(wire, start, end, number)
    if last == first:
        return 0.0
    if last - first != 8:
        raise ValueError(_BROKEN)
    return wire[first:last].view(np.float64)[0]


@_compiled
def _find(wire: np.ndarray, start: int, end: int, number: int) -> tuple[int, int]:
    """Where a field's value is in the message. Protobuf leaves out one that is 0."""
    while start < end:
        found, first, start = _field(wire, start, end)
        if found == number:
            return first, start
    return end, end


@_compiled
def _field(wire: np.ndarray, at: int, limit: int) -> tuple[int, int, int]:
    """The number of the field that starts here, and where its value starts and ends.

    `limit` is the end of the message that holds it.
    """
    tag, start = _varint(wire, at, limit)
    if tag & 7 == _VARINT:
        end = _varint(wire, start, limit)[1]
    elif tag & 7 == _DOUBLE:
        end = start + 8
    else:
        length, start = _varint(wire, start, limit)
        end = start + length
    if tag & 7 > _MESSAGE or not start <= end <= limit:
        raise ValueError(_BROKEN)
    return tag >> 3, start, end


@_compiled
def _varint(wire: np.ndarray, at: int, limit: int) -> tuple[int, int]:
    """The number that starts here, and where it ends."""
    value = 0
    for length in range(min(10, limit - at)):
        byte = int(wire[at + length])
        value |= (byte & 127) << 7 * length
        if byte < 128:
            return value, at + length + 1
    raise ValueError(_BROKEN)
