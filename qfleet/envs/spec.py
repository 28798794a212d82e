"""What an environment shows and takes, in a form that can be stored with a policy.

Inside qfleet an observation is a flat dict of arrays, whatever nest it came in, and an action
is an index from 0.
"""

import dataclasses
import functools
import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from qfleet.errors import RunError

Observation = dict[str, np.ndarray]
MASK = "action_mask"
_LATE_MASK = f"{MASK} is in the info of a step, but was not in that of reset. Give it in both."


class SpecError(RunError):
    """An environment gave something that its own spaces rule out."""


def field_name(path: tuple[str | int, ...]) -> str:
    return "/".join(["observation", *map(str, path)])


@dataclasses.dataclass(frozen=True)
class Field:
    """One array of an observation."""

    path: tuple[str | int, ...]  # The keys that lead to it; empty if it is the whole observation.
    shape: tuple[int, ...]
    dtype: str
    categories: tuple[int, ...] = ()  # For discrete data: how many values each element takes,
    starts: tuple[int, ...] = ()  # and the lowest of them.
    scale: float = 1.0  # Brings pixel values to the range 0 to 1.

    @functools.cached_property
    def name(self) -> str:
        return field_name(self.path)

    @property
    def is_image(self) -> bool:
        if self.categories or len(self.shape) not in (2, 3):
            return False
        if len(self.shape) == 2:
            return self.dtype == "uint8" and min(self.shape) >= 16
        return min(self.shape[1:] if self.channels_first else self.shape[:2]) >= 5

    @property
    def channels_first(self) -> bool:
        return len(self.shape) == 3 and self.shape[0] < min(self.shape[1:])

    def pick(self, nest: Any) -> Any:
        try:
            return functools.reduce(operator.getitem, self.path, nest)
        except (KeyError, IndexError, TypeError):
            raise SpecError(f"{self.name} is missing.") from None

    def batch(self, values: Any) -> np.ndarray:
        """A checked copy of this field's values in several observations."""
        array = _as_batch(values, self.name, self.shape)
        if array.dtype.kind == "f" and not np.isfinite(array).all():
            raise SpecError(f"{self.name} holds NaN or infinity.")
        if self.categories:
            index = array.reshape(len(array), -1) - np.array(self.starts)
            if ((index < 0) | (index >= self.categories) | (index % 1 != 0)).any():
                raise SpecError(f"{self.name} holds a value outside its discrete space.")
        converted = array.astype(self.dtype, copy=False)
        is_cast_to_integers = converted is not array and converted.dtype.kind != "f"
        if is_cast_to_integers and (converted != array).any():
            raise SpecError(f"{self.name} holds {array.dtype} values that are not {self.dtype}.")
        return converted


@dataclasses.dataclass(frozen=True)
class Actions:
    """A Discrete or MultiDiscrete space. Each combination of the latter is one action."""

    shape: tuple[int, ...]
    sizes: tuple[int, ...]
    starts: tuple[int, ...]
    dtype: str

    @property
    def count(self) -> int:
        return math.prod(self.sizes)

    @functools.cached_property
    def values(self) -> np.ndarray:
        """The environment's own action for each index."""
        digits = np.stack(np.unravel_index(np.arange(self.count), self.sizes), axis=-1)
        return (digits + self.starts).reshape(-1, *self.shape).astype(self.dtype)

    def index(self, action: Any) -> int:
        return int(np.ravel_multi_index(tuple(np.ravel(action) - self.starts), self.sizes))

    def masks(self, values: Any) -> np.ndarray:
        """Checked masks, one entry per action. A tuple holds one mask for each dimension."""
        if isinstance(values[0], tuple) and np.ndim(values[0][0]):
            values = [functools.reduce(np.multiply.outer, parts).ravel() for parts in values]
        elif np.shape(values[0]) == self.sizes:
            values = [np.ravel(mask) for mask in values]
        return _as_batch(values, MASK, (self.count,)) != 0


@dataclasses.dataclass(frozen=True)
class Spec:
    fields: tuple[Field, ...]
    actions: Actions
    mask_source: str | None = None  # "observation", "info" or None.

    def stack(self, nests: Sequence[Any], infos: Sequence[dict[str, Any]]) -> Observation:
        """Several environments' observations as one checked batch."""
        flat = {
            field.name: field.batch([field.pick(nest) for nest in nests] if field.path else nests)
            for field in self.fields
        }
        if self.mask_source:
            holders = infos if self.mask_source == "info" else nests
            flat[MASK] = self.actions.masks([self._mask_in(holder) for holder in holders])
        elif MASK in infos[0]:
            raise SpecError(_LATE_MASK)
        return flat

    def flatten(self, nest: Any, info: dict[str, Any]) -> Observation:
        """A checked copy of observations that are already batched."""
        flat = {field.name: field.batch(field.pick(nest)) for field in self.fields}
        if self.mask_source:
            masks = self._mask_in(info if self.mask_source == "info" else nest)
            is_per_dimension = isinstance(masks, tuple)
            rows = list(zip(*masks, strict=True)) if is_per_dimension else masks
            flat[MASK] = self.actions.masks(rows)
        elif MASK in info:
            raise SpecError(_LATE_MASK)
        return flat

    def nest(self, flat: dict[str, Any]) -> Any:
        """Undoes `flatten`, less the mask."""
        return _nest({field.path: flat[field.name] for field in self.fields})

    def arrays(self) -> dict[str, tuple[str, tuple[int, ...]]]:
        """The dtype and shape of each array in a flat observation."""
        arrays = {field.name: (field.dtype, field.shape) for field in self.fields}
        return arrays | ({MASK: ("bool", (self.actions.count,))} if self.mask_source else {})

    def difference_from(self, other: "Spec") -> str | None:
        if self.actions != other.actions:
            return f"its actions are {self.actions}, not {other.actions}"
        if different := set(self.fields) ^ set(other.fields):
            return f"{min(field.name for field in different)} differs"
        if self.mask_source != other.mask_source:
            return "one has action masks and the other has not"
        return None

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> "Spec":
        def frozen(part: dict[str, Any]) -> dict[str, Any]:
            return {k: tuple(v) if isinstance(v, list) else v for k, v in part.items()}

        fields = tuple(Field(**frozen(field)) for field in data["fields"])
        return cls(fields, Actions(**frozen(data["actions"])), data["mask_source"])

    def _mask_in(self, holder: Any) -> Any:
        if MASK not in holder:
            raise SpecError(f"{MASK} is missing from the {self.mask_source}; reset gave one.")
        return holder[MASK]


def _as_batch(values: Any, name: str, shape: tuple[int, ...]) -> np.ndarray:
    try:
        array = np.array(values)
    except ValueError:
        raise SpecError(f"{name} changes shape, but its space says {shape}.") from None
    if array.dtype.kind not in "biuf":
        raise SpecError(f"{name} is not numeric.")
    if array.shape[1:] != shape or array.ndim == 0:
        raise SpecError(f"{name} has shape {array.shape[1:]}, but its space says {shape}.")
    return array


def _nest(leaves: dict[tuple[str | int, ...], Any]) -> Any:
    if () in leaves:
        return leaves[()]
    children = {
        key: _nest({path[1:]: leaf for path, leaf in leaves.items() if path[0] == key})
        for key in dict.fromkeys(path[0] for path in leaves)
    }
    return tuple(children.values()) if list(children) == list(range(len(children))) else children
