"""Heads that learn from a log."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from qfleet import losses
from qfleet.agents.base import Apply
from qfleet.agents.head import Head
from qfleet.agents.quantile import EvenQuantiles
from qfleet.learners.update import LossOutput
from qfleet.networks.heads import trunk
from qfleet.networks.layers import Dense
from qfleet.replay.items import Transitions


class Conservative(Head):
    """CQL (Kumar et al., 2020)."""

    rescales = True

    def loss(self, online: Apply, target: Apply, batch: Transitions) -> LossOutput:
        q_tm1 = online(batch.s_tm1)
        q_t, selector = self.bootstrap(online, target, batch.s_t)
        loss, error = losses.double_q_learning(
            q_tm1, batch.a_tm1, batch.r_t, batch.discount_t, q_t, selector, **self.td_options
        )
        gap = losses.cloning(self.masked(q_tm1, batch.s_tm1), batch.a_tm1)
        metrics = {"value": selector.max(axis=-1), "cql_penalty": gap}
        return LossOutput(loss + self.settings.cql_weight * gap, jnp.abs(error), metrics)


class ConservativeQuantiles(EvenQuantiles):
    def loss(self, online: Apply, target: Apply, batch: Transitions) -> LossOutput:
        dist_tm1, settings = online(batch.s_tm1), self.settings
        loss, priority, metrics = super().loss(
            lambda s: dist_tm1 if s is batch.s_tm1 else online(s), target, batch
        )
        gap = losses.cloning(self.masked(self.values(dist_tm1), batch.s_tm1), batch.a_tm1)
        # The quantile loss is a sum, in which each quantile has about half a scalar's weight.
        weight = settings.cql_weight * settings.num_quantiles / 2
        return LossOutput(loss + weight * gap, priority, {**metrics, "cql_penalty": gap})


class Constrained(NamedTuple):
    q: jax.Array
    logits: jax.Array  # Of the logger's actions.


class BatchConstrained(Head):
    """Discrete BCQ (Fujimoto et al., 2019)."""

    rescales = True

    def network(self, features: jax.Array) -> Constrained:
        x = trunk(features, self.settings, "cloning_", whole=True)
        logits = Dense(self._actions.count, self.settings, "cloning_logits")(x, None)
        return Constrained(super().network(features), logits)

    def values(self, outputs: Constrained) -> jax.Array:
        return super().values(outputs.q)

    def _scores_at(self, outputs: Constrained, observation: Any, key: Any) -> jax.Array:
        logits = self.masked(outputs.logits, observation)
        scores = losses.bcq_selector(outputs.q, logits, self.settings.bcq_threshold)
        # Finite, or an actor could not explore them.
        return jnp.maximum(scores, outputs.q.min(axis=-1, keepdims=True) - 1)

    def loss(self, online: Apply, target: Apply, batch: Transitions) -> LossOutput:
        q_tm1, logits = online(batch.s_tm1)
        after = target(batch.s_t)
        selecting = online(batch.s_t) if self.settings.double else after
        selector = self.masked(self._scores_at(selecting, batch.s_t, None), batch.s_t)
        loss, error = losses.double_q_learning(
            q_tm1, batch.a_tm1, batch.r_t, batch.discount_t, after.q, selector, **self.td_options
        )
        cloning = losses.cloning(self.masked(logits, batch.s_tm1), batch.a_tm1)
        metrics = {"value": super().values(selector.max(axis=-1)), "cloning_loss": cloning}
        return LossOutput(loss + cloning, jnp.abs(error), metrics)


class Cloning(Head):
    """Its values only rank the actions: they are logits, and no returns."""

    def loss(self, online: Apply, target: Apply, batch: Transitions) -> LossOutput:
        logits = self.masked(online(batch.s_tm1), batch.s_tm1)
        loss = losses.cloning(logits, batch.a_tm1)
        return LossOutput(loss, loss, {"agreement": logits.argmax(axis=-1) == batch.a_tm1})
