"""Picking and lining up axes."""

import jax
import jax.numpy as jnp


def of_action(values: jax.Array, action: jax.Array) -> jax.Array:
    """Picks along the axis of `values` that follows the action's own."""
    axis = jnp.ndim(action)
    # Not a gather, whose gradient is a scatter: that is slow on a CPU.
    chosen = jnp.expand_dims(action, -1) == jnp.arange(values.shape[axis])
    return jnp.where(spread(chosen, values), values, 0).sum(axis=axis)


def spread(shared: jax.Array, over: jax.Array) -> jax.Array:
    """Gives `shared` trailing axes, as for one reward and several agents."""
    return jnp.reshape(shared, jnp.shape(shared) + (1,) * (jnp.ndim(over) - jnp.ndim(shared)))
