"""C51: for each action, logits over a fixed support of returns."""

import jax
import numpy as np

from qfleet import losses
from qfleet.agents.base import Apply
from qfleet.agents.head import Head
from qfleet.learners.update import LossOutput
from qfleet.losses.categorical import expected_values
from qfleet.replay.items import Transitions


class Categorical(Head):
    def network(self, features: jax.Array) -> jax.Array:
        return self.layers(features, self.settings.num_atoms)

    def values(self, outputs: jax.Array) -> jax.Array:
        return expected_values(outputs, self.settings.v_min, self.settings.v_max)

    def first_priorities(self, targets: np.ndarray, values: np.ndarray) -> np.ndarray:
        return np.abs(targets - values) / self._spacing

    def loss(self, online: Apply, target: Apply, batch: Transitions) -> LossOutput:
        v_min, v_max = self.settings.v_min, self.settings.v_max
        logits_tm1 = online(batch.s_tm1)
        logits_t, selector = self.bootstrap(online, target, batch.s_t)
        loss, kl, probs = losses.categorical_q_learning(
            *(logits_tm1, batch.a_tm1, batch.r_t, batch.discount_t, logits_t, selector),
            v_min=v_min,
            v_max=v_max,
        )
        # Mass at an edge does harm only if the step would have carried it further out.
        low, high = (batch.r_t + batch.discount_t * edge for edge in (v_min, v_max))
        margin = 1e-3 * self._spacing
        clipped = probs[:, 0] * (low < v_min - margin) + probs[:, -1] * (high > v_max + margin)
        return LossOutput(loss, kl, {"value": selector.max(axis=-1), "edge_mass": clipped})

    @property
    def _spacing(self) -> float:
        return (self.settings.v_max - self.settings.v_min) / (self.settings.num_atoms - 1)
