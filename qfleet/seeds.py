"""Independent random streams, all drawn from a run's one seed."""

import zlib

import numpy as np


def derive_seed(seed: int, purpose: str, *indices: int) -> int:
    """A 31-bit seed unrelated to that of any other purpose or index.

    Adding an offset would not do: seed 1's first environment would be seed 0's second.
    """
    sequence = np.random.SeedSequence(seed, spawn_key=(zlib.crc32(purpose.encode()), *indices))
    return int(sequence.generate_state(1)[0] >> 1)
