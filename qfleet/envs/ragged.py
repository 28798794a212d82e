"""Ragged arrays: those of an observation whose first axis has a length that varies.

In a declared shape that axis is a negative number, and arrays with the same number have the same
length. In a batch it is padded with zeros to one of a few lengths, since JAX compiles for each.
"""

from collections.abc import Sequence

import numpy as np

SHORTEST = 8  # Of the padded lengths.


def is_ragged(shape: Sequence[int]) -> bool:
    return bool(shape) and shape[0] < 0


def with_length(shape: tuple[int, ...], length: int = SHORTEST) -> tuple[int, ...]:
    """A declared shape, with this length on any ragged axis."""
    return (length, *shape[1:]) if is_ragged(shape) else shape


def padded_length(length: int) -> int:
    """The next of 8, 12, 16, 24, 32, 48 and so on, so that at most a third is padding."""
    if length <= SHORTEST:
        return SHORTEST
    power = 1 << int(length - 1).bit_length()
    return power * 3 // 4 if length <= power * 3 // 4 else power


def concatenated(parts: Sequence[np.ndarray], fill: float = 0) -> np.ndarray:
    """The arrays end to end. Where their other axes differ, they are padded to the longest."""
    try:
        return np.concatenate(parts)
    except ValueError:
        longest = np.max([part.shape[1:] for part in parts], axis=0)
    whole, start = np.full((sum(map(len, parts)), *longest), fill, parts[0].dtype), 0
    for part in parts:
        whole[(slice(start, start + len(part)), *map(slice, part.shape[1:]))] = part
        start += len(part)
    return whole


def used_lengths(batch: np.ndarray) -> np.ndarray:
    """For each array of a batch, its length without the rows of zeros at its end."""
    is_used = (batch[..., 0] if batch.ndim > 2 else batch) != 0  # A row begins with its flag.
    return (is_used * np.arange(1, batch.shape[1] + 1)).max(axis=1)
