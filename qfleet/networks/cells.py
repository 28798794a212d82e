"""Recurrent cells, unrolled over time. What needs no state is computed for all steps at once."""

from collections.abc import Callable
from typing import Any

import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np

_LONGEST_TIMESCALE = 200  # Steps. A new cell's units forget at every rate up to this.

# From a state and one step's projected input to the next state.
Step = Callable[[jax.Array, jax.Array], jax.Array]


class Cell(hk.Module):
    """Its state is `parts` vectors of `size`, joined. It begins as zeros."""

    parts = 2
    gates = 4

    def __init__(self, size: int) -> None:
        super().__init__(name="memory")
        self._size = size

    def __call__(self, x: jax.Array, first: jax.Array, state: jax.Array) -> tuple[Any, Any]:
        """Takes [time, batch, ...], and gives each step's output and the last state.

        The state is cleared before each step that is the `first` of an episode.
        """
        projected = hk.Linear(self.gates * self._size, b_init=self._biases, name="input")(x)
        step = self._make_step()

        def advance(state: jax.Array, inputs: Any) -> tuple[jax.Array, jax.Array]:
            state = step(jnp.where(inputs[1][:, None], 0, state), inputs[0])
            return state, self._output(state)

        if len(x) == 1:  # Acting, and ONNX, need no loop.
            state, output = advance(state, (projected[0], first[0]))
            return output[None], state
        return jax.lax.scan(advance, state, (projected, first))[::-1]

    def _make_step(self) -> Step:
        raise NotImplementedError

    def _biases(self, shape: Any, dtype: Any) -> jax.Array:
        return jnp.zeros(shape, dtype)

    def _output(self, state: jax.Array) -> jax.Array:
        return state[:, : self._size]

    def _weights(self) -> jax.Array:
        shape = (self._size, self.gates * self._size)
        return hk.get_parameter("w", shape, init=hk.initializers.Orthogonal())

    def _timescales(self) -> np.ndarray:
        return np.geomspace(1.5, _LONGEST_TIMESCALE, self._size, dtype=np.float32)


class LSTM(Cell):
    def _biases(self, shape: Any, dtype: Any) -> jax.Array:
        """The gates begin at their unit's timescale (Tallec and Ollivier, 2018)."""
        keep = np.log(self._timescales() - 1)
        return jnp.concatenate([-keep, 0 * keep, keep, 0 * keep])

    def _make_step(self) -> Step:
        w = self._weights()

        def step(state: jax.Array, x: jax.Array) -> jax.Array:
            hidden, cell = jnp.split(state, 2, axis=-1)
            write, new, keep, read = jnp.split(x + hidden @ w, 4, axis=-1)
            cell = jax.nn.sigmoid(keep) * cell + jax.nn.sigmoid(write) * jnp.tanh(new)
            return jnp.concatenate([jax.nn.sigmoid(read) * jnp.tanh(cell), cell], axis=-1)

        return step


class GRU(Cell):
    parts = 1
    gates = 3

    def _biases(self, shape: Any, dtype: Any) -> jax.Array:
        keep = np.log(self._timescales() - 1)
        return jnp.concatenate([0 * keep, keep, 0 * keep])

    def _make_step(self) -> Step:
        w = self._weights()

        def step(state: jax.Array, x: jax.Array) -> jax.Array:
            given, recurrent = jnp.split(x, 3, axis=-1), jnp.split(state @ w, 3, axis=-1)
            reset, keep = (jax.nn.sigmoid(given[i] + recurrent[i]) for i in (0, 1))
            return keep * state + (1 - keep) * jnp.tanh(given[2] + reset * recurrent[2])

        return step


class LRU(Cell):
    """Each unit is a complex number that decays and turns (Orvieto et al., 2023)."""

    gates = 2

    def _make_step(self) -> Step:
        rates = hk.initializers.Constant(-np.log(self._timescales()))
        turns = hk.initializers.RandomUniform(0, np.pi)
        radius = jnp.exp(-jnp.exp(hk.get_parameter("log_rate", [self._size], init=rates)))
        angle = hk.get_parameter("angle", [self._size], init=turns) * (1 - radius)
        cos, sin = radius * jnp.cos(angle), radius * jnp.sin(angle)
        gain = jnp.tile(jnp.sqrt(1 - radius**2 + 1e-6), 2)  # Keeps slow units from growing large.

        def step(state: jax.Array, x: jax.Array) -> jax.Array:
            real, imaginary = jnp.split(state, 2, axis=-1)
            turned = [real * cos - imaginary * sin, real * sin + imaginary * cos]
            return jnp.concatenate(turned, axis=-1) + gain * x

        return step

    def _output(self, state: jax.Array) -> jax.Array:
        return state


CELLS: dict[str, type[Cell]] = {"lstm": LSTM, "gru": GRU, "lru": LRU}
