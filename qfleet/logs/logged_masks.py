"""The columns of a table that say which actions were allowed."""

from typing import NamedTuple

import numpy as np
import pyarrow as pa

from qfleet.envs.actions import Actions
from qfleet.envs.adapting import numbered
from qfleet.envs.arrays import MASK
from qfleet.envs.cell_values import flag_of
from qfleet.envs.spellings import allowed_by, are_flags, index_of, items_in
from qfleet.errors import InputError
from qfleet.logs.rows import Rows

_USUAL_NAMES = [MASK, "action_masks", "allowed"]
_USUAL_NAMES += [f"{x}_actions" for x in ("allowed", "possible", "available", "legal", "valid")]
_MOST_LISTS, _LISTS_TO_JUDGE_BY = 2**16, 100


class MaskColumns(NamedTuple):
    key: str = MASK
    names: tuple[str, ...] = ()  # One that holds lists, or one of flags for each action.


def find_masks(rows: Rows, setting: str | None, actions: Actions, taken: np.ndarray) -> MaskColumns:
    """`setting` is `action_mask`. A column of lists of actions is known under any name."""
    if setting is None:
        return MaskColumns()
    searches = setting in ("auto", MASK)
    lower = {name.lower(): name for name in rows.others}
    for stem in _USUAL_NAMES if searches else [setting]:
        by_action = [lower.get(f"{stem}_{x}".lower(), "") for x in actions.table.tolist()]
        found = numbered(rows.others, stem)
        found = by_action if all(by_action) and len(found) <= len(by_action) else found
        if found and not (stem == "allowed" and not found[1:] and rows.table.is_numeric(found[0])):
            return MaskColumns(stem if found[1:] else found[0], tuple(found))
    if not searches:
        rows.named(setting, "action_mask")
    found = [name for name in rows.others if _lists_actions(rows, name, actions, taken)]
    return MaskColumns(found[0], (found[0],)) if found else MaskColumns()


def logged_masks(
    rows: Rows, names: tuple[str, ...], actions: Actions, taken: np.ndarray
) -> np.ndarray:
    """An empty cell allows every action."""
    if len(names) == actions.count > 1:
        masks = np.stack([_flags(rows, name) for name in names], axis=1)
    elif len(names) == 1:
        masks = _listed(rows, names[0], actions)
    else:  # An action that was never taken has no place in the policy.
        lists = np.stack([rows.numbers(name) for name in names], axis=1)
        own, is_flags = actions.table, np.isin(lists, (0, 1)).all()
        if is_flags and not (own.dtype.kind == "i" and 0 <= own.min() <= own.max() < len(names)):
            raise InputError(
                f"{rows.table.name} has {len(names)} columns like {names[0]}, for "
                f"{actions.count} actions. List the allowed actions in one column."
            )
        masks = lists[:, own] != 0 if is_flags else (lists[..., None] == own).any(axis=1)
    is_forbidden = ~masks[np.arange(len(taken)), taken] & (taken >= 0) & rows.is_step
    if is_forbidden.any():
        raise rows.fault(rows.actions[0], is_forbidden, f"its {names[0]} forbids")
    return masks


def _flags(rows: Rows, name: str) -> np.ndarray:
    codes, labels = rows.text(name)
    flags = [flag_of(label, if_empty=True) for label in labels.to_pylist()]
    if None in flags:
        raise rows.fault(name, codes == flags.index(None), "is neither true nor false")
    return np.array([*flags, True])[codes]


def _listed(rows: Rows, name: str, actions: Actions) -> np.ndarray:
    codes, labels = rows.text(name)
    lists = [items_in(cell, actions) for cell in labels.to_pylist()]
    # Always "0, 1" is a list of both actions: as flags it would leave no choice.
    as_flags = all(are_flags(x, actions) for x in lists) and lists != [["0", "1"]]
    masks = [allowed_by(items, actions, as_flags) for items in lists]
    return np.array([*masks, np.ones(actions.count, bool)])[codes]


def _lists_actions(rows: Rows, name: str, actions: Actions, taken: np.ndarray) -> bool:
    if rows.table.type_of(name) != pa.string() or rows.table.is_numeric(name) or actions.shape:
        return False
    labels = rows.table.text(name).labels
    if not 0 < len(labels) <= _MOST_LISTS:
        return False
    lists = (items_in(cell, actions) for cell in labels[:_LISTS_TO_JUDGE_BY].to_pylist())
    if max(sum(index_of(item, actions) >= 0 for item in items) for items in lists) < 2:
        return False
    return _listed(rows, name, actions)[np.arange(len(taken)), taken][rows.is_step].mean() > 0.9
