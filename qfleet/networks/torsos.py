"""From observations to features, with a treatment chosen for each field."""

import itertools
from collections.abc import Container
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from qfleet.envs.fields import Field
from qfleet.envs.spec import Spec
from qfleet.networks.convolutions import convolve, smallest_side
from qfleet.networks.glimpse import Glimpse


def automatic_torso(
    observation: dict[str, Any],
    spec: Spec,
    kind: str | None = None,
    normalized: Container[str] = (),
) -> jax.Array:
    """One-hot for discrete fields, convolutions for images, and the rest as it is.

    Arrays are [batch, frame stack, ...]. `kind` names the convolutions. The fields that are
    `normalized` need no scaling.
    """
    features = []
    for index, field in enumerate(spec.fields):
        x, scale = observation[field.name], 1 if field.name in normalized else field.scale
        if field.categories:
            x = _one_hot(x, field)
        elif field.is_image:
            x = _channels_last(x, field).astype(jnp.float32) * scale
            x = _image_features(x, kind, f"image_{index}")
        else:
            x = x.astype(jnp.float32) * scale
        features.append(x.reshape(len(x), -1))
    return jnp.concatenate(features, axis=-1)


def _image_features(x: jax.Array, kind: str | None, name: str) -> jax.Array:
    if kind == "glimpse":
        parts = Glimpse(f"{name}_glimpse")(x), convolve(x, "minatar", name)
        return jnp.hstack([part.reshape(len(x), -1) for part in parts])
    fitting = "nature" if min(x.shape[1:3]) >= smallest_side("nature") else "minatar"
    return convolve(x, kind or fitting, name)


def _one_hot(x: jax.Array, field: Field) -> jax.Array:
    x = x.reshape(*x.shape[:2], -1)
    parts, start = [], 0
    for size, alike in itertools.groupby(field.categories):  # Many parts would be slow to compile.
        places = slice(start, start := start + len(list(alike)))
        indices = x[..., places] - np.array(field.starts[places], np.int32)
        parts.append(jax.nn.one_hot(indices, size).reshape(*x.shape[:2], -1))
    return jnp.concatenate(parts, axis=-1)


def _channels_last(x: jax.Array, field: Field) -> jax.Array:
    if len(field.shape) == 2:
        x = x[..., None]
    elif field.channels_first:
        x = jnp.moveaxis(x, 2, -1)
    x = jnp.moveaxis(x, 1, -2)
    return x.reshape(*x.shape[:3], -1)  # Stacked frames become channels.
