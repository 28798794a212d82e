"""What an environment shows and takes, in a form that can be stored with a policy.

Inside qfleet an observation is a flat dict of arrays, whatever nest it came in, and an action
is an index from 0 (see `Actions`).
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from qfleet.envs.actions import Actions
from qfleet.envs.arrays import MASK, SpecError, nest_of
from qfleet.envs.columns import Column
from qfleet.envs.fields import Field, frozen
from qfleet.envs.masks import read_masks, rows_of

Observation = dict[str, np.ndarray]
# What acting adds to an observation: with several discounts, and for an agent with a state.
GAMMA, LAST_ACTION, LAST_REWARD = "gamma", "last_action", "last_reward"
VISITED = "visited"  # With a novelty bonus: the count of `Visits`.
STATE = "state"  # The agent's state travels to the forward pass as a part of the observation.
PRESENT = "present"  # Whether each agent of a team is still there. It comes in the info.
_LATE_MASK = f"{MASK} is in the info of a step, but was not in that of reset. Give it in both."


@dataclasses.dataclass(frozen=True)
class Spec:
    fields: tuple[Field, ...]
    actions: Actions
    mask_source: str | None = None  # "observation", "info" or None.
    agents: tuple[str | int, ...] = ()  # Of a team. Each array then has an axis for them, first.
    mask_key: str = MASK  # In the observation. In the info it always has the usual name.
    mask_layout: str | None = None  # As the setting.
    players: tuple[str | int, ...] = ()  # The two sides, in self-play.
    marks_absence: bool = False  # Whether a team's observations have `PRESENT`.

    @functools.cached_property
    def member(self) -> "Spec":
        """What one agent shows and takes."""
        return dataclasses.replace(self, agents=(), marks_absence=False)

    @functools.cached_property
    def leaves(self) -> tuple[Field, ...]:
        """The fields as the environment has them."""
        return tuple(leaf for field in self.fields for leaf in field.members or [field])

    @property
    def columns(self) -> tuple[Column, ...]:
        """Of the log that it was inferred from, if any. They are then its only field."""
        return self.fields[0].columns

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
            flat = {name: x.reshape(len(nests), -1, *x.shape[1:]) for name, x in flat.items()}
            if self.marks_absence:
                flat[PRESENT] = np.ones((len(nests), len(self.agents)), bool)
                for row, info in zip(flat[PRESENT], infos, strict=False):
                    row[:] = info.get(PRESENT, True)
            return flat
        flat = {field.name: field.stack(nests) for field in self.fields}
        if self.mask_source:
            holders = infos if self.mask_source == "info" else nests
            flat[MASK] = self._masks([self.mask_in(holder) for holder in holders])
        elif MASK in infos[0]:
            raise SpecError(_LATE_MASK)
        return flat

    def flatten(self, nest: Any, info: dict[str, Any]) -> Observation:
        """A checked copy of observations that are already batched."""
        if self.agents:
            infos = [{MASK: list(masks)} for masks in zip(*info.get(MASK, ()), strict=True)]
            members = list(map(self.member.flatten, nest, infos or [{}] * len(nest)))
            flat = {name: np.stack([m[name] for m in members], axis=1) for name in members[0]}
            if self.marks_absence:
                flat[PRESENT] = np.ones(flat[self.fields[0].name].shape[:2], bool)
            return flat
        flat = {field.name: field.batch(nest) for field in self.fields}
        if self.mask_source:
            flat[MASK] = self._masks(
                rows_of(self.mask_in(info if self.mask_source == "info" else nest))
            )
        elif MASK in info:
            raise SpecError(_LATE_MASK)
        return flat

    def nest(self, flat: dict[str, Any]) -> Any:
        """Undoes `flatten`, less the mask."""
        return nest_of({k: x for f in self.fields for k, x in f.leaves(flat[f.name]).items()})

    def arrays(self) -> dict[str, tuple[str, tuple[int, ...]]]:
        """The dtype and shape of each array in a flat observation."""
        arrays = {field.name: (field.dtype, field.shape) for field in self.fields}
        arrays |= {MASK: ("bool", self.actions.exists.shape)} if self.mask_source else {}
        arrays |= {PRESENT: ("bool", ())} if self.marks_absence else {}
        return {name: (kind, (*self._team_axis, *shape)) for name, (kind, shape) in arrays.items()}

    def random_actions(self, observation: Observation, random: np.random.Generator) -> np.ndarray:
        """Among those that the observation of one environment allows, with a batch axis."""
        allowed = observation.get(MASK, self.actions.exists)
        return (self.actions.exists * (allowed + random.random((1, *self.choices)))).argmax(-1)

    def encode(self, actions: np.ndarray) -> np.ndarray:
        """The checked indices of a batch of the environment's own actions."""
        flat = actions.reshape(-1, *actions.shape[2:]) if self.agents else actions
        return self.actions.encode(flat).reshape(len(actions), *self.choices[:-1])

    def difference_from(self, other: "Spec") -> str | None:
        if self.agents != other.agents:
            return f"its agents are {self.agents}, not {other.agents}"
        if self.actions != other.actions:
            return f"its actions are {self.actions}, not {other.actions}"
        if different := set(self.leaves) ^ set(other.leaves):
            return f"{min(field.name for field in different)} differs"
        if self.mask_source != other.mask_source:
            return "one has action masks and the other has not"
        return None

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> "Spec":
        fields = tuple(map(Field.from_json, data["fields"]))
        actions = Actions(**{name: frozen(x) for name, x in data["actions"].items()})
        others = {name: frozen(x) for name, x in data.items() if name not in ("fields", "actions")}
        return cls(fields, actions, **others)

    def mask_in(self, holder: Any) -> Any:
        """Takes the observation or the info, as `mask_source` says."""
        key = MASK if self.mask_source == "info" else self.mask_key
        if key not in holder:
            raise SpecError(f"{key} is missing from the {self.mask_source}; reset gave one.")
        return holder[key]

    @property
    def _team_axis(self) -> tuple[int, ...]:
        return (len(self.agents),) if self.agents else ()

    def _masks(self, values: Any) -> np.ndarray:
        return read_masks(self.actions, values, self.mask_layout)
