"""Reads a table's observations into a `Log`: in spaces that are inferred, or that are given.

Inference decides what each column becomes: a number, a category, or nothing. Given spaces are those
of an environment or of a saved policy.
"""

import dataclasses
from collections.abc import Sequence

import numpy as np

from qfleet.envs.actions import read_masks
from qfleet.envs.arrays import MASK, nest_of
from qfleet.envs.spec import Field, Spec
from qfleet.envs.table_columns import Column
from qfleet.envs.table_observations import columns_of_leaves, numbered
from qfleet.errors import InputError, notify, spell_command
from qfleet.logs import identifiers
from qfleet.logs.cell_values import EMAIL_ADDRESS, label_index
from qfleet.logs.episode_rows import EpisodeRows
from qfleet.logs.log import Log
from qfleet.logs.logged_actions import (
    action_indices,
    distinct_actions,
    find_masks,
    inferred_actions,
    logged_masks,
)
from qfleet.logs.table_layout import add_to_columns, required_column

_MOST_LABELS = 256  # Rarer ones count as empty.
_MOST_LEVELS = 64  # Integers as few as this may be codes, and not amounts.
_ROWS_PER_LEVEL = 10
_FAR_FROM_ZERO = 2**10  # Deviations. Beyond that, float32 would lose too much of a change.


def inferred_log(rows: EpisodeRows, keys: Sequence[str], action_mask: str | None) -> Log:
    """The log in spaces that its own columns show.

    `keys` are the columns to keep, if not all. Whoever names them vouches for them.
    """
    taken, spellings = distinct_actions(rows)
    if len(spellings) < 2:
        raise InputError(
            f"{rows.table.name} holds only the action {spellings[0]!r}, so it cannot show whether "
            "another would do better."
        )
    actions = inferred_actions(spellings)
    mask_key, masks = find_masks(rows, action_mask, actions, taken)
    observations = {MASK: logged_masks(rows, masks, actions, taken)} if masks else {}
    names: list[str] = []
    for key in keys:
        vector = numbered(rows.roles.others, key)
        names += vector or [required_column(rows.table, key, "observation_keys")]
    if not keys:
        names = [name for name in rows.roles.others if name not in masks]
    columns: list[Column] = []
    offsets, left_out, arrays = [], [], []
    for name in dict.fromkeys(names):
        read = _number_column if rows.table.is_numeric(name) else _text_column
        column, cells = read(rows, name, is_named=bool(keys) or name in rows.roles.known)
        if column:
            is_far = column.deviation > 0 and abs(column.mean) > _FAR_FROM_ZERO * column.deviation
            offset = column.mean if is_far else 0.0
            offsets.append(offset)
            arrays.append((cells - offset).astype(np.float32))
            columns.append(dataclasses.replace(column, mean=column.mean - offset))
        else:
            left_out.append(name)
        rows.table.release(name)
    if left_out:
        notify(
            f"Left out, for being empty, dates or identifiers: {', '.join(left_out)}. To keep an "
            f"amount or a category among them, {add_to_columns(known='NAME')}."
        )
    if not columns:
        raise InputError(f"{rows.table.name} has no column left for the observation.")
    centres = tuple(offsets) if any(offsets) else ()
    field = Field((), (len(columns),), "float32", offset=centres, columns=tuple(columns))
    spec = Spec((field,), actions)
    if masks:
        spec = dataclasses.replace(spec, mask_source="observation", mask_key=mask_key)
    return rows.as_log(spec, observations | {field.name: np.stack(arrays, axis=1)}, taken)


def _number_column(
    rows: EpisodeRows, name: str, is_named: bool
) -> tuple[Column | None, np.ndarray]:
    """A column of numbers and its cells.

    It gives no column if it is empty or, unless the user named it, holds identifiers or dates.
    """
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


def _text_column(rows: EpisodeRows, name: str, is_named: bool) -> tuple[Column | None, np.ndarray]:
    """A column of categories, and each cell's index among them. Rare labels count as empty.

    It gives no column if it is empty, or holds dates or identifiers.
    """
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
    cells = places[codes]
    rows.warn_of_misspellings(name, cells, texts)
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


def matched_log(rows: EpisodeRows, spec: Spec, allows_other_actions: bool = False) -> Log:
    """The log in the given spaces. With `allows_other_actions`, one that they lack gets -1."""
    if spec.agents:
        recording = spell_command("eval", "RUN_DIR", record="FILE")
        raise InputError(f"A team takes only episodes from {recording}.")
    taken = action_indices(rows, spec.actions, allows_other_actions)
    is_own_key = spec.mask_key != MASK and numbered(rows.roles.others, spec.mask_key)
    _, masks = find_masks(rows, spec.mask_key if is_own_key else MASK, spec.actions, taken)
    if spec.columns:
        observations = {spec.fields[0].name: _columns_by_name(rows, spec.fields[0])}
    else:
        leaves = columns_of_leaves(
            [x for x in rows.roles.others if x not in masks], spec, rows.table.name
        )
        nest = nest_of({x.path: _matrix(rows, names, x.shape) for x, names in leaves.items()})
        observations = {field.name: spec.readers[field.name].batch(nest) for field in spec.fields}
    if spec.mask_source and not masks:
        raise InputError(
            f"{rows.table.name} has no column {spec.mask_key}, which says what actions are allowed."
        )
    if spec.mask_source and (spec.actions.shape or spec.actions.branched):
        flags = _matrix(rows, masks, (len(masks),))
        observations[MASK] = read_masks(spec.actions, flags, spec.mask_layout)
    elif spec.mask_source:
        observations[MASK] = logged_masks(rows, masks, spec.actions, taken)
    return rows.as_log(spec, observations, taken)


def _matrix(rows: EpisodeRows, names: Sequence[str], shape: tuple[int, ...]) -> np.ndarray:
    return np.stack(list(map(rows.numbers, names)), axis=1).reshape(-1, *shape)


def _columns_by_name(rows: EpisodeRows, field: Field) -> np.ndarray:
    """The cells of a policy's columns, with its own labels and offsets."""
    matrix = np.empty((len(rows.order), field.size), np.float32)
    for index, column in enumerate(field.columns):
        name = rows.table.find(column.name)
        if not name:
            raise InputError(
                f"{rows.table.name} has no column {column.name}, which the policy needs. Its "
                f"other columns are {', '.join(rows.roles.others[:30])}."
            )
        if column.labels:
            codes, labels = rows.text(name)
            indices = [label_index(label, column) for label in labels.to_pylist()]
            places = np.array([*indices, np.nan])  # An empty cell's code, -1, picks the last.
            matrix[:, index] = places[codes]
            is_new = np.isnan(matrix[:, index]) & (codes >= 0)
            if is_new.any() and not column.has_rare_labels:
                notify(
                    f"{rows.fault(name, is_new, 'the policy does not know')} It counts as empty."
                )
        else:
            offset = field.offset[index] if field.offset else 0
            matrix[:, index] = rows.numbers(name) - offset
            _, unit = rows.table.notation(name)
            if unit and column.unit and unit != column.unit:
                raise InputError(
                    f"{rows.table.name} has {name} in {unit}, and the policy's is in {column.unit}."
                )
        rows.table.release(name)
    return matrix
