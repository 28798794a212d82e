"""64-bit hashes of whole arrays at once. Runs store them, so none of this may change."""

import numpy as np

ODD = np.uint64(0x9E3779B97F4A7C15)
_NUMBERS_AT_ONCE = 2**20


def mixed(words: np.ndarray) -> np.ndarray:
    """SplitMix64 (Steele et al., 2014): each bit of a word changes half the bits of its hash."""
    words = words.astype(np.uint64) + ODD
    words = (words ^ words >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    words = (words ^ words >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return words ^ words >> np.uint64(31)


def combined(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """A hash of each pair, which depends on their order."""
    return mixed(mixed(first) + second.astype(np.uint64))


def of_rows(array: np.ndarray) -> np.ndarray:
    """A hash of each row's numbers, as float32 has them, whatever type the file gave them."""
    array = array.reshape(len(array), int(np.prod(array.shape[1:])))
    weights = mixed(np.arange(array.shape[1])) | np.uint64(1)
    hashes = []
    for part in np.array_split(array, 1 + array.size // _NUMBERS_AT_ONCE):
        numbers = part.astype(np.float32, order="C") + np.float32(0)  # The sum turns -0 into 0.
        numbers[np.isnan(numbers)] = np.nan  # It has many spellings.
        hashes.append(numbers.view(np.uint32).astype(np.uint64) @ weights)
    return np.concatenate(hashes)


def made_distinct(hashes: np.ndarray) -> np.ndarray:
    """The hashes with equal ones told apart by count, so that any order gives the same set."""
    return combined(hashes, copy_numbers(hashes))


def copy_numbers(hashes: np.ndarray) -> np.ndarray:
    """For each hash, how many equal ones come before it."""
    order = np.argsort(hashes, kind="stable")
    in_order, numbers = hashes[order], np.empty(len(hashes), np.int64)
    numbers[order] = np.arange(len(hashes)) - in_order.searchsorted(in_order)
    return numbers
