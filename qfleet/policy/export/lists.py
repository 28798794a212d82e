"""Lists of rows as a model's inputs: an array for each part of a row, of any length."""

from typing import Any

import jax.numpy as jnp

from qfleet.actors.carry import Arrays
from qfleet.envs.arrays import MASK
from qfleet.envs.rows import FORBIDDEN, PRESENT
from qfleet.envs.spec import Spec


def axis_name(axis: int) -> str:
    return f"list_{-axis}_rows"


def with_parts_of_rows(spec: Spec) -> dict[str, tuple[str, tuple[int, ...]]]:
    """As `Spec.arrays`, with each list in its parts, and a mask only if the environment has one."""
    arrays = spec.arrays()
    for field in spec.lists.values():
        del arrays[field.name]
        for part in field.row:
            arrays[field.name_in_row(part)] = part.dtype, (field.shape[0], *part.shape)
    if spec.candidates and not spec.mask_source:
        del arrays[MASK]
    return arrays


def with_whole_rows(arrays: Arrays, spec: Spec) -> Arrays:
    """Undoes `with_parts_of_rows` for one observation, as `RowsReader` and `restrict` would."""
    arrays = dict(arrays)
    for name, field in spec.lists.items():
        parts = [arrays.pop(field.name_in_row(part)) for part in field.row]
        length = parts[0].shape[0]
        flags: Any = jnp.full(length, PRESENT)
        if name == spec.candidates:
            allowed = arrays.setdefault(MASK, jnp.ones(length, bool))
            flags = jnp.where(allowed, flags, FORBIDDEN if field.role == "nodes" else 0)
        columns = [x.reshape(length, y.size) for x, y in zip(parts, field.row, strict=True)]
        rows = jnp.concatenate([flags[:, None], *columns], axis=1, dtype=jnp.float32)
        if name != spec.candidates and not field.role:  # It may be empty, and have no maximum.
            rows = jnp.pad(rows, [(0, 1), (0, 0)])
        arrays[name] = rows
    return arrays
