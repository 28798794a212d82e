"""Reads Gymnasium's spaces into a Spec, and refuses those that qfleet cannot learn on."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

from qfleet.envs.actions import Actions
from qfleet.envs.arrays import MASK
from qfleet.envs.fields import Field, field_name
from qfleet.envs.spec import Spec
from qfleet.errors import InputError, unknown_name

Path = tuple[str | int, ...]
_MOST_ACTIONS = 2**16
_NUMERIC = spaces.Box | spaces.Discrete | spaces.MultiBinary | spaces.MultiDiscrete


def make_spec(
    observation_space: Any,
    action_space: Any,
    info: dict[str, Any],
    keys: Sequence[str] = (),
    mask_key: str | None = MASK,
    **choosing: Any,
) -> Spec:
    """`info` is that of a reset, which may hold a mask. `choosing` is for `actions_of`."""
    has_mask = isinstance(observation_space, spaces.Dict) and mask_key in observation_space.spaces
    leaves = {p: x for p, x in _kept(observation_space, keys).items() if p[:1] != (mask_key,)}
    if not leaves:
        raise InputError("The observation space is empty, so there is nothing to learn from.")
    fields = tuple(_field(path, x) for path, x in leaves.items() if isinstance(x, _NUMERIC))
    if not fields:
        path, space = leaves.popitem()
        raise InputError(
            f"{field_name(path)} is a {type(space).__name__} space. Observations must be Box, "
            "Discrete, MultiBinary or MultiDiscrete, or a Dict or Tuple of those. Name a function "
            "in wrappers that makes numbers of it."
        )
    spec = Spec(fields, actions_of(action_space, **choosing), "info" if MASK in info else None)
    if has_mask and mask_key:
        return dataclasses.replace(spec, mask_source="observation", mask_key=mask_key)
    return spec


def left_out(observation_space: Any, keys: Sequence[str]) -> dict[str, Any]:
    """The spaces of the fields that are no arrays of numbers, by their names."""
    leaves = _kept(observation_space, keys).items()
    return {field_name(path): space for path, space in leaves if not isinstance(space, _NUMERIC)}


def leaves_of(space: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    if isinstance(space, spaces.Dict):
        for key in sorted(space.spaces, key=str):
            yield from leaves_of(space[key], (*path, key))
    elif isinstance(space, spaces.Tuple):
        for index, part in enumerate(space.spaces):
            yield from leaves_of(part, (*path, index))
    else:
        yield path, space


def actions_of(space: Any, bins: int | None = None, branched: bool = False) -> Actions:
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
        is_box = isinstance(space, spaces.Box)
        raise InputError(
            f"The action space {space} is {'continuous' if is_box else 'not supported'}: qfleet "
            "needs discrete actions. Wrap the environment so that it takes a Discrete or "
            f"MultiDiscrete action{', or use agent=bdq or action_bins' * is_box}."
        )
    sizes, starts = (sum(parts, ()) for parts in zip(*choices, strict=True))
    if () in leaves:
        return Actions(_ints(space.shape), sizes, starts, str(space.dtype))
    parts = tuple((path, _ints(leaf.shape), str(leaf.dtype)) for path, leaf in leaves.items())
    return Actions((len(sizes),), sizes, starts, "int64", parts=parts)


def _choices(space: Any) -> Any:
    """How many values each element takes, and the lowest of them. None if they are not discrete."""
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        return _ints(space.n if isinstance(space, spaces.Discrete) else space.nvec), _ints(
            space.start
        )
    if isinstance(space, spaces.MultiBinary):
        return _ints(np.full(space.shape, 2)), _ints(np.zeros(space.shape))
    if isinstance(space, spaces.Box) and np.dtype(space.dtype).kind in "biu":
        lows, highs = _ints(space.low), _ints(space.high)
        return tuple(high - low + 1 for low, high in zip(lows, highs, strict=True)), lows
    return None


def _field(path: Path, space: Any) -> Field:
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        return Field(path, _ints(space.shape), "int32", *_choices(space))
    if isinstance(space, spaces.MultiBinary):
        return Field(path, _ints(space.shape), "int8")
    dtype = np.dtype(space.dtype)
    is_pixels = dtype == np.uint8 and space.high.max() == 255
    # The network computes in float32, so wider types would only cost memory.
    stored = "float32" if dtype.itemsize > 4 else dtype.name
    return Field(path, _ints(space.shape), stored, scale=1 / 255 if is_pixels else 1.0)


def _kept(space: Any, keys: Sequence[str]) -> dict[Path, Any]:
    leaves = dict(leaves_of(space))
    if not keys:
        return leaves
    names = {p: {"/".join(map(str, p[: n + 1])) for n in range(len(p))} for p in leaves}
    if not (known := set().union(*names.values())):
        raise InputError("observation_keys is for a Dict, and this observation has no keys.")
    for key in sorted(set(keys) - known):
        raise unknown_name("name in observation_keys", key, sorted(known))
    return {path: leaf for path, leaf in leaves.items() if not names[path].isdisjoint(keys)}


def _ints(values: Any) -> tuple[int, ...]:
    return tuple(int(value) for value in np.ravel(values))
