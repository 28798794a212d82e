"""Reads action masks, however they are laid out.

With several dimensions, a mask has an entry for each combination (flat, or as a table) or for each
choice of each dimension (in parts, in rows padded with zeros, or end to end).
"""

import itertools
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from qfleet.envs.actions import Actions
from qfleet.envs.arrays import MASK, SpecError, as_batch, pick, stacked
from qfleet.errors import InputError

_FORBIDDING_LOGIT = -100


def read_masks(actions: Actions, values: Any, layout: str | None = None) -> np.ndarray:
    """Checked masks, shaped like `actions.exists`. `layout` decides where a shape fits both."""
    if np.isscalar(values) or getattr(values, "ndim", 1) == 0:
        raise SpecError(f"{MASK} is a single number, not a mask for each observation.")
    sizes, count = actions.sizes, len(values)
    if _is_in_parts(values[0]):
        values = [_joined(actions, parts) for parts in values]
    elif len(sizes) == 1:
        return checked_flags(stacked(values, MASK, sizes)).reshape(count, *actions.exists.shape)
    else:
        shape = np.shape(values[0])
        if shape not in _shapes_by_dimension(sizes) and not _fits_combinations(actions, shape):
            other = "" if actions.branched else f", or each combination, {actions.count}"
            raise SpecError(
                f"{MASK} has shape {shape}. For actions of sizes {sizes} it needs an entry for "
                f"each choice, {sum(sizes)}{other}."
            )
        return from_array(actions, checked_flags(as_batch(values, MASK, shape)), layout)
    return _from_choices(actions, checked_flags(as_batch(values, MASK, (sum(sizes),))))


def checked_flags(masks: np.ndarray) -> np.ndarray:
    """Whether each entry of a batch allows its action. Refuses a mask that could be misread."""
    flags = masks != 0
    if masks.dtype == bool or (masks == flags).all():
        return flags
    for mask in masks:
        if not _is_plain(mask):
            raise InputError(
                f"{MASK} holds {np.array2string(mask.ravel(), threshold=12)}, where it needs 1 for "
                "each allowed action and 0 for each other. Make it so in the environment or in one "
                "of wrappers, as by `mask > 0`. If it is no mask, set action_mask=none."
            )
    return _flags(masks)


def from_array(actions: Actions, masks: Any, layout: str | None = None) -> Any:
    """As `read_masks`, from an array of NumPy or JAX whose shape is known to fit."""
    sizes, shape, masks = actions.sizes, masks.shape[1:], _flags(masks)
    by_dimension = len(sizes) > 1 and shape in _shapes_by_dimension(sizes)
    if not by_dimension or (_fits_combinations(actions, shape) and layout != "dimensions"):
        return masks.reshape(len(masks), *actions.exists.shape)
    return _from_choices(actions, masks[:, _unpadded(sizes)] if len(shape) == 2 else masks)


def could_mean_either(actions: Actions, mask: Any) -> bool:
    sizes = actions.sizes
    if len(sizes) == 1 or _is_in_parts(mask) or np.shape(mask) not in _shapes_by_dimension(sizes):
        return False
    if np.ndim(mask) == 1:
        return sum(sizes) == math.prod(sizes) and not actions.branched
    return np.shape(mask) == sizes and not np.array(mask)[~_unpadded(sizes)].any()


def rows_of(masks: Any) -> Any:
    """A mask for each environment, from the form in which Gymnasium's vectors batch them."""
    if getattr(masks, "dtype", None) == "object" and np.ndim(masks) == 1:  # They were lists.
        given = next(mask for mask in masks if mask is not None)
        return [given if mask is None else mask for mask in masks]  # A partial reset has gaps.
    if isinstance(masks, Mapping):
        keys = [key for key in masks if not (str(key)[0] == "_" and key[1:] in masks)]
        return [dict(zip(keys, row, strict=True)) for row in rows_of(tuple(map(masks.get, keys)))]
    return list(zip(*map(rows_of, masks), strict=True)) if isinstance(masks, tuple) else masks


def _flags(masks: Any) -> Any:
    """A mask that is meant to be added to logits has 0 where an action is allowed."""
    if masks.dtype.kind in "bu":
        return masks != 0
    is_for_logits = (masks < 0).any(axis=tuple(range(1, masks.ndim)), keepdims=True)
    return (masks != 0) ^ is_for_logits


def _is_plain(mask: np.ndarray) -> bool:
    """Whether it holds 0 and one other value, which is neither an action's number nor padding."""
    values = np.unique(mask[mask != 0]).tolist()
    if len(values) != 1:
        return not values
    [value] = values
    return value <= _FORBIDDING_LOGIT or (value > 0 and value not in range(2, mask.size))


def _from_choices(actions: Actions, choices: Any) -> Any:
    """From every dimension's choices, end to end."""
    ends = np.cumsum(actions.sizes)
    if actions.branched:  # Padding reads the choice before it, and is then cleared.
        places = actions.exists.cumsum().reshape(actions.exists.shape) - 1
        return choices[:, places] & actions.exists
    masks = choices[:, : ends[0]]
    for start, end in itertools.pairwise(ends):
        masks = (masks[:, :, None] & choices[:, None, start:end]).reshape(len(choices), -1)
    return masks


def _fits_combinations(actions: Actions, shape: tuple[int, ...]) -> bool:
    return shape in ((actions.count,), actions.sizes) and not actions.branched


def _is_in_parts(mask: Any) -> bool:
    if isinstance(mask, tuple | list) and mask and hasattr(mask[0], "__len__"):
        return isinstance(mask, tuple) or len({np.size(part) for part in mask}) > 1
    return isinstance(mask, Mapping) or (
        getattr(mask, "dtype", None) == "object" and np.ndim(mask[0]) > 0
    )


def _joined(actions: Actions, parts: Any) -> np.ndarray:
    if actions.parts and (isinstance(parts, Mapping) or len(parts) != len(actions.sizes)):
        leaves = [
            (pick(parts, path, f"A part of {MASK}"), shape) for path, shape, _ in actions.parts
        ]
        parts = [part for leaf, shape in leaves for part in (leaf if shape else [leaf])]
    if (sizes := tuple(map(np.size, parts))) != actions.sizes:
        raise SpecError(f"{MASK} has parts of sizes {sizes}, but the actions {actions.sizes}.")
    return np.concatenate(list(parts), axis=None)


def _shapes_by_dimension(sizes: tuple[int, ...]) -> tuple[tuple[int, ...], ...]:
    return (sum(sizes),), (len(sizes), max(sizes))


def _unpadded(sizes: tuple[int, ...]) -> np.ndarray:
    return np.arange(max(sizes)) < np.array(sizes)[:, None]
