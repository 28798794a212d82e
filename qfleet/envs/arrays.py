"""Makes checked arrays of what an environment gives, in whatever unambiguous form.

A loose value is mended only after the strict reading has failed, so it costs others nothing.
"""

import contextlib
import functools
import math
import operator
from collections.abc import Sequence
from numbers import Number
from typing import Any

import numpy as np

from qfleet.errors import RunError, display_value

MASK = "action_mask"
KeyPath = tuple[str | int, ...]  # The keys and indices that lead to a leaf of a nest.
_FEW = 64


class SpecError(RunError):
    """An environment gave something that its own spaces rule out."""


def as_batch(values: Any, name: str, shape: tuple[int, ...]) -> np.ndarray:
    """A numeric copy of `values`, each of which must have that shape. `name` is for messages."""
    try:
        array = np.array(values)
    except ValueError:
        raise SpecError(f"{name} changes shape, but its space says {shape}.") from None
    if array.dtype.kind not in "biuf":
        array = _as_numbers(array, name)
    if array.shape[1:] != shape or array.ndim == 0:
        raise SpecError(f"{name} has shape {array.shape[1:]}, but its space says {shape}.")
    return array


def stacked(values: Sequence[Any] | np.ndarray, name: str, shape: tuple[int, ...]) -> np.ndarray:
    """As `as_batch`, but each value may have more or fewer axes of length 1."""
    try:
        return as_batch(values, name, shape)
    except SpecError:
        squeezed = tuple(size for size in shape if size != 1)
        with contextlib.suppress(ValueError, SpecError):
            return as_batch(list(map(np.squeeze, values)), name, squeezed).reshape(-1, *shape)
        raise


def numbers(values: Any, name: str) -> np.ndarray:
    """One finite number per environment."""
    try:
        array = np.array(values, np.float64).reshape(len(values))
    except (TypeError, ValueError):
        array = np.array([_single(value, name, "number") for value in values], np.float64)
    if not is_finite(array):
        raise SpecError(f"{name} is {values[np.isfinite(array).argmin()]}, not a finite number.")
    return array


def flags(values: Any, name: str) -> np.ndarray:
    """One truth value per environment. None is false."""
    with contextlib.suppress(ValueError):
        array = np.array(values)
        if array.dtype == bool and array.ndim == 1:
            return array
    return np.array([x is not None and _single(x, name, "true or false") != 0 for x in values])


def is_finite(array: np.ndarray) -> bool:
    # After a slow step the caches are cold, and Python adds a few numbers sooner than NumPy.
    if array.size <= _FEW and math.isfinite(sum(array.ravel().tolist())):
        return True
    return bool(np.isfinite(array).all())  # Finite numbers may have an infinite sum.


def pick(nest: Any, path: KeyPath, name: str) -> Any:
    """The leaf of a nest at that path."""
    try:
        return functools.reduce(operator.getitem, path, nest)
    except (KeyError, IndexError, TypeError):
        raise SpecError(f"{name} is missing.") from None


def nest_of(leaves: dict[KeyPath, Any]) -> Any:
    """Dicts and tuples, from the path of keys to each leaf."""
    if () in leaves:
        return leaves[()]
    groups: dict[str | int, dict[Any, Any]] = {}
    for path, leaf in leaves.items():
        groups.setdefault(path[0], {})[path[1:]] = leaf
    children = {key: nest_of(group) for key, group in groups.items()}
    return tuple(children.values()) if list(children) == list(range(len(children))) else children


def _as_numbers(array: np.ndarray, name: str) -> np.ndarray:
    """Converts numbers that are held as objects, as in a row of a table that also has text."""
    if array.dtype == object and all(isinstance(x, Number | np.bool_) for x in array.flat):
        with contextlib.suppress(TypeError):  # They are complex.
            return array.astype(np.float64)
    raise SpecError(f"{name} is not numeric.")


def _single(value: Any, name: str, kind: str) -> Any:
    try:
        return stacked([value], name, ()).item()
    except SpecError:
        raise SpecError(f"{name} is not a single {kind}: {display_value(value)}.") from None
