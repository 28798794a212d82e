"""Torsos, which turn observations into features, with a treatment chosen for each field."""

import itertools
import math
from collections.abc import Container, Mapping

import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np

from qfleet.config.settings import NetworkSettings
from qfleet.envs.spec import Field, Spec
from qfleet.errors import InputError
from qfleet.networks.categories import category_code
from qfleet.networks.rows import RowFeatures, label_bits, with_lists
from qfleet.system.xla import target_platform

# Filters, kernel and stride of each layer.
_PLAIN = {
    "nature": ((32, 8, 4), (64, 4, 2), (64, 3, 1)),  # Mnih et al., 2015.
    "data-efficient": ((32, 5, 5), (64, 5, 5)),  # Van Hasselt et al., 2019.
    "minatar": ((16, 3, 1),),  # Young and Tian, 2019.
}
_IMPALA_FILTERS = (16, 32, 32)  # Espeholt et al., 2018.
_BTR_WIDTH, _BTR_SIDE = 2, 6  # Clark et al., 2024.
_LARGEST_SIDE_FOR_PATCHES = 48

_GLIMPSE_RADIUS = 3
_GAIN = 10  # The window is sharp only at logits that Adam's small steps would reach too late.
_FIRST_LOGIT = 3  # A cell with anything in it begins twenty times as likely as an empty one.


def automatic_torso(
    observation: Mapping[str, jax.Array],
    spec: Spec,
    kind: str | None = None,
    normalized: Container[str] = (),
    settings: NetworkSettings = NetworkSettings(),  # noqa: B008
) -> jax.Array | RowFeatures:
    """The default torso: one-hot for discrete fields, convolutions for images, the rest as it is.

    Arrays are [batch, frame stack, ...]. `kind` names the convolutions. The fields that are
    `normalized` need no scaling. `settings` are for lists of rows.
    """
    features = []
    for index, field in enumerate(spec.fields):
        if field.row:
            continue
        x = observation[field.name]
        scale = 1 if field.name in normalized else field.scale
        if field.role == "label":
            x = label_bits(x.astype(jnp.float32)) / 2
        elif field.categories:
            x = _one_hot(x, field)
        elif field.is_image:
            x = _channels_last(x, field).astype(jnp.float32) * scale
            x = _image_features(x, kind, f"image_{index}")
        else:
            x = x.astype(jnp.float32) * scale
        features.append(x.reshape(len(x), -1))
    if spec.lists:
        return with_lists(features, observation, spec, settings)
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
        places = slice(start, start + len(list(alike)))
        start = places.stop
        indices = x[..., places] - np.array(field.starts[places], np.int32)
        parts.append(category_code(indices, size, field).reshape(*x.shape[:2], -1))
    return jnp.concatenate(parts, axis=-1)


def _channels_last(x: jax.Array, field: Field) -> jax.Array:
    if len(field.shape) == 2:
        x = x[..., None]
    elif field.channels_first:
        x = jnp.moveaxis(x, 2, -1)
    x = jnp.moveaxis(x, 1, -2)
    return x.reshape(*x.shape[:3], -1)  # Stacked frames become channels.


def smallest_side(kind: str) -> int:
    """The side of the smallest image that these convolutions can take."""
    side = 1
    for _, kernel, stride in reversed(_PLAIN.get(kind, ())):
        side = (side - 1) * stride + kernel
    return side


def convolve(x: jax.Array, kind: str, name: str) -> jax.Array:
    """The convolutional network of this kind, on [batch, height, width, channels]."""
    if kind not in _PLAIN:
        return _impala(x, name, as_btr=kind == "impala-btr")
    side = smallest_side(kind)
    if min(x.shape[1:3]) < side:
        raise InputError(
            f"The {kind} torso needs images of {side}x{side} or more, not "
            f"{x.shape[1]}x{x.shape[2]}. Choose another, or leave torso out."
        )
    # On a CPU, one matrix product is up to three times faster than XLA's convolution, unless
    # many overlapping patches must be copied for it. It also stays fast inside a loop.
    overlaps = any(kernel > stride for _, kernel, stride in _PLAIN[kind])
    are_few = not overlaps or max(x.shape[1:3]) <= _LARGEST_SIDE_FOR_PATCHES
    by_patches = are_few and target_platform() == "cpu"
    for index, (filters, kernel, stride) in enumerate(_PLAIN[kind]):
        layer = Convolution(filters, kernel, stride, f"{name}_conv_{index}", by_patches=by_patches)
        x = jax.nn.relu(layer(x))
    return x


class Convolution(hk.Module):
    """A convolution with faster forms for a CPU. It has `hk.Conv2D`'s parameters and start."""

    def __init__(
        self,
        filters: int,
        kernel: int,
        stride: int,
        name: str,
        *,
        padding: str = "VALID",
        by_patches: bool = False,
        spectral_norm: bool = False,
    ) -> None:
        super().__init__(name=name)
        self._filters, self._kernel, self._stride = filters, kernel, stride
        self._padding = padding
        self._by_patches = by_patches
        self._spectral_norm = spectral_norm

    def __call__(self, x: jax.Array) -> jax.Array:
        shape = (self._kernel, self._kernel, x.shape[-1], self._filters)
        w_init = hk.initializers.TruncatedNormal(1 / np.sqrt(math.prod(shape[:-1])))
        w = hk.get_parameter("w", shape, init=w_init)
        b = hk.get_parameter("b", shape[-1:], init=jnp.zeros)
        if self._spectral_norm:
            w = w / spectral_norm(w.reshape(-1, self._filters)).astype(w.dtype)
        stride = self._stride
        if stride > 1 and target_platform() == "cpu":
            x, w = _in_tiles(x, w, stride)
            stride = 1
        if self._by_patches:
            return _patches_times_weights(x, w) + b
        strides, axes = (stride, stride), ("NHWC", "HWIO", "NHWC")
        return jax.lax.conv_general_dilated(x, w, strides, self._padding, None, None, axes) + b


def spectral_norm(matrix: jax.Array) -> jax.Array:
    """The largest singular value, by 64 steps of power iteration in six squarings.

    That is cheap beside the convolution, and unlike the usual single step it needs no state, so
    actors, target and saved policy all get the norm of their own weights.
    """
    matrix = matrix.astype(jnp.float32)
    power = jax.lax.stop_gradient(matrix.T @ matrix)
    for _ in range(6):
        power = power / jnp.abs(power).max()
        power = power @ power
    # `power` now projects on the first singular vector, whose own gradient adds nothing.
    return jnp.sqrt(jnp.square(matrix @ power).sum() / jnp.square(power).sum())


def _in_tiles(x: jax.Array, w: jax.Array, stride: int) -> tuple[jax.Array, jax.Array]:
    """The same convolution with a stride of 1, which is faster on a CPU.

    Each square of one stride becomes one pixel. The kernel must be a whole number of them.
    """

    def tiled(image: jax.Array) -> jax.Array:
        rows, columns = (side // stride for side in image.shape[1:3])
        image = image[:, : rows * stride, : columns * stride]
        image = image.reshape(len(image), rows, stride, columns, -1).swapaxes(2, 3)
        return image.reshape(len(image), rows, columns, -1)

    kernel = tiled(w.reshape(1, *w.shape[:2], -1))[0]
    return tiled(x), kernel.reshape(*kernel.shape[:2], -1, w.shape[-1])


def _patches_times_weights(x: jax.Array, w: jax.Array) -> jax.Array:
    rows, columns = (side - len(w) + 1 for side in x.shape[1:3])
    corners = itertools.product(range(len(w)), repeat=2)
    patches = jnp.concatenate([x[:, i : i + rows, j : j + columns] for i, j in corners], axis=-1)
    product = patches.reshape(-1, patches.shape[-1]) @ w.reshape(-1, w.shape[-1])
    return product.reshape(len(x), rows, columns, -1)


def _impala(x: jax.Array, name: str, as_btr: bool) -> jax.Array:
    for stage, usual_filters in enumerate(_IMPALA_FILTERS):
        filters = usual_filters * _BTR_WIDTH if as_btr else usual_filters
        x = Convolution(filters, 3, 1, f"{name}_stage_{stage}", padding="SAME")(x)
        x = hk.max_pool(x, (1, 3, 3, 1), (1, 2, 2, 1), "SAME")
        for block in range(2):
            change = x
            for index in range(2):
                label = f"{name}_stage_{stage}_block_{block}_conv_{index}"
                convolution = Convolution(
                    filters, 3, 1, label, padding="SAME", spectral_norm=as_btr
                )
                change = convolution(jax.nn.relu(change))
            x = x + change
    x = jax.nn.relu(x)
    return _pooled_to(x, _BTR_SIDE) if as_btr else x


def _pooled_to(x: jax.Array, side: int) -> jax.Array:
    """Adaptive max-pooling: `side` windows along each axis, which overlap where they must."""
    for axis in (1, 2):
        length = x.shape[axis]
        edges = [(i * length // side, -(-(i + 1) * length // side)) for i in range(side)]
        x = jnp.stack([jax.lax.slice_in_dim(x, *e, axis=axis).max(axis) for e in edges], axis)
    return x


class Glimpse(hk.Module):
    """A window on a grid, which learns to follow one thing in it (after Mnih et al., 2014).

    From [batch, height, width, channels] it gives the 7x7 cells around where it attends. What is
    next to the player then looks the same wherever the player is, so it is learned once.
    """

    def __call__(self, x: jax.Array) -> jax.Array:
        batch, height, width, channels = x.shape
        w = hk.get_parameter("w", (channels,), init=hk.initializers.Constant(_FIRST_LOGIT / _GAIN))
        logits = (x @ (_GAIN * w)).reshape(batch, -1)
        attention = jax.nn.softmax(logits).reshape(batch, height, width)
        # One axis after the other costs a fraction of both at once, and is the same when sharp.
        x = _around(attention.sum(axis=2), x).swapaxes(1, 2)
        return _around(attention.sum(axis=1), x)


def _around(attention: jax.Array, x: jax.Array) -> jax.Array:
    """The slices of axis 1 near each place, weighted by its attention. Beyond the edge all is 0."""
    batch, length = attention.shape
    offsets = range(-_GLIMPSE_RADIUS, _GLIMPSE_RADIUS + 1)
    shifts = np.hstack([np.eye(length, k=offset, dtype=np.float32) for offset in offsets])
    weights = (attention @ shifts).reshape(batch, len(offsets), length)
    return (weights @ x.reshape(batch, length, -1)).reshape(batch, len(offsets), *x.shape[2:])
