"""Heads that regress one value per action, and HL-Gauss, which can replace their loss."""

from typing import Any

import jax
import jax.numpy as jnp

from qfleet import losses
from qfleet.agents.base import Apply
from qfleet.agents.head import Head
from qfleet.agents.support import HeadWithSupport, Histograms
from qfleet.learners.update import LossOutput
from qfleet.losses.axes import of_action
from qfleet.losses.histogram import histogram_means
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


class HistogramHead(HeadWithSupport):
    """Gives a scalar head the means of histograms as its outputs, and keeps its targets."""

    def __init__(self, scalar: ScalarHead) -> None:
        super().__init__(scalar.settings, scalar._actions)
        self._scalar = scalar

    def values(self, outputs: Histograms) -> jax.Array:
        return self._scalar.values(self._means(outputs))

    def scores(self, outputs: Histograms, key: jax.Array | None) -> jax.Array | None:
        return self._scalar.scores(self._means(outputs), key)

    def steps(self) -> int:
        return self._scalar.steps()

    def loss(self, online: Apply, target: Apply, batch: Transitions) -> LossOutput:
        now = online(batch.s_tm1)
        low, high = self._batch_ends(now)

        def online_means(s: Any) -> jax.Array:  # A second pass would have other noise.
            return self._means(now if s is batch.s_tm1 else online(s))

        def target_means(s: Any) -> jax.Array:
            means = self._means(after := target(s))
            # A mean among the spare bins would widen the support with no reward to show for it.
            return means.clip(*self._batch_ends(after)) if self._follows_returns else means

        _, error, metrics = self._scalar.td(online_means, target_means, batch)
        wanted = of_action(self._means(now), batch.a_tm1) + error
        held = wanted.clip(low, high)
        loss = losses.hl_gauss(now.logits, batch.a_tm1, held, **self._edges(low, high)).loss
        margin = (high - low) / self.settings.num_atoms / 10
        support = self._support_metrics(now, wanted, wanted < low - margin, wanted > high + margin)
        return LossOutput(loss, abs(error + held - wanted), {**metrics, **support})

    def _means(self, outputs: Histograms) -> jax.Array:
        return histogram_means(outputs.logits, **self._edges(*self._ends(outputs)))

    def _edges(self, low: Any, high: Any) -> dict[str, Any]:
        """Those of the outermost bins, as keywords."""
        bins = self.settings.num_atoms
        middle, half = (low + high) / 2, (high - low) / (bins - 2 * _SPARE_BINS) * bins / 2
        return {"v_min": middle - half, "v_max": middle + half}
