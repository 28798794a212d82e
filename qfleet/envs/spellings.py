"""Reads actions, and lists of allowed ones, as a log spells them."""

import re
from typing import Any

import numpy as np

from qfleet.envs.actions import Actions
from qfleet.envs.arrays import SpecError
from qfleet.envs.cell_values import composed, flag_of

_FLAGS = ("0", "1", "0.0", "1.0", "false", "true")


def index_of(spelling: Any, actions: Actions) -> Any:
    """-1 if it is none of the actions."""
    if actions.dtype == "str" and not actions.shape:
        if str(spelling) in actions.labels:
            return actions.labels.index(str(spelling))
        labels, text = list(map(composed, actions.labels)), composed(str(spelling))
        return labels.index(text) if text in labels else -1
    try:
        own = np.array(spelling, str if actions.dtype == "str" else np.float64)
        if actions.labels and actions.table.dtype.kind == "f":
            # A price may have been through float32 in one log, and not in another.
            values = np.unique(actions.table)
            nearest = values[abs(own[..., None] - values).argmin(axis=-1)]
            own = np.where(np.isclose(own, nearest, rtol=1e-7, atol=0), nearest, own)
        return actions.encode(own.reshape(1, *actions.shape))[0]
    except (SpecError, ValueError):
        return np.full(actions.exists.shape[:-1], -1)


def items_in(cell: Any, actions: Actions) -> list[str]:
    """From a list, or from text such as "a|b" or "[0, 2]"."""
    if not isinstance(cell, str):
        return list(map(str, cell if isinstance(cell, set) else np.ravel(cell).tolist()))
    inner = cell.strip().strip("[](){}")
    if inner in actions.labels:
        return [inner]
    separator = next((mark for mark in "|;," if mark in inner), None)
    quoted = re.findall(r"""['"]([^'"]+)['"]""", inner)
    return quoted or [item.strip() for item in inner.split(separator) if item.strip()]


def are_flags(items: list[str], actions: Actions) -> bool:
    """Whether they can be a flag for each action."""
    return len(items) == actions.count and all(item.lower() in _FLAGS for item in items)


def allowed_by(items: list[str], actions: Actions, as_flags: bool) -> np.ndarray:
    if as_flags:
        return np.array([flag_of(item, if_empty=True) for item in items])
    return np.isin(np.arange(actions.count), [index_of(item, actions) for item in items])
