"""Counts the different observations of each episode, in NumPy or in JAX's version of it."""

import functools
from typing import Any, NamedTuple

import numpy as np

_REMEMBERED_STEPS = 256


class Visits(NamedTuple):
    recent: Any  # [environments, steps]: a random projection of each observation, as its hash.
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
    rows = xp.hstack([x.reshape(len(x), -1) for _, x in sorted(observation.items())], dtype="f4")
    return (rows * _weights(rows.shape[1])).sum(axis=1, keepdims=True)


@functools.cache
def _weights(size: int) -> np.ndarray:
    return np.random.default_rng(0).standard_normal(size, np.float32)
