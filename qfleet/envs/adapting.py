"""Lets a policy that was learned from a log's columns act in an environment."""

import dataclasses
import re
from collections.abc import Iterable, Sequence

import numpy as np

from qfleet.envs.arrays import SpecError
from qfleet.envs.fields import Field
from qfleet.envs.spec import Spec
from qfleet.errors import InputError


def numbered(names: Iterable[str], *stems: str) -> list[str]:
    """The names `stem`, or `stem_0`, `stem_1` and so on, in the order of their numbers."""
    stem = "|".join(map(re.escape, stems))
    pattern = re.compile(rf"(?:{stem})(?:[ _./\[]?(\d+)\]?)?", re.IGNORECASE)
    found = filter(None, map(pattern.fullmatch, names))
    return [match[0] for match in sorted(found, key=lambda match: int(match[1] or 0))]


def columns_of_leaves(names: Sequence[str], spec: Spec, owner: str) -> dict[Field, list[str]]:
    """A Dict's fields are found by name. Otherwise the columns are taken in order."""

    def counted(found: Sequence[str], size: int, what: str) -> list[str]:
        if len(found) != size:
            raise InputError(
                f"{owner} needs {size} columns for {what}, and has {len(found)}"
                f"{': ' * bool(found)}{', '.join(found[:20])}."
            )
        return list(found)

    if any(isinstance(key, str) for leaf in spec.leaves for key in leaf.path):
        return {
            x: counted(numbered(names, x.name, x.name.partition("/")[2]), x.size, x.name)
            for x in spec.leaves
        }
    left = iter(counted(names, sum(leaf.size for leaf in spec.leaves), "the observation"))
    ordered = sorted(spec.leaves, key=lambda leaf: leaf.path)
    return {leaf: [next(left) for _ in range(leaf.size)] for leaf in ordered}


def in_environment(logged: Spec, env: Spec) -> Spec:
    """The spec that packs the environment's observations into the log's columns."""
    if env.agents or env.players:
        raise InputError("A policy from a log is for one player, not for a team or self-play.")
    [field] = logged.fields
    for column in (column for column in field.columns if column.labels):
        raise InputError(
            f"The log's column {column.name} is text, and an environment shows only numbers. "
            "Write it in the log as the environment shows it."
        )
    names = [column.name for column in field.columns]
    leaves = columns_of_leaves(names, env, "To fit the environment, the log")
    ordered = sorted(leaves, key=lambda leaf: names.index(leaves[leaf][0]))
    if (wanted := [name for leaf in ordered for name in leaves[leaf]]) != names:
        raise InputError(
            f"The environment shows the columns {', '.join(wanted)}, but the log has "
            f"{', '.join(names)}. Name the first in observation_keys, in that order."
        )
    offsets = dict(zip(names, field.offset or [0.0] * len(names), strict=True))
    members = tuple(_member(leaf, [offsets[name] for name in leaves[leaf]]) for leaf in ordered)
    _check_actions(logged, env)
    fields = (dataclasses.replace(field, members=members),)
    is_whole = np.array_equal(logged.actions.table, env.actions.table)
    return dataclasses.replace(
        env, fields=fields, actions=env.actions if is_whole else logged.actions
    )


def _member(leaf: Field, offset: list[float]) -> Field:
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
