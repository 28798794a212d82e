"""Feeds the reader of Reverb's samples with answers that are sound, and then with damaged ones.

To run it at length, with the launchpad extra:
    NUMBA_BOUNDSCHECK=1 python -m tests.launch.launchpad.reverb_fuzzing COUNT [SEED]
"""

import collections
import ctypes
import mmap
import random
import struct
import sys

import numpy as np

from qfleet.launch.launchpad.reverb.encoding import ROWS_PER_CHUNK, SampleBuffer

_EXTREMES = [0, 1, 127, 128, 2**31, 2**32 - 1, 2**32, 2**61, 2**63 - 1, 2**63, 2**64 - 1, 2**70]
_LONGEST_RESPONSE = 2**18
_VARIANTS_OF_EACH = 20


def varint(value):
    digits = bytearray()
    while value > 127:
        digits.append(value & 127 | 128)
        value >>= 7
    return bytes([*digits, value])


def encoded(message):
    """A message is a list of (field's number, value). A value may be another message."""
    wire = b""
    for number, value in message:
        if isinstance(value, int):
            wire += varint(number << 3) + varint(value)
        elif isinstance(value, float):
            wire += varint(number << 3 | 1) + struct.pack("<d", value)
        else:
            content = value if isinstance(value, bytes) else encoded(value)
            wire += varint(number << 3 | 2) + varint(len(content)) + content
    return wire


def random_chunk(size, rng):
    """Some bytes, and the same in Snappy's format, with literals and copies."""
    plain, compressed = b"", varint(size)
    while len(plain) < size:
        length = rng.randint(1, min(60, size - len(plain)))
        if len(plain) >= length and rng.random() < 0.5:
            back = rng.randint(length, len(plain))
            plain += plain[-back:][:length]
            compressed += struct.pack("<BH", (length - 1) << 2 | 2, back)
        else:
            plain += rng.randbytes(length)
            compressed += bytes([(length - 1) << 2]) + plain[-length:]
    return plain, compressed


def sound_item(widths, rng):
    """The fields of an item's entry, and what they stand for. The last column shares its chunk."""
    cells, chunks, contents = [], [], []
    for column, width in enumerate(widths, start=1):
        rows = rng.randint(1, ROWS_PER_CHUNK) if column == len(widths) else 1
        key, row = rng.getrandbits(64), rng.randrange(rows)
        plain, compressed = random_chunk(rows * width, rng)
        cells.append((1, [(1, [(1, key), (2, row), (3, 1)]), (2, 1)]))
        chunks.append((2, [(1, key), (5, [(1, [(1, 4), (4, compressed)])]), (6, 1)]))
        contents.append(plain[row * width :][:width])
    key, priority, probability = rng.getrandbits(64), rng.random(), rng.random()
    info = [(1, [(1, key), (2, b"replay"), (5, priority), (8, cells)]), (2, probability), (3, 9)]
    return [(1, info), *chunks], (key, priority, probability, *contents)


def sound_responses(widths, count, rng):
    """Any item may go on in the next response."""
    responses, items = [[]], []
    for _ in range(count):
        fields, item = sound_item(widths, rng)
        cut = rng.randint(1, len(fields))
        responses[-1].append((1, fields[:cut]))
        if cut < len(fields):
            responses.append([(1, fields[cut:])])
        items.append(item)
    return responses, items


def with_a_wrong_field(message, rng):
    """Still protobuf, but at some depth a field is lost, repeated, moved or replaced."""
    message, place = list(message), rng.randrange(len(message))
    number, value = message[place]
    if isinstance(value, list) and value and rng.random() < 0.8:
        message[place] = number, with_a_wrong_field(value, rng)
        return message
    match rng.randrange(6):
        case 0:
            del message[place]
        case 1:  # In the place of another, so that their count stays right.
            message[rng.randrange(len(message))] = number, value
        case 2:
            message.insert(rng.randrange(len(message)), (number, value))
        case 3:
            message[place] = rng.randrange(10), value
        case 4:
            message[place] = number, rng.choice([*_EXTREMES, 0.5, b"", rng.randbytes(9)])
        case 5:  # A chunk of another size, or one that says so.
            size = rng.randint(1, 2000)
            content = random_chunk(size, rng)[1][len(varint(size)) :]
            message[place] = number, varint(rng.choice([size, *_EXTREMES])) + content
    return message


def with_wrong_bytes(wire, rng):
    start = rng.randrange(len(wire) + 1)
    match rng.randrange(4):
        case 0:
            return wire[:start]
        case 1:
            return wire[:start] + rng.randbytes(1) + wire[start + 1 :]
        case 2:
            return wire[:start] + varint(rng.choice(_EXTREMES)) + wire[start + rng.randrange(3) :]
        case 3:
            return wire[:start] + wire[rng.randrange(len(wire) + 1) :]


def damaged(responses, rng):
    wires = [encoded(response) for response in responses]
    place = rng.randrange(len(responses))
    if rng.random() < 0.5:
        wires[place] = encoded(with_a_wrong_field(responses[place], rng))
    else:
        for _ in range(rng.randint(1, 3)):
            wires[place] = with_wrong_bytes(wires[place], rng)
    return wires


class Fence:
    """Puts bytes just before a page that cannot be read. Snappy's C++ is beyond Numba's checks."""

    def __init__(self):
        self._memory = mmap.mmap(-1, _LONGEST_RESPONSE + mmap.PAGESIZE)
        page = ctypes.addressof(ctypes.c_char.from_buffer(self._memory, _LONGEST_RESPONSE))
        assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(page), mmap.PAGESIZE, 0) == 0

    def place(self, wire):
        view = memoryview(self._memory)[_LONGEST_RESPONSE - len(wire) : _LONGEST_RESPONSE]
        view[:] = wire
        return view.toreadonly()


def read(wires, widths, count, fence, filler):
    """The items, or None if they are refused. They go in every other row, and nothing else may."""
    from qfleet.launch.launchpad.reverb.samples import read_samples

    batch = SampleBuffer(2 * count + 1, [(np.dtype(f"V{width}"), 1) for width in widths])
    batch.data[:] = batch.keys[:] = batch.priorities[:] = batch.probabilities[:] = filler
    rows, items = np.arange(1, 2 * count, 2), None
    try:
        read_samples(map(fence.place, wires), batch, rows)
    except ValueError as error:
        if not str(error).startswith("Reverb sent an item that is damaged"):
            raise
    else:
        arrays = [batch.keys, batch.priorities, batch.probabilities]
        arrays += [part[:, 0] for part in batch.parts]
        items = list(zip(*(array[rows].tolist() for array in arrays), strict=True))
    for part, width in zip(batch.parts, widths, strict=True):
        part[rows] = bytes([filler] * width)
    assert (batch.data == filler).all(), "it wrote outside its rows"
    return items


def fuzz(seed, count):
    """Gives how many of the damaged answers were read, and how many refused."""
    rng, fence, outcomes = random.Random(seed), Fence(), collections.Counter()
    while outcomes.total() < count:
        widths = [rng.choice([1, 8, 44, 130]) for _ in range(rng.randint(1, 3))]
        responses, items = sound_responses(widths, rng.randint(1, 3), rng)
        assert read(map(encoded, responses), widths, len(items), fence, filler=0) == items
        for _ in range(_VARIANTS_OF_EACH):
            wires = damaged(responses, rng)
            found = read(wires, widths, len(items), fence, filler=0)
            if found is not None:  # No part of it may be what the batch held before.
                again = read(wires, widths, len(items), fence, filler=255)
                assert repr(again) == repr(found), f"it left a gap: {wires}"
            outcomes["refused" if found is None else "read"] += 1
    return outcomes


if __name__ == "__main__":
    print(fuzz(seed=int(sys.argv[2]) if sys.argv[2:] else 0, count=int(sys.argv[1])))
