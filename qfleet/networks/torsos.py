"""From observations to features, with a treatment chosen for each field."""

from typing import Any

import haiku as hk
import jax
import jax.numpy as jnp

from qfleet.envs.spec import Field, Spec

# Filters, kernel and stride of each layer.
_NATURE_CNN = ((32, 8, 4), (64, 4, 2), (64, 3, 1))
_SMALL_CNN = ((16, 3, 1),)
_SMALLEST_NATURE_IMAGE = 36


def automatic_torso(observation: dict[str, Any], spec: Spec) -> jax.Array:
    """One-hot for discrete fields, convolutions for images, and the rest as it is.

    Arrays are [batch, frame stack, ...].
    """
    features = []
    for index, field in enumerate(spec.fields):
        x = observation[field.name]
        if field.categories:
            x = _one_hot(x, field)
        else:
            x = x.astype(jnp.float32) * field.scale
            if field.is_image:
                x = _convolve(x, field, f"image_{index}")
        features.append(x.reshape(len(x), -1))
    return jnp.concatenate(features, axis=-1)


def _one_hot(x: jax.Array, field: Field) -> jax.Array:
    x = x.reshape(*x.shape[:2], -1)
    parts = zip(field.starts, field.categories, strict=True)
    return jnp.concatenate(
        [jax.nn.one_hot(x[..., i] - start, size) for i, (start, size) in enumerate(parts)], axis=-1
    )


def _convolve(x: jax.Array, field: Field, name: str) -> jax.Array:
    if len(field.shape) == 2:
        x = x[..., None]
    elif field.channels_first:
        x = jnp.moveaxis(x, 2, -1)
    x = jnp.moveaxis(x, 1, -2)
    x = x.reshape(*x.shape[:3], -1)  # Stacked frames become channels.
    layers = _NATURE_CNN if min(x.shape[1:3]) >= _SMALLEST_NATURE_IMAGE else _SMALL_CNN
    for index, (filters, kernel, stride) in enumerate(layers):
        conv = hk.Conv2D(filters, kernel, stride, padding="VALID", name=f"{name}_conv_{index}")
        x = jax.nn.relu(conv(x))
    return x
