"""Finds the candidates: the field of an observation of which an action picks a row."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from qfleet.envs.actions import checked_flags
from qfleet.envs.arrays import KeyPath, pick
from qfleet.envs.metering import StepMeter
from qfleet.envs.spaces import Space, is_list
from qfleet.envs.spec import field_name
from qfleet.errors import InputError, unknown_name

_LIST_STEPS, _TABLE_STEPS = 200, 8
_FEW_ACTIONS = 3  # So few, beside a list that may be empty, are answers such as yes and no.


class Sight(NamedTuple):
    """An observation on which the agent is to act."""

    observation: Any
    mask: np.ndarray | None
    is_first: bool


def candidates_name(path: KeyPath) -> str:
    """A field as the setting `candidates` names it."""
    return "/".join(map(str, path)) or "observation"


def named_candidates(name: str, leaves: dict[KeyPath, Space], action_space: Space) -> KeyPath:
    """The path of the field that the setting names. Refuses one of which no row can be picked."""
    paths = {spell(path): path for path in leaves for spell in (field_name, candidates_name)}
    if name not in paths:
        raise unknown_name("field in candidates", name, sorted(map(candidates_name, leaves)))
    space = leaves[paths[name]]
    if not (is_list(space) or _is_table(space)):
        raise InputError(
            f"candidates names {name}, which is {space}. It must be a Sequence, a Graph, or a Box "
            "with two axes."
        )
    if not isinstance(action_space, spaces.Discrete):
        raise InputError(f"To pick one of {name}, actions must be Discrete, not {action_space}.")
    return paths[name]


class CandidateSearch:
    """Judges by the spaces and a few steps of one copy. `mask_of` takes an observation and info."""

    def __init__(
        self, env: Any, mask_of: Callable[[Any, Any], Any], meter: StepMeter, actions: Any
    ) -> None:
        self._env = env
        self._mask_of = mask_of
        self._meter = meter
        self._count, self._start = int(actions.n), int(actions.start)

    def among_lists(self, paths: list[KeyPath]) -> KeyPath | None:
        """The list whose lengths fit the actions, if one does."""
        sights = self._sights(_LIST_STEPS, paths)
        seen = [([_length(x.observation, path) for path in paths], x.mask) for x in sights]
        lengths, masks = np.array([x for x, _ in seen]).T, [mask for _, mask in seen]
        found = [path for path, x in zip(paths, lengths, strict=True) if self._fits(x, masks)]
        if len(found) > 1:
            names = " or ".join(f"candidates={candidates_name(path)}" for path in found)
            raise InputError(
                f"An action could pick a row of several lists. Say which, by {names}, or set "
                "candidates=none if it picks none."
            )
        return found[0] if found else None

    def has_one_length(self, path: KeyPath) -> bool:
        lengths = (_length(x.observation, path) for x in self._sights(_LIST_STEPS, [path]))
        first = next(lengths)
        return all(length == first for length in lengths)

    def among_tables(self, leaves: dict[KeyPath, Space]) -> tuple[KeyPath | None, str]:
        """The Box that has a row for each action, if any, and why it may be something else."""
        alike = [path for path, x in leaves.items() if (x.shape or ())[:1] == (self._count,)]
        tables = [path for path in alike if _is_table(leaves[path])]
        if not tables or self._count < 2:
            return None, ""
        path = tables[0]
        if len(alike) > 1:
            return path, "another field has as many entries"
        if leaves[path].shape == (self._count, self._count):
            return path, "it is square, as a board is"
        rows = [
            (np.array(pick(x.observation, path, field_name(path))), x)
            for x in self._sights(_TABLE_STEPS)
        ]
        for table, sight in rows:
            offered = table if sight.mask is None else table[sight.mask[: len(table)]]
            if len(offered) > 1 and (offered == offered[0]).all():
                return path, "its rows can all be alike, so their places may be what counts"
        changes = [
            (before, after)
            for (before, _), (after, sight) in itertools.pairwise(rows)
            if not (sight.is_first or np.array_equal(before, after))
        ]
        for order in (1, -1):
            if changes and all((x[::order][1:] == y[::order][:-1]).all() for x, y in changes):
                return path, "its rows move up at each step, as a history's do"
        return path, ""

    def _fits(self, lengths: np.ndarray, masks: list[Any]) -> bool:
        if masks[0] is None:
            is_an_answer = self._count <= _FEW_ACTIONS and not lengths.all()
            return lengths.max() <= self._count and not is_an_answer
        if any(mask[length:].any() for length, mask in zip(lengths, masks, strict=True) if length):
            return False
        return bool(((lengths > 0) & (lengths <= self._count)).any())

    def _sights(self, steps: int, lists: Sequence[KeyPath] = ()) -> Iterator[Sight]:
        """Random play, by actions that exist whichever of the `lists` they pick from."""
        random, is_first = np.random.default_rng(0), True
        observation, info = self._env.reset(seed=0)
        for _ in range(steps):
            mask = self._mask_of(observation, info or {})
            if mask is not None:
                mask = checked_flags(np.reshape(mask, (1, -1)))[0]
            yield Sight(observation, mask, is_first)
            if self._meter.left < 1:
                return
            count = min([self._count, *(_length(observation, path) for path in lists)])
            allowed = np.arange(count) if mask is None else np.flatnonzero(mask)
            action = self._start + (int(random.choice(allowed)) if len(allowed) else 0)
            self._meter.add(1)
            try:
                observation, _, terminated, truncated, info = self._env.step(action)
                is_first = bool(terminated or truncated)
                if is_first:
                    observation, info = self._env.reset()
            except Exception:  # The run will meet that fault too, and explain it.
                return


def _is_table(space: Space) -> bool:
    return isinstance(space, spaces.Box) and len(space.shape) == 2


def _length(observation: Any, path: KeyPath) -> int:
    rows = pick(observation, path, field_name(path))
    rows = getattr(rows, "nodes", rows)
    while isinstance(rows, dict):  # It has a column for each part of a row.
        rows = next(iter(rows.values()))
    return 1 if rows is None or np.isscalar(rows) else len(rows)
