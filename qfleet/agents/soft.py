"""Heads that are paid for entropy, and act by sampling."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import haiku as hk
import jax
import jax.numpy as jnp
import optax

from qfleet import losses
from qfleet.agents.base import Apply, Head
from qfleet.agents.scalar import ScalarHead
from qfleet.learners.update import LossOutput
from qfleet.losses.scaling import unscaled
from qfleet.losses.td import soft_expectation
from qfleet.replay.items import Transitions


class SoftQ(ScalarHead):
    """Soft Q-learning (Haarnoja et al., 2017): soft values, and acting by their softmax."""

    def scores(self, outputs: jax.Array, key: jax.Array | None) -> jax.Array:
        return _sampled(self.values(outputs) / self.settings.temperature, key)

    def td(
        self, online: Apply[jax.Array], target: Apply[jax.Array], batch: Transitions
    ) -> LossOutput:
        q_tm1, q_t = online(batch.s_tm1), self.masked(target(batch.s_t), batch.s_t)
        loss, error, v_t = losses.soft_q_learning(
            q_tm1,
            batch.a_tm1,
            batch.r_t,
            batch.discount_t,
            q_t,
            temperature=self.settings.temperature,
            **self.td_options,
        )
        return LossOutput(loss, error, {"value": v_t})


class CriticsAndPolicy(NamedTuple):
    """SAC's outputs: two critics, the policy and the temperature."""

    q1: jax.Array
    q2: jax.Array
    logits: jax.Array
    log_temperature: jax.Array


class ActorCritic(Head[CriticsAndPolicy]):
    """Discrete SAC (Christodoulou, 2019).

    The critics and the policy share the torso, which only the critics train.
    """

    rescales = True

    def network(self, features: jax.Array) -> CriticsAndPolicy:
        q1, q2 = (self.layers(features, 1, prefix)[..., 0] for prefix in ("q1_", "q2_"))
        logits = self.layers(jax.lax.stop_gradient(features), 1, "policy_")[..., 0]
        start = hk.initializers.Constant(math.log(self.settings.temperature))
        log_temperature = hk.Bias(bias_dims=(), b_init=start, name="temperature")
        return CriticsAndPolicy(
            q1, q2, logits, log_temperature(jnp.zeros((len(features), 1)))[:, 0]
        )

    def values(self, outputs: CriticsAndPolicy) -> jax.Array:
        return unscaled(jnp.minimum(outputs.q1, outputs.q2), self._rescale_eps)

    def scores(self, outputs: CriticsAndPolicy, key: jax.Array | None) -> jax.Array:
        return _sampled(outputs.logits, key)

    def optimizers(self) -> Mapping[str, optax.GradientTransformation]:
        return {"temperature": optax.adam(self.settings.temperature_learning_rate)}

    def loss(
        self, online: Apply[CriticsAndPolicy], target: Apply[CriticsAndPolicy], batch: Transitions
    ) -> LossOutput:
        now, after = online(batch.s_tm1), target(batch.s_t)
        temperature = jax.lax.stop_gradient(jnp.exp(now.log_temperature[0]))
        logits_t = self.masked(online(batch.s_t).logits, batch.s_t)
        first, second = (
            losses.discrete_sac(
                q_tm1,
                batch.a_tm1,
                batch.r_t,
                batch.discount_t,
                after.q1,
                after.q2,
                logits_t,
                temperature=temperature,
                **self.td_options,
            )
            for q_tm1 in (now.q1, now.q2)
        )
        logits = self.masked(now.logits, batch.s_tm1)
        gain = soft_expectation(logits, jax.lax.stop_gradient(self.values(now)), temperature)
        entropy = jax.lax.stop_gradient(soft_expectation(logits, 0, 1))
        wanted = self.settings.target_entropy * jnp.log((logits > -jnp.inf).sum(axis=-1))
        steering = now.log_temperature * (entropy - wanted) - gain
        steering -= jax.lax.stop_gradient(steering)  # So that the metric is the critics' loss.
        priority = (jnp.abs(first.td_error) + jnp.abs(second.td_error)) / 2
        metrics = {"value": first.v_t, "entropy": entropy, "temperature": temperature}
        return LossOutput(first.loss + second.loss + steering, priority, metrics)


def _sampled(logits: jax.Array, key: jax.Array | None) -> jax.Array:
    """Scores whose best is a draw from the softmax of the logits, also after a mask."""
    return logits if key is None else logits + jax.random.gumbel(key, logits.shape)
