"""Dense layers, plain and noisy."""

import math

import haiku as hk
import jax
import jax.numpy as jnp

from qfleet.config.learning import NetworkSettings
from qfleet.system.xla import target_platform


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
            # Either stops XLA from fusing the draw into the outer product and redoing it for every
            # weight. On a CPU older versions ignore the barrier; the branch is never taken.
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
                w, b = (w + w_sigma * drawn[0]).astype(w.dtype), b + b_sigma * drawn[1]
        return x @ w + b


class HiddenDense(Dense):
    """A class of its own, by which a mixed-precision policy tells it from an output layer."""


def hidden_layer(
    x: jax.Array, size: int, settings: NetworkSettings, name: str, noise: Noise | None = None
) -> jax.Array:
    x = HiddenDense(size, settings, name, gain=math.sqrt(2))(x, noise)
    if settings.layer_norm:
        x = hk.LayerNorm(-1, create_scale=True, create_offset=True, name=f"{name}_norm")(x)
    return getattr(jax.nn, settings.activation)(x)


def _initializers(
    settings: NetworkSettings, inputs: int, gain: float
) -> tuple[hk.initializers.Initializer, hk.initializers.Initializer]:
    if settings.orthogonal_init:
        return hk.initializers.Orthogonal(gain), hk.initializers.Constant(0.0)
    # Biases too, as in DQN: at zero, every unit would bend at the origin.
    uniform = hk.initializers.RandomUniform(-(inputs**-0.5), inputs**-0.5)
    return uniform, uniform
