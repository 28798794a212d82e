"""An environment's own actions, the indices that stand for them, and the masks that allow them.

With several dimensions, a mask has an entry for each combination (flat, or as a table) or for each
choice of each dimension (in parts, in rows padded with zeros, or end to end).
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Mapping
from types import ModuleType
from typing import Any

import numpy as np

from qfleet.envs.arrays import MASK, KeyPath, SpecError, as_batch, nest_of, pick, stacked
from qfleet.errors import InputError, display_value

ActionPart = tuple[KeyPath, tuple[int, ...], str]  # A leaf of a nest: its path, shape and dtype.
_FORBIDDING_LOGIT = -100
_OUTSIDE = "action holds a value outside the action space."
_ASPECTS = {
    "shape": "shape is",
    "sizes": "sizes are",
    "labels": "names are",
    "starts": "lowest values are",
    "ends": "highest values are",
    "dtype": "type is",
}


@dataclasses.dataclass(frozen=True)
class Actions:
    """The actions of a task, and the mapping between them and qfleet's indices from 0.

    An own action is an array of `shape`, whose elements take `sizes` values each. The other
    attributes answer three separate questions:

    - Which values? Whole numbers from `starts`, bins from `starts` to `ends`, or a log's `labels`.
    - Which index? One among all combinations or, if `branched`, one for each element.
    - Which container? The array itself or, with `parts`, a Dict or Tuple that it is cut into.
    """

    shape: tuple[int, ...]
    sizes: tuple[int, ...]
    starts: tuple[float, ...]
    dtype: str
    ends: tuple[float, ...] = ()  # Of a Box. Its bins are evenly spaced, and include both bounds.
    branched: bool = False
    parts: tuple[ActionPart, ...] = ()
    labels: tuple[Any, ...] = ()  # A log's actions as they are spelled, unless they form a range.
    picks_row: bool = False  # Each is a row of the candidates, so `sizes` is only their limit.

    @property
    def count(self) -> int:
        return math.prod(self.sizes)

    @functools.cached_property
    def exists(self) -> np.ndarray:
        """True for each value to choose from, in their shape. Shorter branches end in False."""
        return _unpadded(self.sizes) if self.branched else np.ones(self.count, bool)

    @functools.cached_property
    def table(self) -> np.ndarray:
        """The own action for each index; if branched, a row of own numbers for each branch."""
        if self.labels:
            return np.array(self.labels)
        if self.branched:
            return self._values_at(np.arange(max(self.sizes))[:, None]).T
        digits = np.stack(np.unravel_index(np.arange(self.count), self.sizes), axis=-1)
        return self._values_at(digits).reshape(-1, *self.shape)

    def choosable(self, masks: Any, xp: ModuleType = np) -> Any:
        """The masks, with every action where none is allowed, or of candidates the first.

        A final observation may allow nothing, and its value must be finite to be multiplied by 0.
        """
        fallback = xp.arange(masks.shape[-1]) == 0 if self.picks_row else self.exists
        return masks | (fallback & ~masks.any(axis=-1, keepdims=True))

    def decode(self, indices: Any) -> np.ndarray:
        """The environment's own actions, under the same leading axes."""
        if not self.branched:
            return self.table[indices]
        own = self.table[np.arange(len(self.sizes)), indices]
        return own.reshape((*indices.shape[:-1], *self.shape))

    def for_each_env(self, indices: np.ndarray) -> Any:
        """What each environment's `step` takes: an array, a nest, or a number of Python's."""
        if self.shape:
            own = self.decode(indices)
            return self._each_nested(own) if self.parts else own
        if self.branched or indices.ndim > 1:
            return self.decode(indices).tolist()
        return list(map(self.table.item, indices.tolist()))  # Cheaper than indexing by an array.

    def encode(self, actions: Any) -> np.ndarray:
        """The indices of a batch of own actions. One from a Box goes to its nearest bin."""
        if self.labels:
            return self._indices_of_labels(actions)
        digits = self._digits_of(actions)
        return digits if self.branched else np.ravel_multi_index(tuple(digits.T), self.sizes)

    def nested(self, own: np.ndarray) -> Any:
        """Puts what `decode` gives into the environment's Dict or Tuple, if it has one."""
        if not self.parts:
            return own
        leaves, start = {}, 0
        for path, shape, dtype in self.parts:
            end = start + math.prod(shape)
            leaf = own[..., start:end].reshape((*own.shape[:-1], *shape)).astype(dtype)
            leaves[path] = leaf if leaf.ndim else leaf.item()
            start = end
        return nest_of(leaves)

    def unnested(self, nest: Any) -> Any:
        """Undoes `nested`, for a batch."""
        if not self.parts or isinstance(nest, np.ndarray | list):
            return nest
        columns = []
        for path, shape, _ in self.parts:
            leaf = as_batch(pick(nest, path, "action"), "action", shape)
            columns.append(leaf.reshape(len(leaf), -1))
        return np.hstack(columns)

    def difference_from(self, other: "Actions") -> str:
        """In words, the first way in which these differ from others that are not equal."""
        if self.picks_row != other.picks_row:
            return "one picks among candidates, and the other does not (see candidates)"
        if self.count != other.count:
            return f"it has {self.count:,} actions, not {other.count:,}"
        for name, words in _ASPECTS.items():
            own, others = getattr(self, name), getattr(other, name)
            if own != others:
                return f"its actions' {words} {display_value(own)}, not {display_value(others)}"
        if self.branched != other.branched:
            return "one chooses each dimension of an action on its own, and the other does not"
        return "its actions are in another Dict or Tuple"

    def _each_nested(self, own: np.ndarray) -> Any:
        return self.nested(own) if own.ndim == 1 else list(map(self._each_nested, own))

    @property
    def _spacing(self) -> Any:
        if not self.ends:
            return 1
        return (np.subtract(self.ends, self.starts) / np.subtract(self.sizes, 1)).clip(1e-30)

    def _values_at(self, digits: np.ndarray) -> np.ndarray:
        """A digit is the place of an element's value among those that the element takes."""
        own = self.starts + digits * self._spacing
        return (np.minimum(own, self.ends) if self.ends else own).astype(self.dtype)

    def _digits_of(self, actions: Any) -> np.ndarray:
        own = as_batch(actions, "action", self.shape).reshape(len(actions), -1)
        places = (own - self.starts) / self._spacing
        digits = places.round()
        slack = 0.5 if self.ends else 0
        if not ((abs(places - digits) <= slack) & (digits >= 0) & (digits < self.sizes)).all():
            raise SpecError(_OUTSIDE)
        return digits.astype(np.int32)

    def _indices_of_labels(self, actions: Any) -> np.ndarray:
        own = np.reshape(actions, (len(actions), 1, -1))
        is_same = (own == self.table.reshape(self.count, -1)).all(axis=-1)
        if not is_same.any(axis=1).all():
            raise SpecError(_OUTSIDE)
        return is_same.argmax(axis=1)


def read_masks(actions: Actions, values: Any, layout: str | None = None) -> np.ndarray:
    """Checked masks, shaped like `actions.exists`. `layout` decides where a shape fits both."""
    if np.isscalar(values) or getattr(values, "ndim", 1) == 0:
        raise SpecError(f"{MASK} is a single number, not a mask for each observation.")
    sizes = actions.sizes
    if _is_in_parts(values[0]):
        choices = as_batch([_joined(actions, parts) for parts in values], MASK, (sum(sizes),))
        return _from_choices(actions, checked_flags(choices))
    if len(sizes) == 1:
        masks = checked_flags(stacked(values, MASK, sizes))
        return masks.reshape(len(values), *actions.exists.shape)
    shape = np.shape(values[0])
    if shape not in _shapes_by_dimension(sizes) and not _fits_combinations(actions, shape):
        other = "" if actions.branched else f", or each combination, {actions.count}"
        raise SpecError(
            f"{MASK} has shape {shape}. For actions of sizes {sizes} it needs an entry for "
            f"each choice, {sum(sizes)}{other}."
        )
    return from_array(actions, checked_flags(as_batch(values, MASK, shape)), layout)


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
    """Whether one mask fits both layouts, so that `mask_layout` must say which is meant."""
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
        # Beside each key, Gymnasium adds `_key`, which says which environments gave it.
        keys = [key for key in masks if not (str(key)[0] == "_" and key[1:] in masks)]
        rows = rows_of(tuple(masks[key] for key in keys))
        return [dict(zip(keys, row, strict=True)) for row in rows]
    if isinstance(masks, tuple):
        return list(zip(*map(rows_of, masks), strict=True))
    return masks


def _flags(masks: Any) -> Any:
    """True where an action is allowed: at any entry but 0, or at 0 in a mask for logits."""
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
    """Masks shaped like `actions.exists`, from every dimension's choices end to end."""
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
    """One mask that is given in parts, end to end."""
    if actions.parts and (isinstance(parts, Mapping) or len(parts) != len(actions.sizes)):
        nest, parts = parts, []
        for path, shape, _ in actions.parts:
            leaf = pick(nest, path, f"A part of {MASK}")
            parts.extend(leaf if shape else [leaf])
    sizes = tuple(map(np.size, parts))
    if sizes != actions.sizes:
        raise SpecError(f"{MASK} has parts of sizes {sizes}, but the actions {actions.sizes}.")
    return np.concatenate(list(parts), axis=None)


def _shapes_by_dimension(sizes: tuple[int, ...]) -> tuple[tuple[int, ...], ...]:
    return (sum(sizes),), (len(sizes), max(sizes))


def _unpadded(sizes: tuple[int, ...]) -> np.ndarray:
    return np.arange(max(sizes)) < np.array(sizes)[:, None]
