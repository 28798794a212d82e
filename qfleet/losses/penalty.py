"""Turns a TD error into a loss."""

from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp

from qfleet.errors import unknown_name
from qfleet.losses.rlax_import import import_rlax

Penalty = Literal["half_squared", "squared", "huber"]


class TD(NamedTuple):
    loss: jax.Array
    td_error: jax.Array  # Target minus prediction.


def penalised(error: jax.Array, td_loss: Penalty, huber_delta: float) -> TD:
    if td_loss == "huber":
        # The same function, but RLax's gradient adds delta in and out, drowning a small error.
        near_error = jnp.minimum(huber_delta, 2 * jnp.abs(jax.lax.stop_gradient(error)))
        return TD(import_rlax().huber_loss(error, near_error), error)
    if td_loss in ("half_squared", "squared"):
        return TD(error**2 * (1 if td_loss == "squared" else 0.5), error)
    raise unknown_name("td_loss", str(td_loss), ["half_squared", "squared", "huber"])
