"""Fits the way in which a run reads its observations to what they are like."""

import contextlib
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from qfleet.envs.fields import Field
from qfleet.envs.spaces import leaves_of
from qfleet.envs.spec import Spec

_MOST_FIELDS = 32  # Each costs a few microseconds a step, and an argument of every JAX call.
_FAR_FROM_ZERO = 2**14  # Times a number's changes. Of those, float32 then keeps under 10 bits.
_LARGE = 100  # Below this it is not worth stepping the environment to find out.


def with_grey_images(spec: Spec, space: Any) -> Spec:
    """A table of floats is an image if it is large, and its bounds are those of pixels."""
    spaces = dict(leaves_of(space))

    def marked(field: Field) -> Field:
        if len(field.shape) != 2 or min(field.shape) < 16 or not field.dtype.startswith("float"):
            return field
        bounds = spaces[field.path].low.min(), spaces[field.path].high.max()
        return dataclasses.replace(field, is_grey_image=bounds in ((0, 1), (-1, 1), (0, 255)))

    return dataclasses.replace(spec, fields=tuple(map(marked, spec.fields)))


def with_offsets(spec: Spec, first: Any, play: Callable[[], Sequence[Any]]) -> Spec:
    """For numbers whose changes float32 would lose. `play` gives more observations, if needed."""

    def values(field: Field, nests: Sequence[Any]) -> np.ndarray:
        return np.array([np.ravel(field.pick(nest)) for nest in nests], np.float64)

    def is_suspect(field: Field) -> bool:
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


def packed(spec: Spec) -> Spec:
    """Joins many small fields into two: the discrete ones, and the others."""
    if len(spec.fields) <= _MOST_FIELDS:
        return spec
    small = [field for field in spec.fields if field.scale == 1 and not field.is_image]
    # Equal sizes side by side are made one-hot at once.
    discrete = sorted((field for field in small if field.categories), key=lambda x: x.categories)
    groups = {"*discrete": discrete, "*numbers": [x for x in small if not x.categories]}
    joined = [_joined(name, members) for name, members in groups.items() if len(members) > 1]
    members = {member for field in joined for member in field.members}
    return dataclasses.replace(
        spec, fields=(*joined, *(x for x in spec.fields if x not in members))
    )


def _joined(name: str, members: list[Field]) -> Field:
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
