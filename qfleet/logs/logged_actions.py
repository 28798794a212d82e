"""The actions in a table."""

import contextlib
import re
from typing import Any

import numpy as np
import pyarrow as pa

from qfleet.envs.actions import Actions
from qfleet.envs.arrays import SpecError
from qfleet.envs.spellings import index_of
from qfleet.errors import InputError
from qfleet.logs.rows import Rows

_MOST_ACTIONS = 1000


def distinct_actions(rows: Rows) -> tuple[np.ndarray, list[Any]]:
    """Each row's index, and each action as the log spells it: a number, text or a tuple."""
    indices = np.zeros(len(rows.order), np.int64)
    spellings: list[tuple[Any, ...]] = [()]
    for name in rows.actions:
        codes, labels = rows.text(name)
        if (is_missing := (codes < 0) & rows.is_step).any():
            raise rows.fault(name, is_missing, "is no action")
        if len(labels) * len(spellings) > _MOST_ACTIONS**2 or len(labels) > _MOST_ACTIONS:
            raise _too_many(rows, len(labels))
        rows.warn_of_misspellings(name, codes, labels.to_pylist())
        values = _values(rows, name, codes, labels.to_pylist())
        indices = indices * len(values) + np.where(
            rows.is_step, codes, codes[rows.is_step.argmax()]
        )
        spellings = [(*earlier, value) for earlier in spellings for value in values]
    used = np.bincount(indices, minlength=len(spellings)).nonzero()[0]
    distinct = {x: place for place, x in enumerate(sorted({spellings[index] for index in used}))}
    if len(distinct) > _MOST_ACTIONS:
        raise _too_many(rows, len(distinct))
    places = np.zeros(len(spellings), np.int32)
    places[used] = [distinct[spellings[index]] for index in used]
    return places[indices], [x if len(x) > 1 else x[0] for x in distinct]


def inferred_actions(spellings: list[Any]) -> Actions:
    table = np.array(spellings)
    if table.ndim == 1 and table.dtype.kind == "i" and np.ptp(table) == len(table) - 1:
        return Actions((), (len(table),), (spellings[0],), "int64")
    kind = "str" if table.dtype.kind == "U" else table.dtype.name
    return Actions(table.shape[1:], (len(table),), (0,), kind, labels=tuple(spellings))


def action_indices(rows: Rows, actions: Actions, allows_others: bool) -> np.ndarray:
    """In a space that is given. With `allows_others`, one that it lacks gets -1."""
    if len(rows.actions) != (size := int(np.prod(actions.shape))):
        raise InputError(
            f"{rows.table.name} needs {size} columns for the action, and has {len(rows.actions)}."
        )
    if not actions.labels:
        with contextlib.suppress(InputError, SpecError):  # One by one, to find the culprit.
            own = np.stack([rows.numbers(name) for name in rows.actions], axis=1)
            own[~rows.is_step] = own[rows.is_step.argmax()]
            if not np.isnan(own).any():
                return actions.encode(own.reshape(-1, *actions.shape)).astype(np.int32)
    places, spellings = distinct_actions(rows)
    indices = np.array([index_of(x, actions) for x in spellings], np.int32)
    is_other = (indices < 0).reshape(len(indices), -1).any(axis=1)
    if is_other.all() or (is_other.any() and not allows_others):
        is_bad = is_other[places] & rows.is_step
        raise rows.fault(rows.actions[0], is_bad, "is outside the action space")
    return indices[places]


def _values(rows: Rows, name: str, codes: np.ndarray, labels: list[str]) -> list[Any]:
    """Numbers, unless that would lose something, as it would of 007."""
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


def _too_many(rows: Rows, count: int) -> InputError:
    return InputError(
        f"{rows.table.name} has {count:,} different actions or more, and a log may have up to "
        f"{_MOST_ACTIONS:,}. Round or group them into a few choices."
    )
