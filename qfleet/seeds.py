"""Independent random streams, all drawn from a run's one seed."""

import contextlib
import pickle
import random
import zlib
from collections.abc import Iterator
from typing import Any

import numpy as np


def derive_seed(seed: int, purpose: str, *indices: int) -> int:
    """A 31-bit seed unrelated to that of any other purpose or index.

    Adding an offset would not do: seed 1's first environment would be seed 0's second.
    """
    sequence = np.random.SeedSequence(seed, spawn_key=(zlib.crc32(purpose.encode()), *indices))
    return int(sequence.generate_state(1)[0] >> 1)


def seed_global_generators(seed: int) -> None:
    """Seeds the global generators of NumPy and Python, from which many simulators draw."""
    np.random.seed(derive_seed(seed, "numpy"))
    random.seed(derive_seed(seed, "python"))


@contextlib.contextmanager
def own_global_generators(seed: int) -> Iterator[None]:
    """Seeds the global generators for a while. They then go on as if nothing had been drawn."""
    states = _global_states()
    seed_global_generators(seed)
    try:
        yield
    finally:
        np.random.set_state(states[0])
        random.setstate(states[1])


@contextlib.contextmanager
def reseeding_global_generators(seed: int) -> Iterator[None]:
    """Seeds the global generators afterwards, if they were touched meanwhile.

    A simulator's constructor may have seeded them with a constant.
    """
    before = global_generators_now()
    yield
    if global_generators_now() != before:
        seed_global_generators(seed)


def global_generators_now() -> bytes:
    """Their state, which any draw changes."""
    return pickle.dumps(_global_states())


def _global_states() -> tuple[Any, Any]:
    return np.random.get_state(legacy=False), random.getstate()
