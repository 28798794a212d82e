"""Reads what a caller gives a policy that was learned from a table."""

import math
import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np

from qfleet.envs.adapting import numbered
from qfleet.envs.arrays import MASK, SpecError
from qfleet.envs.cell_values import (
    LARGEST,
    NotANumber,
    flag_of,
    is_empty,
    name_key,
    number_of,
    shown,
    text_of,
)
from qfleet.envs.columns import Column
from qfleet.envs.spec import Observation, Spec
from qfleet.envs.spellings import allowed_by, are_flags, items_in


def as_rows(observation: Any, spec: Spec) -> tuple[list[dict[str, Any]], bool] | None:
    """Dicts by `name_key`, and whether it is a batch. None if it is an environment's."""
    if hasattr(observation, "to_dicts"):  # Polars.
        observation = observation.to_dicts()
    elif hasattr(observation, "iloc"):  # A frame or a row of pandas.
        observation = observation.to_dict(*["records"] * (observation.ndim - 1))
    is_batch = isinstance(observation, list) and bool(observation)
    given = observation if is_batch else [observation]
    if not all(isinstance(row, Mapping) for row in given):
        if any(column.labels for column in spec.columns):
            raise SpecError(f"it needs a dict of {', '.join(x.name for x in spec.columns[:30])}.")
        return None
    rows = [{name_key(name): x for name, x in row.items()} for row in given]
    names = [name_key(column.name) for column in spec.columns]
    is_envs = any(leaf.path for leaf in spec.leaves) and not rows[0].keys() >= set(names)
    if is_envs:
        return None
    if not is_batch and np.ndim(rows[0].get(names[0], 0)) == 1:  # Each key holds a column.
        cells = {name: list(x) for name, x in rows[0].items() if hasattr(x, "__len__")}
        return [
            {n: x[i] for n, x in cells.items() if i < len(x)} for i in range(len(cells[names[0]]))
        ], True
    return rows, is_batch


def flattened(rows: list[dict[str, Any]], masks: Any, spec: Spec) -> Observation:
    """`masks` has flags for each row, and wins over the rows' own column of allowed actions."""
    [field] = spec.fields
    cells = np.array([[_number(row, column) for column in field.columns] for row in rows])
    flat = {field.name: (cells - (field.offset or 0)).astype(np.float32)}
    if spec.mask_source and masks is None:
        flat[MASK] = np.array([_allowed(row, spec) for row in rows])
    elif spec.mask_source:
        flat[MASK] = np.array([_allowed({name_key(spec.mask_key): x}, spec, True) for x in masks])
    return flat


def _number(row: Mapping[str, Any], column: Column) -> float:
    """The cell as the field holds it: its number, the index of its label, or NaN."""
    cell = _cell(row, column.name)
    if column.labels:
        number = column.index_of(cell)
        if math.isnan(number) and not is_empty(cell):
            if not column.has_rare_labels:
                _warn(
                    f"{column.name} is {shown(cell)}, which the log seldom or never held. The "
                    "policy acts as for an empty cell. It knows "
                    f"{', '.join(map(shown, column.labels[:10]))}."
                )
            return number
    else:
        try:
            number = number_of(cell, column.decimal_mark, column.unit)
        except NotANumber as error:
            raise SpecError(f"{column.name} is {shown(cell)}, which {error}.") from None
        if abs(number) > LARGEST:
            raise SpecError(f"{column.name} is {cell!r}, and must be a finite number or empty.")
    if math.isnan(number) and not column.has_gaps:
        _warn(f"{column.name} is empty, as it never was in the log. It counts as the average.")
    return number


def _cell(row: Mapping[str, Any], name: str) -> Any:
    try:
        return _find(row, name_key(name))
    except LookupError:
        raise SpecError(f"{name} is missing. For an empty cell, give None.") from None


def _find(row: Mapping[str, Any], key: str) -> Any:
    """Also within a cell, since a table has a column for each part of a vector or a record."""
    if key in row:
        return row[key]
    for name, cell in row.items():
        if not key.startswith(name):
            continue
        separator, rest = key[len(name)], key[len(name) + 1 :]
        if separator == "." and isinstance(cell, Mapping):
            return _find({name_key(field): x for field, x in cell.items()}, rest)
        if separator == "_" and rest.isdecimal() and np.ndim(cell) == 1:
            return cell[int(rest)]
    raise KeyError(key)


def _allowed(row: Mapping[str, Any], spec: Spec, prefers_flags: bool = False) -> np.ndarray:
    actions, key = spec.actions, name_key(spec.mask_key)
    by_action = [name_key(f"{key}_{x}") for x in actions.table.tolist()]
    names = by_action if row.keys() >= set(by_action) else numbered(row, key) or numbered(row, MASK)
    if not names:
        raise SpecError(
            f"{spec.mask_key} is missing, so it might choose a forbidden action. Give that, or "
            'action_mask="all" if every action is allowed.'
        )
    cell = [row[name] for name in names] if names[1:] else row[names[0]]
    if is_empty(cell):
        return actions.exists
    if len(names) == actions.count > 1:
        flags = [flag_of(text_of(flag) or "", if_empty=True) for flag in cell]
        if None in flags:
            raise SpecError(f"{names[flags.index(None)]} is neither true nor false.")
        allowed = np.array(flags)
    else:
        items = items_in(cell, actions)
        is_list_of_both = items == ["0", "1"] == list(map(str, actions.table))
        as_flags = are_flags(items, actions) and (prefers_flags or not is_list_of_both)
        allowed = allowed_by(items, actions, as_flags)
    if not allowed.any():
        raise SpecError(f"{spec.mask_key} is {cell!r}, which allows none of the policy's actions.")
    return allowed


def _warn(text: str) -> None:
    warnings.warn(text, stacklevel=2)
