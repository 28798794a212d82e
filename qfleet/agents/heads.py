"""What sets algorithms apart: how a network's outputs become values, and the loss on them."""

import dataclasses
from typing import Protocol

import jax
import jax.numpy as jnp
import numpy as np

from qfleet.learners.update import LossOutput, Transitions
from qfleet.losses.categorical import categorical_q_learning, expected_values
from qfleet.losses.scalar import double_q_error, huber


class Head(Protocol):
    """Outputs are [batch, actions, outputs]."""

    @property
    def outputs(self) -> int: ...

    @property
    def priority_unit(self) -> float:
        """The TD error that is worth a priority of 1."""

    def values(self, outputs: jax.Array) -> jax.Array: ...

    def loss(
        self, online_tm1: jax.Array, target_t: jax.Array, selector_t: jax.Array, batch: Transitions
    ) -> LossOutput:
        """`selector_t` holds the values that pick the next action, already masked."""


@dataclasses.dataclass(frozen=True)
class ScalarHead:
    """DQN: one value per action."""

    huber_delta: float
    outputs = 1
    priority_unit = 1.0

    def values(self, outputs: jax.Array) -> jax.Array:
        return outputs[..., 0]

    def loss(
        self, online_tm1: jax.Array, target_t: jax.Array, selector_t: jax.Array, batch: Transitions
    ) -> LossOutput:
        q_tm1, q_t = self.values(online_tm1), self.values(target_t)
        error = double_q_error(q_tm1, batch.a_tm1, batch.r_t, batch.discount_t, q_t, selector_t)
        return LossOutput(huber(error, self.huber_delta), jnp.abs(error), {})


@dataclasses.dataclass(frozen=True)
class CategoricalHead:
    """C51: for each action, logits over a fixed support of returns."""

    v_min: float
    v_max: float
    outputs: int

    @property
    def atoms(self) -> jax.Array:
        return jnp.asarray(np.linspace(self.v_min, self.v_max, self.outputs), jnp.float32)

    @property
    def priority_unit(self) -> float:
        return (self.v_max - self.v_min) / (self.outputs - 1)

    def values(self, outputs: jax.Array) -> jax.Array:
        return expected_values(self.atoms, outputs)

    def loss(
        self, online_tm1: jax.Array, target_t: jax.Array, selector_t: jax.Array, batch: Transitions
    ) -> LossOutput:
        loss, kl, target = categorical_q_learning(
            self.atoms, online_tm1, batch.a_tm1, batch.r_t, batch.discount_t, target_t, selector_t
        )
        # Mass at an edge does harm only if the step would have carried it further out.
        low, high = (batch.r_t + batch.discount_t * edge for edge in (self.v_min, self.v_max))
        margin = 1e-3 * self.priority_unit
        clipped_mass = target[:, 0] * (low < self.v_min - margin)
        clipped_mass += target[:, -1] * (high > self.v_max + margin)
        return LossOutput(loss, kl, {"edge_mass": clipped_mass})
