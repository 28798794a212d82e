"""From features to a few outputs per action."""

import itertools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from qfleet.config.learning import NetworkSettings
from qfleet.networks.layers import Dense, HiddenDense, Noise, hidden_layer


def trunk(
    features: jax.Array, settings: NetworkSettings, prefix: str = "", whole: bool = False
) -> jax.Array:
    """Every hidden layer but the last, which belongs to `streams`, unless `whole`."""
    x = features.reshape(len(features), -1)
    for index, size in enumerate(settings.hidden_sizes[: None if whole else -1]):
        x = hidden_layer(x, size, settings, f"{prefix}hidden_{index}")
    return x


def streams(
    x: jax.Array,
    actions: int,
    outputs: int,
    settings: NetworkSettings,
    prefix: str = "",
    value_outputs: int | None = None,
) -> jax.Array:
    """Dueling if so set (Wang et al., 2016). Returns [batch, actions, outputs]."""
    ends = {"q": (actions, outputs)}
    if settings.dueling:
        ends = {"advantage": (actions, outputs), "value": (1, value_outputs or outputs)}
    widths = (x.shape[-1], *settings.hidden_sizes[-1:])
    shapes = [shape for n, m in ends.values() for shape in itertools.pairwise((*widths, n * m))]
    noise = Noise(shapes, settings.noise == "factorised") if settings.noisy else None

    def stream(name: str) -> jax.Array:
        y, (rows, columns) = x, ends[name]
        for size in widths[1:]:
            y = hidden_layer(y, size, settings, f"{prefix}{name}_hidden", noise)
        y = Dense(rows * columns, settings, f"{prefix}{name}")(y, noise)
        return y.reshape(len(y), rows, columns)

    if not settings.dueling:
        return stream("q")
    advantage = stream("advantage")
    return stream("value") + advantage - advantage.mean(axis=1, keepdims=True)


def quantiles_at(levels: jax.Array, x: jax.Array, actions: int, settings: Any) -> jax.Array:
    """Gates a trunk's output by each of its levels (Dabney et al., 2018b).

    Takes levels of shape [batch, quantiles], and returns [batch, actions, quantiles].
    """
    cosines = _cosines(np.pi * levels.ravel(), settings.cosines)
    gates = jax.nn.relu(HiddenDense(x.shape[-1], settings, "embedding")(cosines, None))
    gated = (x[:, None] * gates.reshape(*levels.shape, -1)).reshape(gates.shape)
    return streams(gated, actions, 1, settings).reshape(*levels.shape, actions).swapaxes(1, 2)


def _cosines(angles: jax.Array, count: int) -> jax.Array:
    return jnp.cos(angles[:, None] * np.arange(count, dtype=np.float32))
