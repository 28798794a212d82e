"""Reads a table that no environment describes, and infers its spaces."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from qfleet.envs.adapting import numbered
from qfleet.envs.arrays import MASK
from qfleet.envs.cell_values import EMAIL_ADDRESS
from qfleet.envs.columns import Column
from qfleet.envs.fields import Field
from qfleet.envs.spec import Spec
from qfleet.errors import InputError, notify
from qfleet.logs import identifiers, logged_actions
from qfleet.logs.log import Log
from qfleet.logs.logged_masks import find_masks, logged_masks
from qfleet.logs.rows import Rows

_MOST_LABELS = 256  # Rarer ones count as empty.
_MOST_LEVELS, _ROWS_PER_LEVEL = 64, 10  # Integers as few as this may be codes, and not amounts.
_FAR_FROM_ZERO = 2**10  # Deviations. Beyond that, float32 would lose too much of a change.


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
    names = names or [name for name in rows.others if name not in masks]
    columns: list[Column] = []
    offsets, left_out, arrays = [], [], []
    for name in dict.fromkeys(names):
        read = _number_column if rows.table.is_numeric(name) else _text_column
        column, cells = read(rows, name, is_named=bool(keys) or name in rows.roles.known)
        if column:
            is_far = abs(column.mean) > _FAR_FROM_ZERO * column.deviation > 0
            offsets.append(offset := column.mean if is_far else 0.0)
            arrays.append((cells - offset).astype(np.float32))
            columns.append(dataclasses.replace(column, mean=column.mean - offset))
        else:
            left_out.append(name)
        rows.table.release(name)
    if left_out:
        notify(
            f"Left out, for being empty, dates or identifiers: {', '.join(left_out)}. To keep an "
            "amount or a category among them, add known=NAME to --columns."
        )
    if not columns:
        raise InputError(f"{rows.table.name} has no column left for the observation.")
    centres = tuple(offsets) if any(offsets) else ()
    field = Field((), (len(columns),), "float32", offset=centres, columns=tuple(columns))
    spec = Spec((field,), actions)
    if masks:
        spec = dataclasses.replace(spec, mask_source="observation", mask_key=mask_key)
    return rows.as_log(spec, observations | {field.name: np.stack(arrays, axis=1)}, taken)


def _number_column(rows: Rows, name: str, is_named: bool) -> tuple[Column | None, np.ndarray]:
    """No column if it is empty, or, unless the user named it, if it holds identifiers or dates."""
    cells = rows.numbers(name)
    known = cells[~np.isnan(cells)]
    if not len(known):
        return None, cells
    mark, unit = rows.table.notation(name)
    sample = np.unique(known[:: 1 + len(known) // 10_000])
    is_whole = not (sample % 1).any()
    may_be_no_amount = is_whole and not unit and not is_named
    if may_be_no_amount and (
        rows.table.is_date(name) or identifiers.are_identifiers(rows, name, cells)
    ):
        return None, cells
    deviation = float(known.std()) if np.ptp(known) else 0.0
    has_gaps = len(known) < len(cells)
    column = Column(name, float(known.mean()), deviation, has_gaps, decimal_mark=mark, unit=unit)
    if is_whole and len(sample) <= _MOST_LEVELS:
        levels, counts = np.unique(known, return_counts=True)
        is_near = abs(column.mean) <= _FAR_FROM_ZERO * deviation
        if is_near and 2 < len(levels) <= min(_MOST_LEVELS, len(known) / _ROWS_PER_LEVEL):
            shares = tuple((counts / len(known)).tolist())
            column = dataclasses.replace(column, levels=tuple(levels.tolist()), shares=shares)
    return column, cells


def _text_column(rows: Rows, name: str, is_named: bool) -> tuple[Column | None, np.ndarray]:
    """No column if it is empty, or holds dates or identifiers. Rare labels count as empty."""
    codes, labels = rows.text(name)
    counts = np.bincount(codes + 1, minlength=len(labels) + 1)[1:]
    is_nearly_unique = len(labels) > max(20, counts.sum() / 2)
    if is_nearly_unique or (rows.table.is_date(name) and not is_named):
        return None, codes
    usable = counts.copy()
    if not is_named:
        usable[identifiers.rare_values(rows, codes, len(labels))] = 0
    commonest = np.sort(np.argsort(-usable, kind="stable")[:_MOST_LABELS]).tolist()
    kept = [x for x in commonest if usable[x] and not EMAIL_ADDRESS.search(labels[x].as_py())]
    if not kept or counts[kept].sum() < counts.sum() / 2:
        return None, codes
    texts = labels.take(kept).to_pylist()
    places = np.full(len(labels) + 1, np.nan)
    places[kept] = np.arange(len(kept))
    rows.warn_of_misspellings(name, cells := places[codes], texts)
    column = Column(
        name,
        has_gaps=bool(counts[kept].sum() < len(codes)),
        labels=tuple(texts),
        levels=tuple(range(len(kept))),
        shares=tuple((counts[kept] / counts[kept].sum()).tolist()),
        has_rare_labels=bool(counts[kept].sum() < counts.sum()),
    )
    if column.has_rare_labels:
        rare = f"{len(labels) - len(kept):,} of {len(labels):,}"
        notify(f"In {name}, labels that are rare or personal count as empty: {rare}.")
    return column, cells
