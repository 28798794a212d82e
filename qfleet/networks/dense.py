"""Dense layers, plain and noisy, and the MLP from features to a few outputs per action."""

import itertools
import math
from collections.abc import Iterable

import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np

from qfleet.config.settings import NetworkSettings
from qfleet.system.xla import target_platform

_Shape = tuple[int, int]

# A greedy stream's value is many rewards large, and has kinks. Stored weights depend on these.
_VALUE_SCALE, _VALUE_SHARPNESS = 4.0, 2.0


class Noise:
    """One forward pass's Gaussian noise for all its layers (Fortunato et al., 2018).

    It is drawn at once and then handed out: on a CPU each draw costs as much as a small layer.
    """

    def __init__(self, shapes: list[tuple[int, int]], factorised: bool) -> None:
        self._factorised = factorised
        self._unused = None
        if (key := hk.maybe_next_rng_key()) is not None:
            noise = jax.random.normal(key, (sum(self._size(*shape) for shape in shapes),))
            noise = jnp.sign(noise) * jnp.sqrt(jnp.abs(noise)) if factorised else noise
            # XLA would fuse the draw into the outer product, and redo it for every weight. A
            # barrier stops that. On a CPU older versions ignore barriers, so a branch that is
            # never taken stands in for one.
            if target_platform() == "cpu":
                self._unused = jax.lax.cond(jnp.isnan(noise[0]), jnp.zeros_like, jnp.copy, noise)
            else:
                self._unused = jax.lax.optimization_barrier(noise)

    def take(self, inputs: int, outputs: int) -> tuple[jax.Array, jax.Array] | None:
        """Noise for a layer's weights and biases, or None if the pass has no random key."""
        if self._unused is None:
            return None
        noise, self._unused = jnp.split(self._unused, [self._size(inputs, outputs)])
        rest, per_output = noise[:-outputs], noise[-outputs:]
        if self._factorised:
            return jnp.outer(rest, per_output), per_output
        return rest.reshape(inputs, outputs), per_output

    def _size(self, inputs: int, outputs: int) -> int:
        return outputs + (inputs if self._factorised else inputs * outputs)


class Dense(hk.Module):
    """A linear layer. Given `noise`, it learns how much of it to add to each weight."""

    def __init__(self, size: int, settings: NetworkSettings, name: str, gain: float = 1.0) -> None:
        super().__init__(name=name)
        self._size = size
        self._settings = settings
        self._gain = gain

    def __call__(self, x: jax.Array, noise: Noise | None) -> jax.Array:
        inputs, outputs = x.shape[-1], self._size
        w_init, b_init = _initializers(self._settings, inputs, self._gain)
        w = hk.get_parameter("w", (inputs, outputs), init=w_init)
        b = hk.get_parameter("b", (outputs,), init=b_init)
        if noise:
            sigma = hk.initializers.Constant(self._settings.sigma_zero / math.sqrt(inputs))
            w_sigma = hk.get_parameter("w_sigma", (inputs, outputs), init=sigma)
            b_sigma = hk.get_parameter("b_sigma", (outputs,), init=sigma)
            if drawn := noise.take(inputs, outputs):
                w_noise, b_noise = drawn
                w = (w + w_sigma * w_noise).astype(w.dtype)
                b = b + b_sigma * b_noise
        return x @ w + b


class HiddenDense(Dense):
    """A hidden layer. Its class is how a mixed-precision policy tells it from an output layer."""


def hidden_layer(
    x: jax.Array, size: int, settings: NetworkSettings, name: str, noise: Noise | None = None
) -> jax.Array:
    """A linear layer, any layer norm, and the activation."""
    x = HiddenDense(size, settings, name, gain=math.sqrt(2))(x, noise)
    if settings.layer_norm:
        x = hk.LayerNorm(-1, create_scale=True, create_offset=True, name=f"{name}_norm")(x)
    return getattr(jax.nn, settings.activation)(x)


def _initializers(
    settings: NetworkSettings, inputs: int, gain: float
) -> tuple[hk.initializers.Initializer, hk.initializers.Initializer]:
    if settings.orthogonal_init:
        return hk.initializers.Orthogonal(gain), hk.initializers.Constant(0.0)
    # Biases are random too, as in DQN: at zero, every unit would bend at the origin.
    uniform = hk.initializers.RandomUniform(-(inputs**-0.5), inputs**-0.5)
    return uniform, uniform


def trunk(
    features: jax.Array, settings: NetworkSettings, prefix: str = "", whole: bool = False
) -> jax.Array:
    """The hidden layers that do not belong to `streams`, or all of them if `whole`."""
    x = features.reshape(len(features), -1)
    sizes = settings.hidden_sizes
    if not whole:
        sizes = () if settings.dueling == "greedy" else sizes[:-1]
    for index, size in enumerate(sizes):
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
    """The last hidden layer and the outputs, [batch, actions, outputs].

    With `dueling` there are two of each, for the value and the advantages (Wang et al., 2016).
    """
    value_shape = (1, value_outputs or outputs)
    if settings.dueling == "greedy":
        return _greedy_streams(x, (actions, outputs), value_shape, settings, prefix)
    ends = {"q": (actions, outputs)}
    if settings.dueling:
        ends = {"advantage": (actions, outputs), "value": value_shape}
    sizes = settings.hidden_sizes[-1:]
    noise = _noise_for((x.shape[-1], *sizes), ends.values(), settings)

    def stream(name: str) -> jax.Array:
        y = x
        for size in sizes:
            y = hidden_layer(y, size, settings, f"{prefix}{name}_hidden", noise)
        return _output_layer(y, ends[name], settings, f"{prefix}{name}", noise)

    if not settings.dueling:
        return stream("q")
    advantage = stream("advantage")
    return stream("value") + advantage - advantage.mean(axis=1, keepdims=True)


def _greedy_streams(
    x: jax.Array, shape: _Shape, value_shape: _Shape, settings: NetworkSettings, prefix: str
) -> jax.Array:
    """Two networks that share nothing: the best action's value, and each action's regret.

    Under noise, an action is told from its rivals by the slope of the next state's value. So the
    value is fitted apart from poor actions, and without a layer norm, which would flatten it.
    """
    noise = _noise_for((x.shape[-1], *settings.hidden_sizes), [shape], settings)
    value, advantage = _VALUE_SHARPNESS * x, x
    for index, size in enumerate(settings.hidden_sizes):
        value = HiddenDense(size, settings, f"{prefix}value_hidden_{index}")(value, None)
        value = getattr(jax.nn, settings.activation)(value)
        name = f"{prefix}advantage_hidden_{index}"
        advantage = hidden_layer(advantage, size, settings, name, noise)
    value = _VALUE_SCALE * _output_layer(value, value_shape, settings, f"{prefix}value", None)
    advantage = _output_layer(advantage, shape, settings, f"{prefix}advantage", noise)
    return value + advantage - advantage.max(axis=1, keepdims=True)


def _output_layer(
    x: jax.Array, shape: _Shape, settings: NetworkSettings, name: str, noise: Noise | None
) -> jax.Array:
    return Dense(math.prod(shape), settings, name)(x, noise).reshape(len(x), *shape)


def _noise_for(
    widths: tuple[int, ...], ends: Iterable[_Shape], settings: NetworkSettings
) -> Noise | None:
    """For streams that have these widths, and then outputs of these shapes."""
    if not settings.noisy:
        return None
    shapes: list[_Shape] = []
    for end in ends:
        shapes += itertools.pairwise((*widths, math.prod(end)))
    return Noise(shapes, settings.noise == "factorised")


def quantiles_at(
    levels: jax.Array, x: jax.Array, actions: int, cosines: int, settings: NetworkSettings
) -> jax.Array:
    """The quantiles at these levels, each of which gates a trunk's output (Dabney et al., 2018b).

    Takes levels of shape [batch, quantiles], and returns [batch, actions, quantiles].
    """
    gated = gated_by(levels, x, cosines, settings)
    return streams(gated, actions, 1, settings).reshape(*levels.shape, actions).swapaxes(1, 2)


def gated_by(levels: jax.Array, x: jax.Array, cosines: int, settings: NetworkSettings) -> jax.Array:
    """The features once for each level, times its embedding: [batch * quantiles, size]."""
    embedded = _cosines(np.pi * levels.ravel(), cosines)
    gates = jax.nn.relu(HiddenDense(x.shape[-1], settings, "embedding")(embedded, None))
    return (x[:, None] * gates.reshape(*levels.shape, -1)).reshape(gates.shape)


def _cosines(angles: jax.Array, count: int) -> jax.Array:
    return jnp.cos(angles[:, None] * np.arange(count, dtype=np.float32))
