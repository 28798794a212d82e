"""Matches an environment's observation with the columns of a table.

This lets a policy that was learned from a table act in an environment, and a table serve as an
environment's demonstrations.
"""

import dataclasses
import re
from collections.abc import Iterable, Sequence

import numpy as np

from qfleet.envs.arrays import SpecError
from qfleet.envs.spec import Field, Spec
from qfleet.errors import InputError


def numbered(names: Iterable[str], *stems: str) -> list[str]:
    """The names `stem`, or `stem_0`, `stem_1` and so on, in the order of their numbers."""
    stem = "|".join(map(re.escape, stems))
    pattern = re.compile(rf"(?:{stem})(?:[ _./\[]?(\d+)\]?)?", re.IGNORECASE)
    matches = [match for match in map(pattern.fullmatch, names) if match]
    matches.sort(key=lambda match: int(match[1] or 0))
    return [match[0] for match in matches]


def columns_of_leaves(names: Sequence[str], spec: Spec, owner: str) -> dict[Field, list[str]]:
    """The columns that hold each array of an observation. `owner` names the table in a refusal.

    A Dict's fields are found by name. Otherwise the columns are taken in order.
    """
    columns = {}
    if any(isinstance(key, str) for leaf in spec.leaves for key in leaf.path):
        for leaf in spec.leaves:
            own_name = leaf.name.partition("/")[2]
            columns[leaf] = numbered(names, leaf.name, own_name)
            _require_count(columns[leaf], leaf.size, leaf.name, owner)
        return columns
    _require_count(names, sum(leaf.size for leaf in spec.leaves), "the observation", owner)
    start = 0
    for leaf in sorted(spec.leaves, key=lambda leaf: leaf.path):
        columns[leaf] = list(names[start : start + leaf.size])
        start += leaf.size
    return columns


def in_environment(logged: Spec, env: Spec) -> Spec:
    """The spec that packs the environment's observations into the log's columns."""
    if env.agents or env.players:
        raise InputError("A policy from a log is for one player, not for a team or self-play.")
    [field] = logged.fields
    texts = [column.name for column in field.columns if column.labels]
    if texts:
        raise InputError(
            f"The log's column {texts[0]} is text, and an environment shows only numbers. "
            "Write it in the log as the environment shows it."
        )
    names = [column.name for column in field.columns]
    leaves = columns_of_leaves(names, env, "To fit the environment, the log")
    ordered = sorted(leaves, key=lambda leaf: names.index(leaves[leaf][0]))
    wanted = [name for leaf in ordered for name in leaves[leaf]]
    if wanted != names:
        raise InputError(
            f"The environment shows the columns {', '.join(wanted)}, but the log has "
            f"{', '.join(names)}. Name the first in observation_keys, in that order."
        )
    offsets = dict(zip(names, field.offset or [0.0] * len(names), strict=True))
    members = tuple(_member(leaf, [offsets[name] for name in leaves[leaf]]) for leaf in ordered)
    _check_actions(logged, env)
    fields = (dataclasses.replace(field, members=members),)
    has_every_action = np.array_equal(logged.actions.table, env.actions.table)
    return dataclasses.replace(
        env, fields=fields, actions=env.actions if has_every_action else logged.actions
    )


def _require_count(names: Sequence[str], count: int, what: str, owner: str) -> None:
    if len(names) != count:
        listing = f": {', '.join(names[:20])}" if names else ""
        raise InputError(
            f"{owner} needs {count} columns for {what}, and has {len(names)}{listing}."
        )


def _member(leaf: Field, offset: list[float]) -> Field:
    """An array of the environment, centred as the log's columns were."""
    if any(offset):
        return Field(leaf.path, leaf.shape, "float32", offset=tuple(offset))
    return dataclasses.replace(leaf, offset=())


def _check_actions(logged: Spec, env: Spec) -> None:
    table = logged.actions.table
    try:
        indices = env.actions.encode(table.reshape(len(table), *env.actions.shape))
    except (SpecError, ValueError):
        raise InputError(
            f"The log's actions, {', '.join(map(str, table[:10].tolist()))}, are not all in the "
            "environment's action space. Write them in the log as the environment takes them."
        ) from None
    needs_all = env.mask_source or env.actions.parts or env.actions.branched
    if needs_all and not np.array_equal(indices, np.arange(env.actions.count)):
        raise InputError(
            f"The log holds {len(table)} of the environment's {env.actions.count} actions. With "
            "masks or a nest of actions, it must hold each."
        )
