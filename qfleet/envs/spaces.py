"""Reads Gymnasium's spaces into a Spec, and refuses those that qfleet cannot learn on."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from gymnasium import spaces

from qfleet.envs.actions import Actions
from qfleet.envs.arrays import MASK
from qfleet.envs.spec import Field, Spec, field_name
from qfleet.errors import InputError

_MOST_ACTIONS = 2**16


def make_spec(
    observation_space: Any, action_space: Any, info: dict[str, Any], **choosing: Any
) -> Spec:
    """`info` is that of a reset, which may hold a mask. `choosing` is for `actions_of`."""
    fields = tuple(field for field in fields_of(observation_space) if field.path[:1] != (MASK,))
    if not fields:
        raise InputError("The observation space is empty, so there is nothing to learn from.")
    mask_source = "info" if MASK in info else None
    if isinstance(observation_space, spaces.Dict) and MASK in observation_space.spaces:
        mask_source = "observation"
    return Spec(fields, actions_of(action_space, **choosing), mask_source)


def fields_of(space: Any, path: tuple[str | int, ...] = ()) -> Iterator[Field]:
    if isinstance(space, spaces.Dict):
        for key in sorted(space.spaces, key=str):
            yield from fields_of(space[key], (*path, key))
    elif isinstance(space, spaces.Tuple):
        for index, part in enumerate(space.spaces):
            yield from fields_of(part, (*path, index))
    elif isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        yield Field(path, _ints(space.shape), "int32", _sizes(space), _ints(space.start))
    elif isinstance(space, spaces.MultiBinary):
        yield Field(path, _ints(space.shape), "int8")
    elif isinstance(space, spaces.Box):
        dtype = np.dtype(space.dtype)
        is_pixels = dtype == np.uint8 and space.high.max() == 255
        # The network computes in float32, so wider types would only cost memory.
        stored = "float32" if dtype.itemsize > 4 else dtype.name
        yield Field(path, _ints(space.shape), stored, scale=1 / 255 if is_pixels else 1.0)
    else:
        raise InputError(
            f"{field_name(path)} is a {type(space).__name__} space. Observations must be "
            "Box, Discrete, MultiBinary or MultiDiscrete, or a Dict or Tuple of those."
        )


def actions_of(space: Any, bins: int | None = None, branched: bool = False) -> Actions:
    shape, dtype = _ints(space.shape or ()), str(space.dtype)
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        actions = Actions(shape, _sizes(space), _ints(space.start), dtype, branched=branched)
    elif isinstance(space, spaces.Box) and bins:
        if not (space.is_bounded() and np.dtype(dtype).kind == "f"):
            raise InputError(f"action_bins needs a Box of floats with finite bounds, not {space}.")
        low, high = (tuple(edge.ravel().tolist()) for edge in (space.low, space.high))
        actions = Actions(shape, (bins,) * len(low), low, dtype, high, branched)
    else:
        is_box = isinstance(space, spaces.Box)
        raise InputError(
            f"The action space {space} is {'continuous' if is_box else 'not supported'}: qfleet "
            "needs discrete actions. Wrap the environment so that it takes a Discrete or "
            f"MultiDiscrete action{', or use agent=bdq or action_bins' * is_box}."
        )
    if actions.count > _MOST_ACTIONS and not branched:
        raise InputError(
            f"The action space {space} has {actions.count} combinations, and the network needs "
            f"an output for each. Bring it down to {_MOST_ACTIONS} or fewer, or use agent=bdq."
        )
    return actions


def _sizes(space: spaces.Discrete | spaces.MultiDiscrete) -> tuple[int, ...]:
    return _ints(space.n if isinstance(space, spaces.Discrete) else space.nvec)


def _ints(values: Any) -> tuple[int, ...]:
    return tuple(int(value) for value in np.ravel(values))
