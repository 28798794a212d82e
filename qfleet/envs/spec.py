"""The `Spec`: what an environment shows and takes, in a form that is stored with a policy.

Inside qfleet an observation is a flat dict of arrays, whatever nest it came in, and an action is an
index from 0. A `Field` describes one of those arrays, a `FieldReader` takes it out of what the
environment gives, and `Actions` maps the indices back.

The attributes of these dataclasses are the stored form, by `dataclasses.asdict`. A new one needs a
default that means what older files meant.
"""

import dataclasses
import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, Literal

import numpy as np

from qfleet.envs.actions import Actions, read_masks, rows_of
from qfleet.envs.arrays import MASK, KeyPath, SpecError, as_batch, is_finite, nest_of, pick, stacked
from qfleet.envs.rows import MOST_ROWS, RowsReader, label_codes, restrict
from qfleet.envs.table_columns import Column

Observation = dict[str, np.ndarray]

# The keys under which adapters pass through Gymnasium's info what its `step` has no place for.
PRESENT = "present"  # Whether each agent of a team is still there.
DECIDER = "agent_index"  # Which of the `deciders` is shown this observation.
DISCOUNT = "qfleet_discount"  # From 0 to 1 in dm-env, and -1 in self-play when the turn passes.
NO_TURN = "qfleet_no_turn"  # The game was over before the seat's first turn: the action is ignored.

MOST_ONE_HOT = 4096  # Categories.

_LATE_MASK = f"{MASK} is in the info of a step, but was not in that of reset. Give it in both."


def field_name(path: KeyPath) -> str:
    return "/".join(["observation", *map(str, path)])


@dataclasses.dataclass(frozen=True)
class Field:
    """The description of one array of an observation.

    The attributes up to `role` say what the environment shows, and they alone are compared. The
    others say how a run chose to read it.
    """

    path: KeyPath  # The keys that lead to it; empty if it is the whole observation.
    shape: tuple[int, ...]
    dtype: str
    categories: tuple[int, ...] = ()  # For discrete data: how many values each element takes,
    starts: tuple[int, ...] = ()  # and the lowest of them.
    scale: float = 1.0  # Brings pixel values to the range 0 to 1.
    # If it is a list of rows: the parts of one, by their paths in it. `shape` is then ragged.
    row: tuple["Field", ...] = ()
    is_stacked: bool = False  # The list is a tuple with a column for each part.
    # A text, which is stored as its code; or one of a graph's two lists, or an edge's two ends.
    role: Literal["label", "nodes", "edges", "link"] | None = None
    # Taken off each element before it is cut to float32, which would lose its changes.
    offset: tuple[float, ...] = dataclasses.field(default=(), compare=False)
    is_grey_image: bool = dataclasses.field(default=False, compare=False)  # Though of floats.
    is_folded: bool = dataclasses.field(default=False, compare=False)  # See networks/categories.py.
    # If it is packed: the small fields that it holds end to end, so that their number costs little.
    members: tuple["Field", ...] = dataclasses.field(default=(), compare=False)
    columns: tuple[Column, ...] = dataclasses.field(default=(), compare=False)  # Of a log's table.

    @functools.cached_property
    def name(self) -> str:
        return field_name(self.path)

    @property
    def size(self) -> int:
        """The numbers in it or, in a list, those of one row."""
        return math.prod(self.shape[1:] if self.row else self.shape)

    @property
    def numbers_in_row(self) -> int:
        return sum(part.size for part in self.row if not (part.categories or part.role))

    def name_in_row(self, part: "Field") -> str:
        return field_name((*self.path, *part.path))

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
        """This field's part of an observation, as it is."""
        return pick(nest, self.path, self.name)

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> "Field":
        values = _with_tuples(data)
        values["members"] = tuple(cls.from_json(member) for member in data.get("members", ()))
        values["row"] = tuple(cls.from_json(part) for part in data.get("row", ()))
        values["columns"] = tuple(Column(**_with_tuples(x)) for x in data.get("columns", ()))
        return cls(**values)


class FieldReader:
    """Takes one field out of an environment's observations, as a checked array of its own."""

    def __init__(self, field: Field) -> None:
        self.field = field
        self._dtype = np.dtype(field.dtype)
        self._starts, self._sizes = np.array(field.starts), np.array(field.categories)
        self._offset = np.reshape(field.offset, field.shape) if field.offset else None

    def stack(self, nests: Sequence[Any]) -> np.ndarray:
        """Reads a list of observations."""
        field = self.field
        values = [field.pick(nest) for nest in nests] if field.path else nests
        return self._checked(stacked(values, field.name, field.shape))

    def batch(self, nest: Any) -> np.ndarray:
        """Reads one nest whose arrays already have a batch axis."""
        field = self.field
        return self._checked(as_batch(field.pick(nest), field.name, field.shape))

    def leaves(self, array: Any) -> dict[KeyPath, Any]:
        """Undoes `batch`: the environment's own arrays, by their paths. It works on JAX's too."""
        return {self.field.path: self._with_offset(array)}

    def _with_offset(self, array: Any) -> Any:
        return array if self._offset is None else array + self._offset

    def _checked(self, array: np.ndarray) -> np.ndarray:
        field = self.field
        if array.dtype.kind == "f" and not is_finite(array):
            raise SpecError(f"{field.name} holds NaN or infinity.")
        if field.categories:
            index = array.reshape(len(array), len(self._sizes)) - self._starts
            if ((index < 0) | (index >= self._sizes) | (index % 1 != 0)).any():
                raise SpecError(f"{field.name} holds a value outside its discrete space.")
        if self._offset is not None:
            array = array - self._offset
        if array.dtype == self._dtype:
            return array
        converted = array.astype(self._dtype)
        if converted.dtype.kind == "f":
            if not is_finite(converted):
                raise SpecError(f"{field.name} holds a value too large for {field.dtype}.")
        elif (converted != array).any():
            raise SpecError(f"{field.name} holds {array.dtype} values that are not {field.dtype}.")
        return converted


class _LabelReader(FieldReader):
    """Reads a text as its code."""

    def stack(self, nests: Sequence[Any]) -> np.ndarray:
        labels = [self.field.pick(nest) for nest in nests]
        return np.array(label_codes(labels, self.field.name), self._dtype)

    def batch(self, nest: Any) -> np.ndarray:
        return np.array(label_codes(self.field.pick(nest), self.field.name), self._dtype)


class _PackedReader(FieldReader):
    """Reads the members of a packed field into one row each."""

    def __init__(self, field: Field) -> None:
        super().__init__(field)
        self._members = [FieldReader(member) for member in field.members]
        self._pick_members: Callable[[Any], Any] = functools.partial(_pick_each, field.members)
        if all(len(member.path) == 1 for member in field.members):
            self._pick_members = operator.itemgetter(*(x.path[0] for x in field.members))

    def stack(self, nests: Sequence[Any]) -> np.ndarray:
        try:
            rows = [np.concatenate(self._pick_members(nest), axis=None) for nest in nests]
            return self._checked(as_batch(rows, self.field.name, self.field.shape))
        except (SpecError, LookupError, TypeError, ValueError):  # One by one, to name the culprit.
            return self._joined([member.stack(nests) for member in self._members])

    def batch(self, nest: Any) -> np.ndarray:
        return self._joined([member.batch(nest) for member in self._members])

    def leaves(self, array: Any) -> dict[KeyPath, Any]:
        array = self._with_offset(array)
        leaves, start = {}, 0
        for member in self.field.members:
            part = array[..., start : start + member.size]
            leaves[member.path] = part.reshape(*array.shape[:-1], *member.shape)
            start += member.size
        return leaves

    def _joined(self, arrays: list[np.ndarray]) -> np.ndarray:
        return np.hstack([x.reshape(len(x), -1) for x in arrays]).astype(self._dtype)


@dataclasses.dataclass(frozen=True)
class Spec:
    """An environment's or a log's observations, actions, masks and players."""

    fields: tuple[Field, ...]
    actions: Actions
    mask_source: Literal["observation", "info"] | None = None
    agents: tuple[str | int, ...] = ()  # Of a team. Each array then has an axis for them, first.
    mask_key: str = MASK  # In the observation. In the info it always has the usual name.
    mask_layout: str | None = None  # As the setting.
    players: tuple[str | int, ...] = ()  # The two sides, in self-play.
    marks_absence: bool = False  # Whether a team's observations have `PRESENT`.
    candidates: str | None = None  # The name of the field of which an action picks a row.
    most_choices: int = MOST_ROWS  # The rows of that field for which the environment has actions.
    has_events: bool = False  # Its steps come with `Events`.
    has_streams: bool = False  # Several decision makers take turns, each for its own rewards.
    deciders: tuple[str | int, ...] = ()  # Their names, if the network is told which is which.

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> "Spec":
        values = _with_tuples(data)
        values["fields"] = tuple(Field.from_json(field) for field in data["fields"])
        values["actions"] = Actions(**_with_tuples(data["actions"]))
        return cls(**values)

    @functools.cached_property
    def member(self) -> "Spec":
        """What one agent of a team shows and takes."""
        return dataclasses.replace(self, agents=(), marks_absence=False)

    @functools.cached_property
    def leaves(self) -> tuple[Field, ...]:
        """The fields as the environment has them, with none packed."""
        return tuple(leaf for field in self.fields for leaf in field.members or [field])

    @functools.cached_property
    def readers(self) -> dict[str, Any]:
        """A `FieldReader` or a `RowsReader` for each field, by its name."""
        return {field.name: _reader_of(field) for field in self.fields}

    @functools.cached_property
    def lists(self) -> dict[str, Field]:
        """The fields that are lists of rows, by name."""
        return {field.name: field for field in self.fields if field.row}

    @property
    def columns(self) -> tuple[Column, ...]:
        """The columns of the log that it was inferred from, if any. They are its only field."""
        return self.fields[0].columns

    @property
    def has_images(self) -> bool:
        return any(field.is_image for field in self.fields)

    @property
    def choices(self) -> tuple[int, ...]:
        """The shape of one observation's values. An action is their argmax on the last axis."""
        return (*self._team_axis, *self.actions.exists.shape)

    def arrays(self) -> dict[str, tuple[str, tuple[int, ...]]]:
        """The dtype and shape of each array in a flat observation."""
        arrays = {field.name: (field.dtype, field.shape) for field in self.fields}
        if self.candidates:
            arrays[MASK] = "bool", self.lists[self.candidates].shape[:1]
        elif self.mask_source:
            arrays[MASK] = "bool", self.actions.exists.shape
        if self.marks_absence:
            arrays[PRESENT] = "bool", ()
        if self.deciders:
            arrays[DECIDER] = "int32", ()
        return {name: (kind, (*self._team_axis, *shape)) for name, (kind, shape) in arrays.items()}

    def difference_from(self, other: "Spec") -> str | None:
        """In words, the first way in which the two are not the same task. None if they are."""
        if (self.agents, self.deciders) != (other.agents, other.deciders):
            return f"it has {self._describe_agents()}, not {other._describe_agents()}"
        if self.actions != other.actions:
            return self.actions.difference_from(other.actions)
        # A policy that was trained blind to every list, as early ones were, goes on without.
        leaves = [field for field in self.leaves if other.lists or not field.row]
        if different := set(leaves) ^ set(other.leaves):
            return f"{min(field.name for field in different)} differs"
        if self.mask_source != other.mask_source:
            return "one has action masks and the other has not"
        return None

    def stack(self, nests: Sequence[Any], infos: Sequence[dict[str, Any]]) -> Observation:
        """Several environments' observations as one checked batch."""
        if self.agents:
            return self._stack_teams(nests, infos)
        flat = {name: reader.stack(nests) for name, reader in self.readers.items()}
        if self.deciders:
            flat[DECIDER] = np.array([info[DECIDER] for info in infos], np.int32)
        if self.mask_source:
            holders = infos if self.mask_source == "info" else nests
            return self._with_masks(flat, [self.mask_in(holder) for holder in holders])
        if MASK in infos[0]:
            raise SpecError(_LATE_MASK)
        return self._with_masks(flat, ()) if self.candidates else flat

    def flatten(self, nest: Any, info: dict[str, Any]) -> Observation:
        """A checked copy of observations that are already batched."""
        if self.agents:
            return self._flatten_teams(nest, info)
        flat = {name: reader.batch(nest) for name, reader in self.readers.items()}
        if self.mask_source:
            holder = info if self.mask_source == "info" else nest
            return self._with_masks(flat, rows_of(self.mask_in(holder)))
        if MASK in info:
            raise SpecError(_LATE_MASK)
        return self._with_masks(flat, ()) if self.candidates else flat

    def nest(self, flat: dict[str, Any]) -> Any:
        """Undoes `flatten`, less the mask."""
        leaves = {}
        for name, reader in self.readers.items():
            leaves.update(reader.leaves(flat[name]))
        return nest_of(leaves)

    def mask_in(self, holder: Any) -> Any:
        """The mask as it is given. `holder` is the observation or the info, by `mask_source`."""
        key = MASK if self.mask_source == "info" else self.mask_key
        if key not in holder:
            raise SpecError(f"{key} is missing from the {self.mask_source}; reset gave one.")
        return holder[key]

    def encode(self, actions: np.ndarray) -> np.ndarray:
        """The checked indices of a batch of the environment's own actions."""
        flat = actions.reshape(-1, *actions.shape[2:]) if self.agents else actions
        return self.actions.encode(flat).reshape(len(actions), *self.choices[:-1])

    def random_actions(self, observation: Observation, random: np.random.Generator) -> np.ndarray:
        """A random allowed action for the observation of one environment, with a batch axis."""
        allowed = observation.get(MASK, self.actions.exists)
        if self.candidates:
            return (allowed * (1 + random.random(allowed.shape[-1]))).argmax(-1)
        return (self.actions.exists * (allowed + random.random((1, *self.choices)))).argmax(-1)

    @property
    def _team_axis(self) -> tuple[int, ...]:
        return (len(self.agents),) if self.agents else ()

    def _describe_agents(self) -> str:
        if self.deciders:
            return f"{', '.join(map(str, self.deciders))} with own_rewards"
        return f"the agents {', '.join(map(str, self.agents))}" if self.agents else "one agent"

    def _with_masks(self, flat: Observation, masks: Any) -> Observation:
        if name := self.candidates:
            flat[MASK] = restrict(flat[name], self.lists[name], masks, self.most_choices)
        else:
            flat[MASK] = read_masks(self.actions, masks, self.mask_layout)
        return flat

    def _stack_teams(self, nests: Sequence[Any], infos: Sequence[dict[str, Any]]) -> Observation:
        member_nests = [member for team in nests for member in team]
        member_infos = [{MASK: mask} for info in infos for mask in info.get(MASK, ())]
        flat = self.member.stack(member_nests, member_infos or [{}])
        flat = {name: x.reshape(len(nests), -1, *x.shape[1:]) for name, x in flat.items()}
        if self.marks_absence:
            flat[PRESENT] = np.ones((len(nests), len(self.agents)), bool)
            for row, info in zip(flat[PRESENT], infos, strict=False):
                row[:] = info.get(PRESENT, True)
        return flat

    def _flatten_teams(self, nest: Any, info: dict[str, Any]) -> Observation:
        """`nest` has a batch for each member, and the info a list of masks for each team."""
        infos = [{MASK: list(masks)} for masks in zip(*info.get(MASK, ()), strict=True)]
        members = list(map(self.member.flatten, nest, infos or [{}] * len(nest)))
        flat = {name: np.stack([each[name] for each in members], axis=1) for name in members[0]}
        if self.marks_absence:
            flat[PRESENT] = np.ones(flat[self.fields[0].name].shape[:2], bool)
        return flat


def _reader_of(field: Field) -> FieldReader | RowsReader:
    if field.row:
        return RowsReader(field)
    if field.role == "label":
        return _LabelReader(field)
    return _PackedReader(field) if field.members else FieldReader(field)


def _pick_each(members: Sequence[Field], nest: Any) -> list[Any]:
    return [member.pick(nest) for member in members]


def _with_tuples(data: dict[str, Any]) -> dict[str, Any]:
    """A JSON object, with its lists as the tuples that they were."""
    return {name: _as_tuples(value) for name, value in data.items()}


def _as_tuples(value: Any) -> Any:
    return tuple(map(_as_tuples, value)) if isinstance(value, list) else value
