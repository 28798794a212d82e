"""Reads the rows that a caller gives a loaded policy that was learned from a table.

Cells mean what they meant in training (`cell_values.py`). Nothing here needs the `data` extra.
"""

import math
import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np

from qfleet.envs.arrays import MASK, SpecError
from qfleet.envs.spec import Observation, Spec
from qfleet.envs.table_columns import Column
from qfleet.envs.table_observations import numbered
from qfleet.errors import display_value
from qfleet.logs.cell_values import (
    LARGEST,
    NotANumber,
    action_mask_of,
    are_flags,
    flag_of,
    is_empty,
    label_index,
    listed_items,
    name_key,
    number_of,
    quoted,
    text_of,
)

GivenRow = dict[str, Any]  # The caller's cells, by the `name_key` of their columns.


def as_rows(observation: Any, spec: Spec) -> tuple[list[GivenRow], bool] | None:
    """The rows in a dict, a list of dicts or a frame, and whether they are a batch.

    None if the observation is not rows, but in an environment's own form.
    """
    if hasattr(observation, "to_dicts"):  # A frame of Polars.
        observation = observation.to_dicts()
    elif hasattr(observation, "iloc"):  # A row or a frame of pandas.
        is_row = observation.ndim == 1
        observation = observation.to_dict() if is_row else observation.to_dict("records")
    is_batch = isinstance(observation, list) and bool(observation)
    given = observation if is_batch else [observation]
    if not all(isinstance(row, Mapping) for row in given):
        if any(column.labels for column in spec.columns):
            raise SpecError(f"it needs a dict of {', '.join(x.name for x in spec.columns[:30])}.")
        return None
    rows = [{name_key(name): cell for name, cell in row.items()} for row in given]
    names = [name_key(column.name) for column in spec.columns]
    has_every_column = rows[0].keys() >= set(names)
    if any(leaf.path for leaf in spec.leaves) and not has_every_column:
        return None
    if not is_batch and np.ndim(rows[0].get(names[0], 0)) == 1:
        return _rows_of_columns(rows[0], count=len(rows[0][names[0]])), True
    return rows, is_batch


def flattened(rows: list[GivenRow], masks: Any, spec: Spec) -> Observation:
    """The rows as a batch of observations.

    `masks`, if given, has flags for each row, and wins over the rows' own allowed actions.
    """
    [field] = spec.fields
    cells = np.array([[_number(row, column) for column in field.columns] for row in rows])
    flat = {field.name: (cells - (field.offset or 0)).astype(np.float32)}
    if spec.mask_source and masks is None:
        flat[MASK] = np.array([_allowed(row, spec) for row in rows])
    elif spec.mask_source:
        key = name_key(spec.mask_key)
        flat[MASK] = np.array([_allowed({key: mask}, spec, prefers_flags=True) for mask in masks])
    return flat


def _rows_of_columns(given: GivenRow, count: int) -> list[GivenRow]:
    """The rows of a dict in which each key holds a whole column."""
    rows: list[GivenRow] = [{} for _ in range(count)]
    for name, column in given.items():
        if hasattr(column, "__len__"):
            for row, cell in zip(rows, column, strict=False):
                row[name] = cell
    return rows


def _number(row: Mapping[str, Any], column: Column) -> float:
    """The cell as the field holds it: its number, the index of its label, or NaN."""
    cell = _cell(row, column.name)
    if column.labels:
        number = label_index(cell, column)
        if math.isnan(number) and not is_empty(cell):
            if not column.has_rare_labels:
                _warn(
                    f"{column.name} is {quoted(cell)}, which the log seldom or never held. The "
                    "policy acts as for an empty cell. It knows "
                    f"{', '.join(map(quoted, column.labels[:10]))}."
                )
            return number
    else:
        try:
            number = number_of(cell, column.decimal_mark, column.unit)
        except NotANumber as error:
            raise SpecError(f"{column.name} is {quoted(cell)}, which {error}.") from None
        if abs(number) > LARGEST:
            raise SpecError(
                f"{column.name} is {display_value(cell)}, and must be a finite number or empty."
            )
    if math.isnan(number) and not column.has_gaps:
        _warn(f"{column.name} is empty, as it never was in the log. It counts as the average.")
    return number


def _cell(row: Mapping[str, Any], name: str) -> Any:
    try:
        return _find(row, name_key(name))
    except LookupError:
        raise SpecError(f"{name} is missing. For an empty cell, give None.") from None


def _find(row: Mapping[str, Any], key: str) -> Any:
    """A column's cell, which may lie in a vector or a record: a table splits those up."""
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
    """The row's action mask, from a list of actions or from a flag for each."""
    actions, key = spec.actions, name_key(spec.mask_key)
    names = [name_key(f"{key}_{x}") for x in actions.table.tolist()]
    if not row.keys() >= set(names):
        names = numbered(row, key) or numbered(row, MASK)
    if not names:
        raise SpecError(
            f"{spec.mask_key} is missing, so it might choose a forbidden action. Give that, or "
            'action_mask="all" if every action is allowed.'
        )
    cell = [row[name] for name in names] if len(names) > 1 else row[names[0]]
    if is_empty(cell):
        return actions.exists
    if len(names) > 1 and len(names) == actions.count:
        flags = [flag_of(text_of(flag) or "", if_empty=True) for flag in cell]
        if None in flags:
            raise SpecError(f"{names[flags.index(None)]} is neither true nor false.")
        allowed = np.array(flags)
    else:
        items = listed_items(cell, actions)
        is_list_of_both = items == ["0", "1"] and items == list(map(str, actions.table))
        as_flags = are_flags(items, actions) and (prefers_flags or not is_list_of_both)
        allowed = action_mask_of(items, actions, as_flags)
    if not allowed.any():
        raise SpecError(
            f"{spec.mask_key} is {display_value(cell)}, which allows none of the policy's actions."
        )
    return allowed


def _warn(text: str) -> None:
    warnings.warn(text, stacklevel=2)
