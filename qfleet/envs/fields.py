"""One array of an observation."""

import dataclasses
import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from qfleet.envs.arrays import SpecError, as_batch, is_finite, pick, stacked
from qfleet.envs.columns import Column


def field_name(path: tuple[str | int, ...]) -> str:
    return "/".join(["observation", *map(str, path)])


@dataclasses.dataclass(frozen=True)
class Field:
    """The last four attributes say how a run reads it, and no environment differs by them."""

    path: tuple[str | int, ...]  # The keys that lead to it; empty if it is the whole observation.
    shape: tuple[int, ...]
    dtype: str
    categories: tuple[int, ...] = ()  # For discrete data: how many values each element takes,
    starts: tuple[int, ...] = ()  # and the lowest of them.
    scale: float = 1.0  # Brings pixel values to the range 0 to 1.
    # Taken off each element before it is cut to float32, which would lose its changes.
    offset: tuple[float, ...] = dataclasses.field(default=(), compare=False)
    is_grey_image: bool = dataclasses.field(default=False, compare=False)  # Though of floats.
    # Small fields that it holds end to end, so that their number costs little.
    members: tuple["Field", ...] = dataclasses.field(default=(), compare=False)
    columns: tuple[Column, ...] = dataclasses.field(default=(), compare=False)  # Of a log's table.

    @functools.cached_property
    def name(self) -> str:
        return field_name(self.path)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_image(self) -> bool:
        if self.categories or len(self.shape) not in (2, 3):
            return False
        if len(self.shape) == 2:
            return self.is_grey_image or (self.dtype == "uint8" and min(self.shape) >= 16)
        return min(self.shape[1:] if self.channels_first else self.shape[:2]) >= 5

    @property
    def channels_first(self) -> bool:
        return len(self.shape) == 3 and self.shape[0] < min(self.shape[1:])

    def pick(self, nest: Any) -> Any:
        return pick(nest, self.path, self.name)

    def stack(self, nests: Sequence[Any]) -> np.ndarray:
        """A checked copy of this field's values in several observations."""
        if not self.members:
            values = [self.pick(nest) for nest in nests] if self.path else nests
            return self._checked(stacked(values, self.name, self.shape))
        try:
            rows = [np.concatenate(self._pick_members(nest), axis=None) for nest in nests]
            return self._checked(as_batch(rows, self.name, self.shape))
        except (SpecError, LookupError, TypeError, ValueError):  # One by one, to name the culprit.
            return self._joined([member.stack(nests) for member in self.members])

    def batch(self, nest: Any) -> np.ndarray:
        """The same, from observations that are already batched."""
        if self.members:
            return self._joined([member.batch(nest) for member in self.members])
        return self._checked(as_batch(self.pick(nest), self.name, self.shape))

    def leaves(self, array: Any) -> dict[tuple[str | int, ...], Any]:
        """Undoes `batch`: the environment's own arrays by their paths."""
        array = array + self._offset if self.offset else array
        leaves, start = {}, 0
        for member in self.members:
            part = array[..., start : (start := start + member.size)]
            leaves[member.path] = part.reshape(*array.shape[:-1], *member.shape)
        return leaves or {self.path: array}

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> "Field":
        members = tuple(map(cls.from_json, data.get("members", ())))
        columns = tuple(Column(**_frozen_values(x)) for x in data.get("columns", ()))
        return dataclasses.replace(cls(**_frozen_values(data)), members=members, columns=columns)

    def _checked(self, array: np.ndarray) -> np.ndarray:
        if array.dtype.kind == "f" and not is_finite(array):
            raise SpecError(f"{self.name} holds NaN or infinity.")
        if self.categories:
            starts, sizes = self._ranges
            index = array.reshape(len(array), len(sizes)) - starts
            if ((index < 0) | (index >= sizes) | (index % 1 != 0)).any():
                raise SpecError(f"{self.name} holds a value outside its discrete space.")
        if self.offset:
            array = array - self._offset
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

    @functools.cached_property
    def _ranges(self) -> tuple[np.ndarray, np.ndarray]:
        return np.array(self.starts), np.array(self.categories)

    @functools.cached_property
    def _offset(self) -> np.ndarray:
        return np.reshape(self.offset, self.shape)

    @functools.cached_property
    def _pick_members(self) -> Callable[[Any], Any]:
        if all(len(member.path) == 1 for member in self.members):
            return operator.itemgetter(*(member.path[0] for member in self.members))
        return functools.partial(_pick_each, self.members)

    def _joined(self, arrays: list[np.ndarray]) -> np.ndarray:
        return np.hstack([x.reshape(len(x), -1) for x in arrays]).astype(self._dtype)


def frozen(value: Any) -> Any:
    """JSON's lists as the tuples that they were."""
    return tuple(map(frozen, value)) if isinstance(value, list) else value


def _frozen_values(data: dict[str, Any]) -> dict[str, Any]:
    return {name: frozen(x) for name, x in data.items()}


def _pick_each(members: Sequence[Field], nest: Any) -> list[Any]:
    return [member.pick(nest) for member in members]
