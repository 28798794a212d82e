"""Reads what a caller gives a policy that was learned from a table."""

import math
import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np

from qfleet.envs.adapting import numbered
from qfleet.envs.arrays import MASK, SpecError
from qfleet.envs.columns import Column
from qfleet.envs.spec import Observation, Spec
from qfleet.envs.spellings import allowed_by, are_flags, items_in

_EMPTY = ("", "nan", "<na>", "nat")
_WORDS = {"true": 1.0, "false": 0.0} | dict.fromkeys(["na", "n/a", "null", "none"], math.nan)


def as_rows(observation: Any, spec: Spec) -> tuple[list[dict[str, Any]], bool] | None:
    """Dicts with keys in lower case, and whether it is a batch. None if it is an environment's."""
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
    rows = [{str(name).strip().lower(): x for name, x in row.items()} for row in given]
    names = [column.name.lower() for column in spec.columns]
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
        flat[MASK] = np.array([_allowed({spec.mask_key.lower(): x}, spec, True) for x in masks])
    return flat


def _number(row: Mapping[str, Any], column: Column) -> float:
    cell = _cell(row, column.name)
    if cell is None or (text := str(cell).strip()).lower() in _EMPTY:
        if not column.has_gaps:
            _warn(f"{column.name} is empty, as it never was in the log. It counts as the average.")
        return math.nan
    if column.labels:
        if text in column.labels:
            return column.labels.index(text)
        _warn(
            f"{column.name} is {text!r}, which the log seldom or never held. The policy acts as "
            f"for an empty cell. It knows {', '.join(map(repr, column.labels[:10]))}."
        )
        return math.nan
    try:
        number = _WORDS[text.lower()] if text.lower() in _WORDS else float(cell)
    except (TypeError, ValueError):
        number = math.inf
    if abs(number) > np.finfo(np.float32).max.item():
        raise SpecError(f"{column.name} is {cell!r}, and must be a finite number or empty.")
    return number


def _cell(row: Mapping[str, Any], name: str) -> Any:
    if name.lower() in row:
        return row[name.lower()]
    stem, _, index = name.lower().rpartition("_")  # A table's vector has a column for each element.
    if index.isdigit() and np.ndim(row.get(stem, 0)) == 1 and int(index) < len(row[stem]):
        return row[stem][int(index)]
    raise SpecError(f"{name} is missing. For an empty cell, give None.")


def _allowed(row: Mapping[str, Any], spec: Spec, prefers_flags: bool = False) -> np.ndarray:
    actions, key = spec.actions, spec.mask_key.lower()
    by_action = [f"{key}_{x}".lower() for x in actions.table.tolist()]
    names = by_action if row.keys() >= set(by_action) else numbered(row, key) or numbered(row, MASK)
    if not names:
        _warn(f"The policy may choose a forbidden action, since {spec.mask_key} is not given.")
        return actions.exists
    cell = [row[name] for name in names] if names[1:] else row[names[0]]
    if cell is None or str(cell).strip().lower() in _EMPTY:
        return actions.exists
    items = items_in(cell, actions)
    is_both = items == ["0", "1"] == list(map(str, actions.table)) and not (
        names[1:] or prefers_flags
    )
    allowed = allowed_by(items, actions, are_flags(items, actions) and not is_both)
    if not allowed.any():
        raise SpecError(f"{spec.mask_key} is {cell!r}, which allows none of the policy's actions.")
    return allowed


def _warn(text: str) -> None:
    warnings.warn(text, stacklevel=2)
