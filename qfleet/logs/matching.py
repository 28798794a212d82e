"""Reads a table into spaces that are given: those of an environment, or of a saved policy."""

from collections.abc import Sequence

import numpy as np

from qfleet.envs.adapting import columns_of_leaves, numbered
from qfleet.envs.arrays import MASK, nest_of
from qfleet.envs.fields import Field
from qfleet.envs.masks import read_masks
from qfleet.envs.spec import Spec
from qfleet.errors import InputError, notify
from qfleet.logs import logged_actions
from qfleet.logs.log import Log
from qfleet.logs.logged_masks import find_masks, logged_masks
from qfleet.logs.rows import Rows


def matched_log(rows: Rows, spec: Spec, allows_other_actions: bool = False) -> Log:
    if spec.agents:
        raise InputError("A team takes only episodes from `qfleet eval --record`.")
    taken = logged_actions.action_indices(rows, spec.actions, allows_other_actions)
    is_own_key = spec.mask_key != MASK and numbered(rows.others, spec.mask_key)
    _, masks = find_masks(rows, spec.mask_key if is_own_key else MASK, spec.actions, taken)
    if spec.columns:
        observations = {spec.fields[0].name: _by_name(rows, spec.fields[0])}
    else:
        leaves = columns_of_leaves(
            [x for x in rows.others if x not in masks], spec, rows.table.name
        )
        nest = nest_of({x.path: _matrix(rows, names, x.shape) for x, names in leaves.items()})
        observations = {field.name: field.batch(nest) for field in spec.fields}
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


def _matrix(rows: Rows, names: Sequence[str], shape: tuple[int, ...]) -> np.ndarray:
    return np.stack(list(map(rows.numbers, names)), axis=1).reshape(-1, *shape)


def _by_name(rows: Rows, field: Field) -> np.ndarray:
    matrix = np.empty((len(rows.order), field.size), np.float32)
    for index, column in enumerate(field.columns):
        if not (name := rows.table.find(column.name)):
            raise InputError(
                f"{rows.table.name} has no column {column.name}, which the policy needs. Its "
                f"other columns are {', '.join(rows.others[:30])}."
            )
        if column.labels:
            codes, labels = rows.text(name)
            places = np.array([*map(column.index_of, labels.to_pylist()), np.nan])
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
