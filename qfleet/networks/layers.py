"""Dense layers, plain and noisy."""

import math

import haiku as hk
import jax
import jax.numpy as jnp

from qfleet.settings.learning import NetworkSettings


class NoisyLinear(hk.Module):
    """A linear layer with learned Gaussian noise on its weights (Fortunato et al., 2018).

    Each call draws new noise. Applied without a random key, it uses the mean weights.
    """

    def __init__(self, size: int, settings: NetworkSettings, name: str, gain: float = 1.0) -> None:
        super().__init__(name=name)
        self._size = size
        self._settings = settings
        self._gain = gain

    def __call__(self, x: jax.Array) -> jax.Array:
        inputs, outputs = x.shape[-1], self._size
        sigma = hk.initializers.Constant(self._settings.sigma_zero / math.sqrt(inputs))
        w_init, b_init = _initializers(self._settings, inputs, self._gain)
        w = hk.get_parameter("w", (inputs, outputs), init=w_init)
        b = hk.get_parameter("b", (outputs,), init=b_init)
        w_sigma = hk.get_parameter("w_sigma", (inputs, outputs), init=sigma)
        b_sigma = hk.get_parameter("b_sigma", (outputs,), init=sigma)
        key = hk.maybe_next_rng_key()
        if key is None:
            return x @ w + b
        if self._settings.noise == "factorised":
            noise = jax.random.normal(key, (inputs + outputs,))
            noise = jnp.sign(noise) * jnp.sqrt(jnp.abs(noise))
            w_noise, b_noise = jnp.outer(noise[:inputs], noise[inputs:]), noise[inputs:]
        else:
            noise = jax.random.normal(key, (inputs + 1, outputs))
            w_noise, b_noise = noise[:-1], noise[-1]
        return x @ (w + w_sigma * w_noise) + (b + b_sigma * b_noise)


def linear(
    x: jax.Array, size: int, settings: NetworkSettings, name: str, noisy: bool, gain: float = 1.0
) -> jax.Array:
    if noisy:
        return NoisyLinear(size, settings, name, gain)(x)
    w_init, b_init = _initializers(settings, x.shape[-1], gain)
    return hk.Linear(size, w_init=w_init, b_init=b_init, name=name)(x)


def hidden_layer(
    x: jax.Array, size: int, settings: NetworkSettings, name: str, noisy: bool = False
) -> jax.Array:
    x = linear(x, size, settings, name, noisy, gain=math.sqrt(2))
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
