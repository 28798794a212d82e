"""Heads that learn from a log."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from qfleet import losses
from qfleet.agents.base import Apply, Head
from qfleet.agents.quantile import EvenQuantiles
from qfleet.learners.update import LossOutput
from qfleet.losses.scaling import unscaled
from qfleet.networks.dense import Dense, trunk
from qfleet.networks.network import Frames
from qfleet.replay.items import Transitions


class Conservative(Head[jax.Array]):
    """CQL (Kumar et al., 2020): DQN that lowers the values of actions that were seldom logged."""

    rescales = True

    def loss(
        self, online: Apply[jax.Array], target: Apply[jax.Array], batch: Transitions
    ) -> LossOutput:
        q_tm1 = online(batch.s_tm1)
        q_t, selector = self.bootstrap(online, target, batch.s_t)
        loss, error = losses.double_q_learning(
            q_tm1, batch.a_tm1, batch.r_t, batch.discount_t, q_t, selector, **self.td_options
        )
        gap = losses.cloning(self.masked(q_tm1, batch.s_tm1), batch.a_tm1)
        metrics = {"value": selector.max(axis=-1), "cql_penalty": gap}
        return LossOutput(loss + self.settings.cql_weight * gap, jnp.abs(error), metrics)


class ConservativeQuantiles(EvenQuantiles):
    """CQL on the means of QR-DQN's quantiles."""

    def loss(
        self, online: Apply[jax.Array], target: Apply[jax.Array], batch: Transitions
    ) -> LossOutput:
        dist_tm1, settings = online(batch.s_tm1), self.settings

        def online_once(s: Frames, /, **options: object) -> jax.Array:
            return dist_tm1 if s is batch.s_tm1 else online(s)

        loss, priority, metrics = super().loss(online_once, target, batch)
        gap = losses.cloning(self.masked(self.values(dist_tm1), batch.s_tm1), batch.a_tm1)
        # The quantile loss is a sum, in which each quantile has about half a scalar's weight.
        weight = settings.cql_weight * settings.num_quantiles / 2
        return LossOutput(loss + weight * gap, priority, {**metrics, "cql_penalty": gap})


class Constrained(NamedTuple):
    """BCQ's outputs: the values, and a clone of the logger."""

    q: jax.Array
    logits: jax.Array  # Of the logger's actions.


class BatchConstrained(Head[Constrained]):
    """Discrete BCQ (Fujimoto et al., 2019): DQN among the actions that were often logged."""

    rescales = True
    auxiliary_modules = ("cloning_",)

    def network(self, features: jax.Array) -> Constrained:
        x = trunk(features, self.settings, "cloning_", whole=True)
        logits = Dense(self.action_spec.count, self.settings, "cloning_logits")(x, None)
        return Constrained(self.layers(features, 1)[..., 0], logits)

    def values(self, outputs: Constrained) -> jax.Array:
        return unscaled(outputs.q, self._rescale_eps)

    def scores_at(
        self, outputs: Constrained, observation: Frames, key: jax.Array | None
    ) -> jax.Array:
        logits = self.masked(outputs.logits, observation)
        scores = losses.bcq_selector(outputs.q, logits, self.settings.bcq_threshold)
        # The other actions get a finite score, so that an actor can still explore them.
        return jnp.maximum(scores, outputs.q.min(axis=-1, keepdims=True) - 1)

    def loss(
        self, online: Apply[Constrained], target: Apply[Constrained], batch: Transitions
    ) -> LossOutput:
        q_tm1, logits = online(batch.s_tm1)
        after = target(batch.s_t)
        selecting = online(batch.s_t) if self.settings.double else after
        selector = self.masked(self.scores_at(selecting, batch.s_t, None), batch.s_t)
        loss, error = losses.double_q_learning(
            q_tm1, batch.a_tm1, batch.r_t, batch.discount_t, after.q, selector, **self.td_options
        )
        cloning = losses.cloning(self.masked(logits, batch.s_tm1), batch.a_tm1)
        value = unscaled(selector.max(axis=-1), self._rescale_eps)
        metrics = {"value": value, "cloning_loss": cloning}
        return LossOutput(loss + cloning, jnp.abs(error), metrics)


class Cloning(Head[jax.Array]):
    """Behaviour cloning. Its values only rank the actions: they are logits, and no returns."""

    def loss(
        self, online: Apply[jax.Array], target: Apply[jax.Array], batch: Transitions
    ) -> LossOutput:
        logits = self.masked(online(batch.s_tm1), batch.s_tm1)
        loss = losses.cloning(logits, batch.a_tm1)
        return LossOutput(loss, loss, {"agreement": logits.argmax(axis=-1) == batch.a_tm1})
