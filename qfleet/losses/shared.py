"""What all the losses share: picking and lining up axes, and RLax."""

import functools
import importlib
from typing import Any

import jax
import jax.numpy as jnp

from qfleet.system.lazy import deferring


def of_action(values: jax.Array, action: jax.Array) -> jax.Array:
    """Each action's entry, picked along the axis of `values` that follows the action's own."""
    axis = jnp.ndim(action)
    # Not a gather, whose gradient is a scatter: that is slow on a CPU.
    chosen = jnp.expand_dims(action, -1) == jnp.arange(values.shape[axis])
    return jnp.where(spread(chosen, values), values, 0).sum(axis=axis)


def spread(shared: jax.Array, over: jax.Array) -> jax.Array:
    """Gives `shared` trailing axes, as for one reward and several agents."""
    return jnp.reshape(shared, jnp.shape(shared) + (1,) * (jnp.ndim(over) - jnp.ndim(shared)))


@functools.cache
def import_rlax() -> Any:
    """Imports RLax without Distrax.

    RLax imports Distrax for functions that we never call. That takes seconds, and fails once Reverb
    has loaded its old TensorFlow.
    """
    with deferring("distrax"):
        return importlib.import_module("rlax")
