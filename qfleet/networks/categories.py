"""A category as a network's input.

One input for each of 100,000 states would make every update a pass over millions of weights. So a
large category is folded: it is given by its remainders, each of them one-hot. The divisors share no
factor and their product is above any int32, so no two categories have the same code.
"""

import jax
import jax.numpy as jnp

from qfleet.envs.spec import MOST_ONE_HOT, Field

_DIVISORS = (251, 255, 256, 257)  # Stored weights depend on these.


def category_code(indices: jax.Array, size: int, field: Field) -> jax.Array:
    """Indices from 0 to `size`, along a new last axis."""
    if size <= MOST_ONE_HOT or not field.is_folded:
        return jax.nn.one_hot(indices, size)
    return jnp.concatenate([jax.nn.one_hot(indices % x, x) for x in _DIVISORS], axis=-1)
