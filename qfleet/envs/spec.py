"""What an environment shows and takes, in a form that can be stored with a policy.

Inside qfleet an observation is a flat dict of arrays, whatever nest it came in, and an action
is an index from 0 (see `Actions`).
"""

import dataclasses
import functools
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from qfleet.envs.actions import Actions
from qfleet.envs.arrays import MASK, SpecError, as_batch, is_finite

Observation = dict[str, np.ndarray]
# What acting adds to an observation: with several discounts, and for an agent with a state.
GAMMA, LAST_ACTION, LAST_REWARD = "gamma", "last_action", "last_reward"
_LATE_MASK = f"{MASK} is in the info of a step, but was not in that of reset. Give it in both."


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
        array = as_batch(values, self.name, self.shape)
        if array.dtype.kind == "f" and not is_finite(array):
            raise SpecError(f"{self.name} holds NaN or infinity.")
        if self.categories:
            index = array.reshape(len(array), len(self.categories)) - np.array(self.starts)
            if ((index < 0) | (index >= self.categories) | (index % 1 != 0)).any():
                raise SpecError(f"{self.name} holds a value outside its discrete space.")
        if array.dtype == self._dtype:
            return array
        converted = array.astype(self._dtype)
        is_cast_to_integers = converted.dtype.kind != "f"
        if not is_cast_to_integers and not is_finite(converted):
            raise SpecError(f"{self.name} holds a value too large for {self.dtype}.")
        if is_cast_to_integers and (converted != array).any():
            raise SpecError(f"{self.name} holds {array.dtype} values that are not {self.dtype}.")
        return converted

    @functools.cached_property
    def _dtype(self) -> np.dtype[Any]:
        return np.dtype(self.dtype)


@dataclasses.dataclass(frozen=True)
class Spec:
    fields: tuple[Field, ...]
    actions: Actions
    mask_source: str | None = None  # "observation", "info" or None.
    agents: tuple[str | int, ...] = ()  # Of a team. Each array then has an axis for them, first.

    @functools.cached_property
    def member(self) -> "Spec":
        """What one agent shows and takes."""
        return dataclasses.replace(self, agents=())

    @property
    def has_images(self) -> bool:
        return any(field.is_image for field in self.fields)

    @property
    def choices(self) -> tuple[int, ...]:
        """The shape of one observation's values. An action is their argmax on the last axis."""
        return (*self._team_axis, *self.actions.exists.shape)

    def stack(self, nests: Sequence[Any], infos: Sequence[dict[str, Any]]) -> Observation:
        """Several environments' observations as one checked batch."""
        if self.agents:
            masks = [{MASK: mask} for info in infos for mask in info.get(MASK, ())]
            flat = self.member.stack([each for nest in nests for each in nest], masks or [{}])
            return {name: x.reshape(len(nests), -1, *x.shape[1:]) for name, x in flat.items()}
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
        if self.agents:
            infos = [{MASK: list(masks)} for masks in zip(*info.get(MASK, ()), strict=True)]
            members = list(map(self.member.flatten, nest, infos or [{}] * len(nest)))
            return {name: np.stack([m[name] for m in members], axis=1) for name in members[0]}
        flat = {field.name: field.batch(field.pick(nest)) for field in self.fields}
        if self.mask_source:
            masks = self._mask_in(info if self.mask_source == "info" else nest)
            if getattr(masks, "dtype", None) == "object":  # How Gymnasium batches lists.
                given = next(mask for mask in masks if mask is not None)
                masks = [given if mask is None else mask for mask in masks]  # A partial reset's.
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
        arrays |= {MASK: ("bool", self.actions.exists.shape)} if self.mask_source else {}
        return {name: (kind, (*self._team_axis, *shape)) for name, (kind, shape) in arrays.items()}

    def encode(self, actions: np.ndarray) -> np.ndarray:
        """The checked indices of a batch of the environment's own actions."""
        flat = actions.reshape(-1, *actions.shape[2:]) if self.agents else actions
        return self.actions.encode(flat).reshape(len(actions), *self.choices[:-1])

    def difference_from(self, other: "Spec") -> str | None:
        if self.agents != other.agents:
            return f"its agents are {self.agents}, not {other.agents}"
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
        actions = Actions(**frozen(data["actions"]))
        return cls(fields, actions, data["mask_source"], tuple(data.get("agents", ())))

    @property
    def _team_axis(self) -> tuple[int, ...]:
        return (len(self.agents),) if self.agents else ()

    def _mask_in(self, holder: Any) -> Any:
        if MASK not in holder:
            raise SpecError(f"{MASK} is missing from the {self.mask_source}; reset gave one.")
        return holder[MASK]


def _nest(leaves: dict[tuple[str | int, ...], Any]) -> Any:
    if () in leaves:
        return leaves[()]
    children = {
        key: _nest({path[1:]: leaf for path, leaf in leaves.items() if path[0] == key})
        for key in dict.fromkeys(path[0] for path in leaves)
    }
    return tuple(children.values()) if list(children) == list(range(len(children))) else children
