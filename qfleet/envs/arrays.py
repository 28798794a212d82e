"""What the checks of observations and of masks share."""

import math
from typing import Any

import numpy as np

from qfleet.errors import RunError

MASK = "action_mask"
_FEW = 64


class SpecError(RunError):
    """An environment gave something that its own spaces rule out."""


def as_batch(values: Any, name: str, shape: tuple[int, ...]) -> np.ndarray:
    try:
        array = np.array(values)
    except ValueError:
        raise SpecError(f"{name} changes shape, but its space says {shape}.") from None
    if array.dtype.kind not in "biuf":
        raise SpecError(f"{name} is not numeric.")
    if array.shape[1:] != shape or array.ndim == 0:
        raise SpecError(f"{name} has shape {array.shape[1:]}, but its space says {shape}.")
    return array


def is_finite(array: np.ndarray) -> bool:
    """After a slow step the caches are cold, and Python adds a few numbers sooner than NumPy."""
    if array.size <= _FEW and math.isfinite(sum(array.ravel().tolist())):
        return True
    return bool(np.isfinite(array).all())  # Finite numbers may have an infinite sum.
