"""Heads that regress one value per action, and HL-Gauss, which can replace their loss."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from qfleet import losses
from qfleet.agents.base import Apply
from qfleet.agents.head import Head
from qfleet.learners.update import LossOutput
from qfleet.losses.axes import of_action
from qfleet.losses.histogram import histogram_means
from qfleet.losses.rescaling import rescaled
from qfleet.replay.items import Transitions

_SPARE_BINS = 2  # Beyond each end. A Gaussian that is cut off there would have another mean.
FEWEST_BINS = 2 * _SPARE_BINS + 1


class ScalarHead(Head):
    rescales = True

    def td(self, online: Apply, target: Apply, batch: Transitions) -> LossOutput:
        """As `loss`, with the signed TD error in place of the priority."""
        raise NotImplementedError

    def loss(self, online: Apply, target: Apply, batch: Transitions) -> LossOutput:
        loss, error, metrics = self.td(online, target, batch)
        return LossOutput(loss, jnp.abs(error), metrics)


class HistogramHead(Head):
    """Gives a scalar head the means of histograms as its outputs, and keeps its targets."""

    def __init__(self, scalar: ScalarHead) -> None:
        super().__init__(settings := scalar.settings, scalar._actions)
        self._scalar = scalar
        ends = rescaled(np.array([settings.v_min, settings.v_max]), self._rescale_eps)
        self._low, self._high = ends.tolist()
        width = (self._high - self._low) / (settings.num_atoms - 2 * _SPARE_BINS)
        middle, half = (self._low + self._high) / 2, width * settings.num_atoms / 2
        self._edges = {"v_min": middle - half, "v_max": middle + half}

    def network(self, features: jax.Array) -> jax.Array:
        return self.layers(features, self.settings.num_atoms)

    def values(self, outputs: jax.Array) -> jax.Array:
        return self._scalar.values(self._means(outputs))

    def scores(self, outputs: jax.Array, key: jax.Array | None) -> jax.Array | None:
        return self._scalar.scores(self._means(outputs), key)

    def steps(self) -> int:
        return self._scalar.steps()

    def loss(self, online: Apply, target: Apply, batch: Transitions) -> LossOutput:
        logits = online(batch.s_tm1)

        def online_means(s: Any) -> jax.Array:  # A second pass would have other noise.
            return self._means(logits if s is batch.s_tm1 else online(s))

        _, error, metrics = self._scalar.td(online_means, lambda s: self._means(target(s)), batch)
        wanted = of_action(self._means(logits), batch.a_tm1) + error
        held = wanted.clip(self._low, self._high)
        loss = losses.hl_gauss(logits, batch.a_tm1, held, **self._edges).loss
        is_cut = abs(wanted - held) > (self._high - self._low) / self.settings.num_atoms / 10
        return LossOutput(loss, abs(error + held - wanted), {**metrics, "edge_mass": is_cut})

    def _means(self, logits: jax.Array) -> jax.Array:
        return histogram_means(logits, **self._edges)
