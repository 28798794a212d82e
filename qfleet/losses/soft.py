"""Entropy-regularised losses. Minus infinity, in a target value or a logit, rules an action out.

The options are those of `q_v_learning`.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from qfleet.losses.axes import of_action, spread
from qfleet.losses.rescaling import unscaled
from qfleet.losses.scalar import q_v_learning


class SoftTD(NamedTuple):
    loss: jax.Array
    td_error: jax.Array
    v_t: jax.Array


class Munchausen(NamedTuple):
    loss: jax.Array
    td_error: jax.Array
    bonus: jax.Array  # As it was added to the reward.
    action_gap: jax.Array  # This and the next are means over the batch.
    clipfrac: jax.Array


def soft_q_learning(
    q_tm1: jax.Array,
    a_tm1: jax.Array,
    r_t: jax.Array,
    discount_t: jax.Array,
    q_t: jax.Array,
    *,
    temperature: Any,
    **options: Any,
) -> SoftTD:
    """Bootstraps from the soft maximum (Haarnoja et al., 2017)."""
    q_t = unscaled(q_t, options.get("rescale_eps"))
    v_t = temperature * jax.nn.logsumexp(q_t / temperature, axis=-1)
    return SoftTD(*q_v_learning(q_tm1, a_tm1, r_t, discount_t, v_t, **options), v_t)


def discrete_sac(
    q_tm1: jax.Array,
    a_tm1: jax.Array,
    r_t: jax.Array,
    discount_t: jax.Array,
    q1_t: jax.Array,
    q2_t: jax.Array,
    policy_logits_t: jax.Array,
    *,
    temperature: Any,
    **options: Any,
) -> SoftTD:
    """One critic's loss in soft actor-critic (Christodoulou, 2019)."""
    q_t = unscaled(jnp.minimum(q1_t, q2_t), options.get("rescale_eps"))
    v_t = soft_expectation(policy_logits_t, q_t, temperature)
    return SoftTD(*q_v_learning(q_tm1, a_tm1, r_t, discount_t, v_t, **options), v_t)


def munchausen(
    q_tm1: jax.Array,
    a_tm1: jax.Array,
    r_t: jax.Array,
    discount_t: jax.Array,
    q_tm1_target: jax.Array,
    q_t: jax.Array,
    *,
    temperature: float = 0.03,
    alpha: float = 0.9,
    clip_min: float = -1.0,
    **options: Any,
) -> Munchausen:
    """Soft Q-learning that adds the log-policy to the reward (Vieillard et al., 2020)."""
    earlier = unscaled(q_tm1_target, options.get("rescale_eps"))
    log_policy = temperature * of_action(jax.nn.log_softmax(earlier / temperature), a_tm1)
    bonus = alpha * jnp.clip(log_policy, clip_min, 0)
    reward = spread(r_t, bonus) + bonus
    soft = soft_q_learning(
        q_tm1, a_tm1, reward, discount_t, q_t, temperature=temperature, **options
    )
    clipfrac = jnp.mean(log_policy < clip_min, dtype=bonus.dtype)
    return Munchausen(soft.loss, soft.td_error, bonus, _action_gap(earlier).mean(), clipfrac)


def soft_expectation(logits: jax.Array, values: Any, temperature: Any) -> jax.Array:
    """The policy's expected value, plus its entropy times the temperature."""
    log_policy = jax.nn.log_softmax(logits)
    gains = jnp.where(logits == -jnp.inf, 0, values - temperature * log_policy)
    return (jnp.exp(log_policy) * gains).sum(axis=-1)


def _action_gap(values: jax.Array) -> jax.Array:
    is_best = jnp.arange(values.shape[-1]) == values.argmax(axis=-1, keepdims=True)
    second = jnp.where(is_best, -jnp.inf, values).max(axis=-1)
    return jnp.where(second == -jnp.inf, 0, values.max(axis=-1) - second)
