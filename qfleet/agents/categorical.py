"""C51: for each action, logits over a support of returns."""

import jax
import jax.numpy as jnp
import numpy as np

from qfleet import losses
from qfleet.agents.base import Apply
from qfleet.agents.support import HeadWithSupport, Histograms
from qfleet.learners.update import LossOutput
from qfleet.losses.axes import of_action
from qfleet.losses.categorical import atoms_of, expected_values
from qfleet.replay.items import Transitions

_TAIL = 0.01  # The mass at each end of a target that the support need not widen for.


class Categorical(HeadWithSupport):
    def values(self, outputs: Histograms) -> jax.Array:
        return expected_values(outputs.logits, *self._ends(outputs))

    def first_priorities(self, targets: np.ndarray, values: np.ndarray) -> np.ndarray:
        settings = self.settings
        if self._follows_returns:  # An actor has no scale for errors, so it supposes a large one.
            return np.full_like(targets, np.log(settings.num_atoms))
        return np.abs(targets - values) / self._spacing(settings.v_min, settings.v_max)

    def loss(self, online: Apply, target: Apply, batch: Transitions) -> LossOutput:
        now = online(batch.s_tm1)
        after, selector = self.bootstrap(online, target, batch.s_t)
        (low, high), (low_t, high_t) = self._batch_ends(now), self._batch_ends(after)
        # The loss takes one support, so the reward and the discount map it to the target's.
        stretch = (high_t - low_t) / (high - low)
        r_t = batch.r_t + batch.discount_t * (low_t - stretch * low)
        loss, kl, probs = losses.categorical_q_learning(
            *(now.logits, batch.a_tm1, r_t, batch.discount_t * stretch, after.logits, selector),
            v_min=low,
            v_max=high,
        )
        # Mass at an edge does harm only if the step would have carried it further out.
        margin = 1e-3 * self._spacing(low, high)
        cut_below = probs[:, 0] * (batch.r_t + batch.discount_t * low_t < low - margin)
        cut_above = probs[:, -1] * (batch.r_t + batch.discount_t * high_t > high + margin)
        tails_t = _tails(of_action(after.logits, selector.argmax(axis=-1)), low_t, high_t)
        tails = batch.r_t + batch.discount_t * tails_t
        metrics = self._support_metrics(now, tails, cut_below, cut_above)
        return LossOutput(loss, kl, {"value": selector.max(axis=-1), **metrics})

    def _spacing(self, low: float, high: float) -> float:
        return (high - low) / (self.settings.num_atoms - 1)


def _tails(logits: jax.Array, low: float, high: float) -> jax.Array:
    """The atoms at which each distribution's two tails begin: [2, batch]."""
    below = jax.nn.softmax(logits).cumsum(axis=-1)
    places = jnp.stack([(below > level).argmax(axis=-1) for level in (_TAIL, 1 - _TAIL)])
    return atoms_of(logits, low, high)[places]
