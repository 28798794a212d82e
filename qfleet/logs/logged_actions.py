"""The actions in a table, and the columns that say which actions were allowed."""

import contextlib
import re
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from qfleet.envs.actions import Actions
from qfleet.envs.arrays import MASK, SpecError
from qfleet.envs.table_observations import numbered
from qfleet.errors import InputError
from qfleet.logs.cell_values import action_index, action_mask_of, are_flags, flag_of, listed_items
from qfleet.logs.episode_rows import EpisodeRows
from qfleet.logs.table_layout import required_column

_MOST_ACTIONS = 1000
_USUAL_MASK_NAMES = (
    MASK,
    "action_masks",
    "allowed",
    "allowed_actions",
    "possible_actions",
    "available_actions",
    "legal_actions",
    "valid_actions",
)
_MOST_LISTS = 2**16  # A column with more different cells is not searched for lists of actions.
_LISTS_TO_JUDGE_BY = 100


def distinct_actions(rows: EpisodeRows) -> tuple[np.ndarray, list[Any]]:
    """Each row's index, and each action as the log spells it: a number, text or a tuple."""
    indices = np.zeros(len(rows.order), np.int64)
    spellings: list[tuple[Any, ...]] = [()]
    for name in rows.roles.actions:
        codes, labels = rows.text(name)
        is_missing = (codes < 0) & rows.is_step
        if is_missing.any():
            raise rows.fault(name, is_missing, "is no action")
        if len(labels) * len(spellings) > _MOST_ACTIONS**2 or len(labels) > _MOST_ACTIONS:
            raise _too_many(rows, len(labels))
        rows.warn_of_misspellings(name, codes, labels.to_pylist())
        values = _action_values(rows, name, codes, labels.to_pylist())
        # A last observation has no action, so the first step's stands in.
        codes = np.where(rows.is_step, codes, codes[rows.is_step.argmax()])
        indices = indices * len(values) + codes
        spellings = [(*earlier, value) for earlier in spellings for value in values]
    used = np.bincount(indices, minlength=len(spellings)).nonzero()[0]
    distinct = {x: place for place, x in enumerate(sorted({spellings[index] for index in used}))}
    if len(distinct) > _MOST_ACTIONS:
        raise _too_many(rows, len(distinct))
    places = np.zeros(len(spellings), np.int32)
    places[used] = [distinct[spellings[index]] for index in used]
    return places[indices], [x if len(x) > 1 else x[0] for x in distinct]


def inferred_actions(spellings: list[Any]) -> Actions:
    """The space of these actions: a range if they are consecutive integers, or else a list."""
    table = np.array(spellings)
    if table.ndim == 1 and table.dtype.kind == "i" and np.ptp(table) == len(table) - 1:
        return Actions((), (len(table),), (spellings[0],), "int64")
    kind = "str" if table.dtype.kind == "U" else table.dtype.name
    return Actions(table.shape[1:], (len(table),), (0,), kind, labels=tuple(spellings))


def action_indices(rows: EpisodeRows, actions: Actions, allows_others: bool) -> np.ndarray:
    """Each row's action in a given space. With `allows_others`, one that it lacks gets -1."""
    size, count = int(np.prod(actions.shape)), len(rows.roles.actions)
    if count != size:
        raise InputError(f"{rows.table.name} needs {size} columns for the action, and has {count}.")
    if not actions.labels:
        # The quick way. If it fails, the actions are read one by one below, to name the culprit.
        with contextlib.suppress(InputError, SpecError):
            own = np.stack([rows.numbers(name) for name in rows.roles.actions], axis=1)
            own[~rows.is_step] = own[rows.is_step.argmax()]
            if not np.isnan(own).any():
                return actions.encode(own.reshape(-1, *actions.shape)).astype(np.int32)
    places, spellings = distinct_actions(rows)
    indices = np.array([action_index(x, actions) for x in spellings], np.int32)
    is_other = (indices < 0).reshape(len(indices), -1).any(axis=1)
    if is_other.all() or (is_other.any() and not allows_others):
        is_bad = is_other[places] & rows.is_step
        raise rows.fault(rows.roles.actions[0], is_bad, "is outside the action space")
    return indices[places]


def _action_values(rows: EpisodeRows, name: str, codes: np.ndarray, labels: list[str]) -> list[Any]:
    """A column's labels as numbers, unless that would lose something, as it would of 007."""
    kind = rows.table.type_of(name)
    if pa.types.is_boolean(kind):
        return [label == "true" for label in labels]
    if all(re.fullmatch(r"0|-?[1-9]\d{0,17}", x) for x in labels):
        return list(map(int, labels))
    if not all(re.fullmatch(r"[-+]?(0|[1-9]\d{0,14})([.,]\d+)?([eE][-+]?\d+)?", x) for x in labels):
        return labels
    if pa.types.is_float32(kind):  # By its digits, so that 19.99 is not 19.989999771118164.
        values = np.array(labels, float)
    else:
        values = np.zeros(len(labels))
        values[codes[codes >= 0]] = rows.numbers(name)[codes >= 0]
    is_whole = (values % 1 == 0).all() and (abs(values) < 2**63).all()
    return (values.astype(int) if is_whole else values).tolist()


def _too_many(rows: EpisodeRows, count: int) -> InputError:
    return InputError(
        f"{rows.table.name} has {count:,} different actions or more, and a log may have up to "
        f"{_MOST_ACTIONS:,}. Round or group them into a few choices."
    )


class MaskColumns(NamedTuple):
    """The columns that hold a table's action mask, and the name under which a policy takes it."""

    key: str = MASK
    names: tuple[str, ...] = ()  # One that holds lists, or one of flags for each action.


def find_masks(
    rows: EpisodeRows, setting: str | None, actions: Actions, taken: np.ndarray
) -> MaskColumns:
    """The columns of the mask, under the name in `setting`, which is that of `action_mask`.

    By default the usual names are tried, and then any column that lists actions.
    """
    if setting is None:
        return MaskColumns()
    searches = setting in ("auto", MASK)
    stems = _USUAL_MASK_NAMES if searches else (setting,)
    by_lower_case = {name.lower(): name for name in rows.roles.others}
    for stem in stems:
        found = numbered(rows.roles.others, stem)
        by_action = [by_lower_case.get(f"{stem}_{x}".lower(), "") for x in actions.table.tolist()]
        if all(by_action) and len(found) <= len(by_action):
            found = by_action
        if len(found) > 1:
            return MaskColumns(stem, tuple(found))
        # One column of numbers that is called "allowed" may be any amount.
        if found and not (stem == "allowed" and rows.table.is_numeric(found[0])):
            return MaskColumns(found[0], (found[0],))
    if not searches:
        required_column(rows.table, setting, "action_mask")
    for name in rows.roles.others:
        if _lists_actions(rows, name, actions, taken):
            return MaskColumns(name, (name,))
    return MaskColumns()


def logged_masks(
    rows: EpisodeRows, names: tuple[str, ...], actions: Actions, taken: np.ndarray
) -> np.ndarray:
    """Which actions each row allows. An empty cell allows all."""
    if len(names) > 1 and len(names) == actions.count:
        masks = np.stack([_mask_flags(rows, name) for name in names], axis=1)
    elif len(names) == 1:
        masks = _listed_masks(rows, names[0], actions)
    else:  # An action that was never taken has no place in the policy.
        lists = np.stack([rows.numbers(name) for name in names], axis=1)
        own, is_flags = actions.table, np.isin(lists, (0, 1)).all()
        are_indices = own.dtype.kind == "i" and own.min() >= 0 and own.max() < len(names)
        if is_flags and not are_indices:
            raise InputError(
                f"{rows.table.name} has {len(names)} columns like {names[0]}, for "
                f"{actions.count} actions. List the allowed actions in one column."
            )
        masks = lists[:, own] != 0 if is_flags else (lists[..., None] == own).any(axis=1)
    is_forbidden = ~masks[np.arange(len(taken)), taken] & (taken >= 0) & rows.is_step
    if is_forbidden.any():
        raise rows.fault(rows.roles.actions[0], is_forbidden, f"its {names[0]} forbids")
    return masks


def _mask_flags(rows: EpisodeRows, name: str) -> np.ndarray:
    codes, labels = rows.text(name)
    flags = [flag_of(label, if_empty=True) for label in labels.to_pylist()]
    if None in flags:
        raise rows.fault(name, codes == flags.index(None), "is neither true nor false")
    return np.array([*flags, True])[codes]


def _listed_masks(rows: EpisodeRows, name: str, actions: Actions) -> np.ndarray:
    codes, labels = rows.text(name)
    lists = [listed_items(cell, actions) for cell in labels.to_pylist()]
    # A column that is always "0, 1" lists both actions: as flags it would leave no choice.
    as_flags = all(are_flags(x, actions) for x in lists) and lists != [["0", "1"]]
    masks = [action_mask_of(items, actions, as_flags) for items in lists]
    return np.array([*masks, np.ones(actions.count, bool)])[codes]


def _lists_actions(rows: EpisodeRows, name: str, actions: Actions, taken: np.ndarray) -> bool:
    """Whether a column's cells are lists of actions that nearly always hold the one taken."""
    if rows.table.type_of(name) != pa.string() or rows.table.is_numeric(name) or actions.shape:
        return False
    labels = rows.table.text(name).labels
    if not 0 < len(labels) <= _MOST_LISTS:
        return False
    lists = (listed_items(cell, actions) for cell in labels[:_LISTS_TO_JUDGE_BY].to_pylist())
    if max(sum(action_index(item, actions) >= 0 for item in items) for items in lists) < 2:
        return False
    is_listed = _listed_masks(rows, name, actions)[np.arange(len(taken)), taken]
    return is_listed[rows.is_step].mean() > 0.9
