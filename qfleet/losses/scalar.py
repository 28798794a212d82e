"""Losses on action values of shape [..., actions]."""

import jax
import jax.numpy as jnp

from qfleet.losses.rlax_import import import_rlax


def double_q_error(
    q_tm1: jax.Array,
    a_tm1: jax.Array,
    r_t: jax.Array,
    discount_t: jax.Array,
    q_t_value: jax.Array,
    q_t_selector: jax.Array,
) -> jax.Array:
    """Target minus prediction (van Hasselt et al., 2016).

    With `q_t_value` as its own selector this is plain Q-learning (Mnih et al., 2015).
    """
    per_item = jnp.vectorize(import_rlax().double_q_learning, signature="(a),(),(),(),(a),(a)->()")
    return per_item(q_tm1, a_tm1, r_t, discount_t, q_t_value, q_t_selector)


def huber(error: jax.Array, delta: float) -> jax.Array:
    """Half the square within `delta` of zero, and linear beyond."""
    # The same function, but RLax's gradient adds and subtracts delta, which drowns a small error.
    delta_near_error = jnp.minimum(delta, 2 * jnp.abs(jax.lax.stop_gradient(error)))
    return import_rlax().huber_loss(error, delta_near_error)
