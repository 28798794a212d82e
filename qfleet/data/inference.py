"""Reads a table that no environment describes, and infers its spaces."""

import dataclasses
import re
from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from qfleet.data import logged_actions
from qfleet.data.leaks import LeakCheck
from qfleet.data.log import Log
from qfleet.data.logged_masks import find_masks, logged_masks
from qfleet.data.rows import Rows
from qfleet.envs.adapting import numbered
from qfleet.envs.arrays import MASK
from qfleet.envs.columns import Column
from qfleet.envs.fields import Field
from qfleet.envs.spec import Spec
from qfleet.errors import InputError, notify

_MOST_LABELS = 256  # Rarer ones count as empty.
_MOST_LEVELS, _ROWS_PER_LEVEL = 64, 10  # Integers as few as this may be codes, and not amounts.
_FAR_FROM_ZERO = 2**10  # Deviations. Beyond that, float32 would lose too much of a change.
_DATE = re.compile(r"\d{4}[-/]\d\d?[-/]\d\d?\b|\d\d?[-/.]\d\d?[-/.]\d{4}\b")


def inferred_log(rows: Rows, keys: Sequence[str], action_mask: str | None) -> Log:
    """`keys` are the columns to keep, if not all. Whoever names them vouches for them."""
    taken, spellings = logged_actions.distinct_actions(rows)
    if len(spellings) < 2:
        raise InputError(
            f"{rows.table.name} holds only the action {spellings[0]!r}, so it cannot show whether "
            "another would do better."
        )
    actions = logged_actions.inferred_actions(spellings)
    mask_key, masks = find_masks(rows, action_mask, actions, taken)
    observations = {MASK: logged_masks(rows, masks, actions, taken)} if masks else {}
    names = [
        x
        for key in keys
        for x in numbered(rows.others, key) or [rows.named(key, "observation_keys")]
    ]
    names = names or _less_outcomes(rows, [name for name in rows.others if name not in masks])
    leaks = None if keys else LeakCheck(rows, taken)
    columns: list[Column] = []
    offsets, left_out, arrays = [], [], []
    for name in dict.fromkeys(names):
        read = _number_column if rows.table.is_numeric(name) else _text_column
        column, cells = read(rows, name)
        if column:
            if leaks:
                leaks.check(name, cells, bool(column.labels))
            is_far = abs(column.mean) > _FAR_FROM_ZERO * column.deviation > 0
            offsets.append(offset := column.mean if is_far else 0.0)
            arrays.append((cells - offset).astype(np.float32))
            columns.append(dataclasses.replace(column, mean=column.mean - offset))
        else:
            left_out.append(name)
        rows.table.release(name)
    if left_out:
        notify(f"Left out, for being empty, dates or identifiers: {', '.join(left_out)}.")
    if not columns:
        raise InputError(f"{rows.table.name} has no column left for the observation.")
    centres = tuple(offsets) if any(offsets) else ()
    field = Field((), (len(columns),), "float32", offset=centres, columns=tuple(columns))
    spec = Spec((field,), actions)
    if masks:
        spec = dataclasses.replace(spec, mask_source="observation", mask_key=mask_key)
    return rows.as_log(spec, observations | {field.name: np.stack(arrays, axis=1)}, taken)


def _less_outcomes(rows: Rows, names: list[str]) -> list[str]:
    """Many tables hold the next observation beside each one."""
    known = {name.lower() for name in rows.table.names}
    bare = {name: re.sub(r"^next[ _.]?|[ _.]next$", "", name.lower()) for name in names}
    if outcomes := [name for name in names if name.lower() != bare[name] in known]:
        notify(
            f"Left out, since they leak the outcome of the action: {', '.join(outcomes[:20])} "
            f"({rows.table.place(0)} and on). observation_keys can keep them."
        )
    return [name for name in names if name not in outcomes]


def _number_column(rows: Rows, name: str) -> tuple[Column | None, np.ndarray]:
    cells = rows.numbers(name)
    known = cells[~np.isnan(cells)]
    if not len(known):
        return None, cells
    deviation = float(known.std()) if np.ptp(known) else 0.0
    column = Column(name, float(known.mean()), deviation, has_gaps=len(known) < len(cells))
    sample = np.unique(known[:: 1 + len(known) // 10_000])
    if len(sample) <= _MOST_LEVELS and not (sample % 1).any():
        levels, counts = np.unique(known, return_counts=True)
        is_near = abs(column.mean) <= _FAR_FROM_ZERO * deviation
        if is_near and 2 < len(levels) <= min(_MOST_LEVELS, len(known) / _ROWS_PER_LEVEL):
            shares = tuple((counts / len(known)).tolist())
            column = dataclasses.replace(column, levels=tuple(levels.tolist()), shares=shares)
    return column, cells


def _text_column(rows: Rows, name: str) -> tuple[Column | None, np.ndarray]:
    codes, labels = rows.text(name)
    counts = np.bincount(codes + 1, minlength=len(labels) + 1)[1:]
    kept = np.sort(np.argsort(-counts, kind="stable")[:_MOST_LABELS])
    texts = labels.take(pa.array(kept)).to_pylist()
    is_identifier = len(labels) > max(20, counts.sum() / 2) or counts[kept].sum() < counts.sum() / 2
    # One that names each episode says nothing of any other.
    is_constant = (np.diff(codes) != 0).sum() < (episodes := len(rows.terminated))
    names_episodes = is_constant and len(labels) > max(20, episodes / 2)
    if is_identifier or names_episodes or all(map(_DATE.match, texts)):
        return None, codes
    places = np.full(len(labels) + 1, np.nan)
    places[kept] = np.arange(len(kept))
    rows.warn_of_misspellings(name, cells := places[codes], texts)
    column = Column(
        name,
        has_gaps=bool(counts[kept].sum() < len(codes)),
        labels=tuple(texts),
        levels=tuple(range(len(kept))),
        shares=tuple((counts[kept] / counts[kept].sum()).tolist()),
    )
    return column, cells
