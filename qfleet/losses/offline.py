"""Keeps a policy near the actions in a log. A forbidden action's entry is minus infinity."""

import jax
import jax.numpy as jnp

from qfleet.losses.axes import of_action


def cloning(logits_tm1: jax.Array, a_tm1: jax.Array) -> jax.Array:
    """The cross-entropy of the logged action. On values, it is CQL's term (Kumar et al., 2020)."""
    return jax.nn.logsumexp(logits_tm1, axis=-1) - of_action(logits_tm1, a_tm1)


def bcq_selector(q_t: jax.Array, logits_t: jax.Array, threshold: float = 0.3) -> jax.Array:
    """The values of the actions that the logger takes at least `threshold` times as often as its
    likeliest, and minus infinity for the others (Fujimoto et al., 2019).
    """
    odds = jnp.exp(logits_t - logits_t.max(axis=-1, keepdims=True))
    return jnp.where((odds >= threshold) & (logits_t > -jnp.inf), q_t, -jnp.inf)
