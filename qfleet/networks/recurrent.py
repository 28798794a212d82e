"""Recurrent cells, unrolled over time. What needs no state is computed for all steps at once."""

from collections.abc import Callable
from typing import Any, ClassVar

import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np

_LONGEST_TIMESCALE = 200  # Steps. A new cell's units forget at every rate up to this.

_Parts = list[jax.Array]
_Step = Callable[[_Parts, Any], _Parts]  # From a state and one step's inputs to the next state.


class Cell(hk.Module):
    """The base of the recurrent cells.

    A cell's state is `parts` vectors of `size`, joined. The first `shown` of them are its output.
    """

    parts: ClassVar[int]
    shown: ClassVar[int] = 1
    # For each gate, the sign of a bias that sets its unit's timescale (Tallec and Ollivier, 2018).
    gates: ClassVar[tuple[int, ...]]

    def __init__(self, size: int) -> None:
        super().__init__(name="memory")
        self._size = size
        self._timescales = np.geomspace(1.5, _LONGEST_TIMESCALE, size, dtype=np.float32)

    def __call__(
        self, x: jax.Array, first: jax.Array, state: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        """Takes [time, batch, ...], and gives each step's output and the last state.

        The state is cleared before each step that is the `first` of an episode.
        """
        biases = np.outer(self.gates, np.log(self._timescales - 1)).ravel()
        linear = hk.Linear(len(biases), b_init=hk.initializers.Constant(biases), name="input")
        inputs, step = self._prepare(linear(x))

        def advance(state: _Parts, given: Any) -> tuple[_Parts, _Parts]:
            step_inputs, is_first = given
            state = step([jnp.where(is_first, 0, part) for part in state], step_inputs)
            return state, state[: self.shown]

        given, parts = (inputs, first[..., None]), list(jnp.split(state, self.parts, axis=-1))
        if len(x) == 1:  # Acting, and ONNX, need no loop.
            parts, outputs = advance(parts, jax.tree.map(lambda x: x[0], given))
            outputs = [output[None] for output in outputs]
        else:
            parts, outputs = jax.lax.scan(advance, parts, given)
        return jnp.concatenate(outputs, axis=-1), jnp.concatenate(parts, axis=-1)

    def _prepare(self, projected: jax.Array) -> tuple[Any, _Step]:
        """Each step's inputs, and the function that takes one step."""
        raise NotImplementedError

    def _weights(self) -> jax.Array:
        shape = (self._size, len(self.gates) * self._size)
        return hk.get_parameter("w", shape, init=hk.initializers.Orthogonal())


class LSTM(Cell):
    """A long short-term memory, whose state is its output and its cell."""

    parts, gates = 2, (-1, 0, 1, 0)

    def _prepare(self, projected: jax.Array) -> tuple[Any, _Step]:
        w = self._weights()

        def step(state: _Parts, x: jax.Array) -> _Parts:
            write, new, keep, read = jnp.split(x + state[0] @ w, 4, axis=-1)
            cell = jax.nn.sigmoid(keep) * state[1] + jax.nn.sigmoid(write) * jnp.tanh(new)
            return [jax.nn.sigmoid(read) * jnp.tanh(cell), cell]

        return projected, step


class GRU(Cell):
    """A gated recurrent unit, with the reset gate after the product, as in cuDNN."""

    parts, gates = 1, (0, 1, 0)

    def _prepare(self, projected: jax.Array) -> tuple[Any, _Step]:
        w = self._weights()

        def step(state: _Parts, x: jax.Array) -> _Parts:
            given, recurrent = jnp.split(x, 3, axis=-1), jnp.split(state[0] @ w, 3, axis=-1)
            reset, keep = (jax.nn.sigmoid(given[i] + recurrent[i]) for i in (0, 1))
            return [keep * state[0] + (1 - keep) * jnp.tanh(given[2] + reset * recurrent[2])]

        return projected, step


class LRU(Cell):
    """A linear recurrence, so its loop over time holds no matrix product.

    Each unit is a complex number that turns and decays (Orvieto et al., 2023). The input sets the
    decay (De et al., 2024), which lets a unit ignore the steps between a cue and its use.
    """

    parts, shown, gates = 2, 2, (0, 0, 1)

    def _prepare(self, projected: jax.Array) -> tuple[Any, _Step]:
        real, imaginary, keep = jnp.split(projected, 3, axis=-1)
        turn = hk.get_parameter("turn", [self._size], init=hk.initializers.RandomUniform(0, np.pi))
        keep, angle = jax.nn.sigmoid(keep), turn / self._timescales
        gain = jnp.sqrt(1 + 1e-6 - keep**2)  # Keeps slow units from growing large.

        def step(state: _Parts, inputs: Any) -> _Parts:
            (a, b), (cos, sin, real, imaginary) = state, inputs
            return [a * cos - b * sin + real, a * sin + b * cos + imaginary]

        return (keep * jnp.cos(angle), keep * jnp.sin(angle), gain * real, gain * imaginary), step


CELLS: dict[str, type[Cell]] = {"lstm": LSTM, "gru": GRU, "lru": LRU}
