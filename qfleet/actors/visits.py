"""Counts the different observations of each episode, in NumPy or in JAX's version of it."""

import functools
from typing import Any, NamedTuple

import numpy as np

_REMEMBERED_STEPS = 256


class Visits(NamedTuple):
    recent: Any  # [environments, steps]: a hash of each observation.
    distinct: Any  # [environments]: how many of the episode's were not then among the recent.

    @classmethod
    def begin(cls, observation: Any, xp: Any = np) -> "Visits":
        hashes = _hashes(observation, xp)
        return cls(hashes.repeat(_REMEMBERED_STEPS, axis=1), xp.zeros(len(hashes), np.int32))

    def after(self, observation: Any, is_first: Any, xp: Any = np) -> "Visits":
        hashes = _hashes(observation, xp)
        is_new = (self.recent != hashes).all(axis=1)
        recent = xp.where(is_first[:, None], hashes, xp.hstack([hashes, self.recent[:, :-1]]))
        return Visits(recent, (self.distinct + is_new) * ~is_first)


def _hashes(observation: Any, xp: Any) -> Any:
    """Of the numbers' bits, so that a large number cannot hide a change in a small one."""
    words = xp.hstack([_words(x.reshape(len(x), -1), xp) for _, x in sorted(observation.items())])
    products = words * _weights(words.shape[1])
    return _folded(products).sum(axis=1, keepdims=True, dtype=np.uint32)


def _words(numbers: Any, xp: Any) -> Any:
    if not xp.issubdtype(numbers.dtype, xp.floating):
        return numbers.astype(np.uint32)
    numbers = xp.where(numbers == 0, 0, numbers)  # -0.0 has other bits.
    return _folded(numbers.astype(np.float32).view(np.uint32))


def _folded(words: Any) -> Any:
    """A product carries bits only upwards, and a round float has none but high ones."""
    return words ^ (words >> 16)


@functools.cache
def _weights(size: int) -> np.ndarray:
    """Odd, so that different words have different products."""
    return np.random.default_rng(0).integers(2**32, size=size, dtype=np.uint32) | 1
