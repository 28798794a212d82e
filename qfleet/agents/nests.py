"""An agent's state and extras are nests to it, and vectors of float32 everywhere else."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from qfleet.errors import InputError


def as_vectors(nest: Any) -> Any:
    """From arrays of shape [batch, ...] to one of [batch, size]."""
    leaves = jax.tree.leaves(nest)
    if any(not np.shape(x) or str(x.dtype).startswith(("key", "uint32")) for x in leaves):
        raise InputError(
            "State and extras must be arrays with the batch axis first, and no random keys."
        )
    parts = [x.reshape(len(x), -1).astype(jnp.float32) for x in leaves]
    return jnp.hstack(parts) if parts else None


def from_vectors(vectors: Any, like: Any) -> Any:
    """Undoes `as_vectors`, under any leading axes. `like` is the nest for a batch of one."""
    leaves, structure = jax.tree.flatten(like)
    parts = jnp.split(vectors, np.cumsum([x.size for x in leaves])[:-1], axis=-1)
    shapes = [(*vectors.shape[:-1], *x.shape[1:]) for x in leaves]
    nest = jax.tree.unflatten(structure, map(jnp.reshape, parts, shapes))
    return jax.tree.map(lambda x, wanted: x.astype(wanted.dtype), nest, like)
