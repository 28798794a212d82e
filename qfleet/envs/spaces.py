"""Reads Gymnasium's spaces into a `Spec`, and fits the reading of its fields to what they hold."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

from qfleet.envs.actions import Actions
from qfleet.envs.arrays import MASK, KeyPath
from qfleet.envs.rows import MOST_ROWS
from qfleet.envs.spec import MOST_ONE_HOT, Field, Spec, field_name
from qfleet.errors import InputError, unknown_name


class Label(spaces.Space[str]):
    """A text that names a category."""


Space = spaces.Space[Any]
_NUMERIC = spaces.Box | spaces.Discrete | spaces.MultiBinary | spaces.MultiDiscrete | Label
_MOST_ACTIONS = 2**16
_MOST_FIELDS = 32  # Each costs a few microseconds a step, and an argument of every JAX call.
_FAR_FROM_ZERO = 2**14  # Times a number's changes. Of those, float32 then keeps under 10 bits.
_LARGE = 100  # For a smaller number, it is not worth stepping the environment to see its changes.


def make_spec(
    observation_space: Space,
    action_space: Space,
    info: dict[str, Any],
    keys: Sequence[str] = (),
    mask_key: str | None = MASK,
    bins: int | None = None,
    branched: bool = False,
    reads_lists: bool = False,
    candidates: KeyPath | None = None,
) -> Spec:
    """The spec of two spaces, or a refusal if qfleet cannot learn on them.

    `info` is that of a reset, which may hold a mask. With `keys`, only those fields are kept.
    `candidates` is the path of the field of which an action picks a row.
    """
    has_mask = isinstance(observation_space, spaces.Dict) and mask_key in observation_space.spaces
    leaves = shown_leaves(observation_space, keys, mask_key)
    if not leaves:
        raise InputError("The observation space is empty, so there is nothing to learn from.")
    fields: list[Field] = []
    name = None
    for path, leaf in leaves.items():
        if path == candidates or (reads_lists and is_list(leaf)):
            lists = _list_fields(path, leaf, axis=-1 - sum(bool(x.row) for x in fields))
            name = lists[0].name if path == candidates else name
            fields += lists
        elif isinstance(leaf, _NUMERIC):
            fields.append(_field(path, leaf))
    if not fields:
        path, space = leaves.popitem()
        raise InputError(
            f"{field_name(path)} is a {type(space).__name__} space. Observations must be Box, "
            "Discrete, MultiBinary or MultiDiscrete, or a Dict or Tuple of those. Name a function "
            "in wrappers that makes numbers of it."
        )
    spec = Spec(tuple(fields), actions_of(action_space, bins, branched))
    if name:  # Lists of any length are the same task.
        actions = dataclasses.replace(spec.actions, sizes=(MOST_ROWS,), picks_row=True)
        spec = Spec(spec.fields, actions, candidates=name, most_choices=spec.actions.count)
    if has_mask and mask_key:
        return dataclasses.replace(spec, mask_source="observation", mask_key=mask_key)
    return dataclasses.replace(spec, mask_source="info" if MASK in info else None)


def shown_leaves(space: Space, keys: Sequence[str], mask_key: str | None) -> dict[KeyPath, Any]:
    """The leaves of an observation that `observation_keys` keeps, less the mask."""
    return {path: leaf for path, leaf in _kept(space, keys).items() if path[:1] != (mask_key,)}


def left_out(leaves: dict[KeyPath, Any], reads_lists: bool) -> dict[str, Space]:
    """The spaces of the fields that cannot be read, by their names."""
    return {
        field_name(path): space
        for path, space in leaves.items()
        if not (isinstance(space, _NUMERIC) or (reads_lists and is_list(space)))
    }


def is_list(space: Space) -> bool:
    """Whether it is a Graph, or a Sequence of rows that can be read."""
    if not isinstance(space, spaces.Sequence):
        return isinstance(space, spaces.Graph)
    parts = dict(leaves_of(space.feature_space)).values()
    return bool(parts) and all(isinstance(part, _NUMERIC | spaces.Text) for part in parts)


def leaves_of(space: Space, path: KeyPath = ()) -> Iterator[tuple[KeyPath, Any]]:
    """The spaces within nested Dicts and Tuples, with their paths. Keys come in sorted order."""
    if isinstance(space, spaces.Dict):
        for key in sorted(space.spaces, key=str):
            yield from leaves_of(space[key], (*path, key))
    elif isinstance(space, spaces.Tuple):
        for index, part in enumerate(space.spaces):
            yield from leaves_of(part, (*path, index))
    else:
        yield path, space


def actions_of(space: Space, bins: int | None = None, branched: bool = False) -> Actions:
    """The actions of a space. `bins` cuts each dimension of a Box of floats into so many."""
    if isinstance(space, spaces.Box) and np.dtype(space.dtype).kind == "f" and bins:
        if not space.is_bounded():
            raise InputError(f"action_bins needs a Box of floats with finite bounds, not {space}.")
        low, high = (tuple(edge.ravel().tolist()) for edge in (space.low, space.high))
        shape, dtype = _ints(space.shape), str(space.dtype)
        actions = Actions(shape, (bins,) * len(low), low, dtype, high, branched)
    else:
        actions = dataclasses.replace(_discrete_actions(space), branched=branched)
    if (max(actions.sizes) if branched else actions.count) > _MOST_ACTIONS:
        raise InputError(
            f"The action space {space} has {actions.count} combinations, and the network needs "
            f"an output for each. Bring it down to {_MOST_ACTIONS} or fewer, or use agent=bdq."
        )
    return actions


def _discrete_actions(space: Any) -> Actions:
    leaves = dict(leaves_of(space))
    choices = list(map(_choices, leaves.values()))
    if not choices or None in choices:
        fault, other_remedy = "not supported", ""
        if isinstance(space, spaces.Box):
            fault, other_remedy = "continuous", ", or use agent=bdq or action_bins"
        raise InputError(
            f"The action space {space} is {fault}: qfleet needs discrete actions. Wrap the "
            f"environment so that it takes a Discrete or MultiDiscrete action{other_remedy}."
        )
    sizes = tuple(size for leaf_sizes, _ in choices for size in leaf_sizes)
    starts = tuple(start for _, leaf_starts in choices for start in leaf_starts)
    if () in leaves:
        return Actions(_ints(space.shape), sizes, starts, str(space.dtype))
    parts = tuple((path, _ints(leaf.shape), str(leaf.dtype)) for path, leaf in leaves.items())
    return Actions((len(sizes),), sizes, starts, "int64", parts=parts)


def _choices(space: Any) -> Any:
    """How many values each element takes, and the lowest of them. None if they are not discrete."""
    if isinstance(space, spaces.Discrete):
        return _ints(space.n), _ints(space.start)
    if isinstance(space, spaces.MultiDiscrete):
        return _ints(space.nvec), _ints(space.start)
    if isinstance(space, spaces.MultiBinary):
        return _ints(np.full(space.shape, 2)), _ints(np.zeros(space.shape))
    if isinstance(space, spaces.Box) and np.dtype(space.dtype).kind in "biu":
        lows, highs = _ints(space.low), _ints(space.high)
        return tuple(high - low + 1 for low, high in zip(lows, highs, strict=True)), lows
    return None


def _list_fields(path: KeyPath, space: Any, axis: int) -> list[Field]:
    """The field of a Sequence or of a Box's rows, or the two of a Graph."""

    def of_rows(path: KeyPath, parts: list[Field], axis: int, **more: Any) -> Field:
        parts = [dataclasses.replace(part, scale=1.0) for part in parts]
        parts.sort(key=lambda part: bool(part.categories or part.role))
        width = 1 + sum(part.size for part in parts)
        return Field(path, (axis, width), "float32", row=tuple(parts), **more)

    if isinstance(space, spaces.Box):
        return [of_rows(path, [Field((), _ints(space.shape[1:]), "float32")], axis)]
    if isinstance(space, spaces.Sequence):
        parts = [_field(*leaf) for leaf in leaves_of(space.feature_space)]
        is_stacked = space.stack and isinstance(space.feature_space, spaces.Tuple)
        return [of_rows(path, parts, axis, is_stacked=is_stacked)]
    edge = [Field(("edge_links",), (2,), "int32", role="link")]
    if space.edge_space is not None:
        edge.insert(0, _field(("edges",), space.edge_space))
    return [
        of_rows((*path, "nodes"), [_field((), space.node_space)], axis, role="nodes"),
        of_rows((*path, "edges"), edge, axis - 1, role="edges"),
    ]


def _field(path: KeyPath, space: Any) -> Field:
    if isinstance(space, Label | spaces.Text):
        return Field(path, (), "int32", role="label")
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        return Field(path, _ints(space.shape), "int32", *_choices(space))
    if isinstance(space, spaces.MultiBinary):
        return Field(path, _ints(space.shape), "int8")
    dtype = np.dtype(space.dtype)
    is_pixels = dtype == np.uint8 and space.high.max() == 255
    # The network computes in float32, so wider types would only cost memory.
    stored = "float32" if dtype.itemsize > 4 else dtype.name
    return Field(path, _ints(space.shape), stored, scale=1 / 255 if is_pixels else 1.0)


def _kept(space: Space, keys: Sequence[str]) -> dict[KeyPath, Any]:
    """The leaves that `observation_keys` keeps. A key names a leaf, or a nest that holds it."""
    leaves = dict(leaves_of(space))
    if not keys:
        return leaves
    names = {path: _names_along(path) for path in leaves}
    known = set().union(*names.values())
    if not known:
        raise InputError("observation_keys is for a Dict, and this observation has no keys.")
    if unknown := set(keys) - known:
        raise unknown_name("name in observation_keys", min(unknown), sorted(known))
    return {path: leaf for path, leaf in leaves.items() if not names[path].isdisjoint(keys)}


def _names_along(path: KeyPath) -> set[str]:
    return {"/".join(map(str, path[:length])) for length in range(1, len(path) + 1)}


def _ints(values: Any) -> tuple[int, ...]:
    return tuple(int(value) for value in np.ravel(values))


def with_grey_images(spec: Spec, space: Space) -> Spec:
    """Marks as an image each table of floats that is large, and has the bounds of pixels."""
    leaves = dict(leaves_of(space))

    def marked(field: Field) -> Field:
        if len(field.shape) != 2 or min(field.shape) < 16 or not field.dtype.startswith("float"):
            return field
        bounds = leaves[field.path].low.min(), leaves[field.path].high.max()
        return dataclasses.replace(field, is_grey_image=bounds in ((0, 1), (-1, 1), (0, 255)))

    return dataclasses.replace(spec, fields=tuple(map(marked, spec.fields)))


def with_offsets(spec: Spec, first: Any, play: Callable[[], Sequence[Any]]) -> Spec:
    """Gives an offset to each field whose changes float32 would lose.

    `first` is an observation. `play` gives more, and is called only if a field is in doubt.
    """

    def values(field: Field, nests: Sequence[Any]) -> np.ndarray:
        return np.array([np.ravel(field.pick(nest)) for nest in nests], np.float64)

    def is_suspect(field: Field) -> bool:
        if field.row:
            return False
        is_wide = field.dtype == "float32" and np.asarray(field.pick(first)).dtype.itemsize > 4
        return is_wide and bool(abs(values(field, [first])).max(initial=0) > _LARGE)

    def centred(field: Field) -> Field:
        seen = values(field, nests)
        change = np.ptp(seen, axis=0)
        is_far = (change > 0) & (abs(seen[0]) > _FAR_FROM_ZERO * change)
        return dataclasses.replace(field, offset=tuple(seen[0].tolist())) if is_far.any() else field

    if not any(map(is_suspect, spec.fields)):
        return spec
    nests = [first]
    with contextlib.suppress(Exception):  # The run will meet that fault too, and explain it.
        nests += play()
        fields = tuple(centred(x) if is_suspect(x) else x for x in spec.fields)
        return dataclasses.replace(spec, fields=fields)
    return spec


def folded(spec: Spec) -> Spec:
    """Marks the fields that have too many categories for each to be an input of its own."""

    def marked(field: Field) -> Field:
        is_folded = max(field.categories, default=0) > MOST_ONE_HOT
        return dataclasses.replace(field, is_folded=is_folded, row=tuple(map(marked, field.row)))

    return dataclasses.replace(spec, fields=tuple(map(marked, spec.fields)))


def packed(spec: Spec) -> Spec:
    """Joins many small fields into two: the discrete ones, and the others."""
    if len(spec.fields) <= _MOST_FIELDS:
        return spec
    small = [x for x in spec.fields if x.scale == 1 and not (x.is_image or x.row or x.role)]
    # Equal sizes side by side are made one-hot at once.
    discrete = sorted((field for field in small if field.categories), key=lambda x: x.categories)
    groups = {"*discrete": discrete, "*numbers": [x for x in small if not x.categories]}
    joined = [_packed_field(name, members) for name, members in groups.items() if len(members) > 1]
    members = {member for field in joined for member in field.members}
    return dataclasses.replace(
        spec, fields=(*joined, *(x for x in spec.fields if x not in members))
    )


def _packed_field(name: str, members: list[Field]) -> Field:
    offset = tuple(x for each in members for x in each.offset or (0.0,) * each.size)
    return Field(
        (name,),
        (len(offset),),
        "int32" if members[0].categories else "float32",
        tuple(size for member in members for size in member.categories),
        tuple(start for member in members for start in member.starts),
        offset=offset if any(offset) else (),
        members=tuple(members),
    )
