"""C51, on logits of shape [..., actions, atoms]."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from qfleet.losses.axes import of_action, spread
from qfleet.losses.rlax_import import import_rlax


class Categorical(NamedTuple):
    loss: jax.Array  # The cross-entropy.
    kl: jax.Array  # Rainbow's priority: unlike the loss, it is 0 for a perfect prediction.
    target_probs: jax.Array


def categorical_q_learning(
    q_logits_tm1: jax.Array,
    a_tm1: jax.Array,
    r_t: jax.Array,
    discount_t: jax.Array,
    q_logits_t: jax.Array,
    q_t_selector: jax.Array | None = None,
    *,
    v_min: float,
    v_max: float,
) -> Categorical:
    """The atoms are evenly spaced from `v_min` to `v_max` (Bellemare et al., 2017)."""
    atoms = atoms_of(q_logits_t, v_min, v_max)
    selector = expected_values(q_logits_t, v_min, v_max) if q_t_selector is None else q_t_selector
    probs_t = jax.nn.softmax(of_action(q_logits_t, selector.argmax(axis=-1)))
    shifted_atoms = spread(r_t, probs_t) + spread(discount_t, probs_t) * atoms
    project = jnp.vectorize(import_rlax().categorical_l2_project, signature="(k),(k),(k)->(k)")
    target = jax.lax.stop_gradient(project(shifted_atoms, probs_t, atoms))
    loss = -(target * jax.nn.log_softmax(of_action(q_logits_tm1, a_tm1))).sum(axis=-1)
    return Categorical(loss, loss + jax.scipy.special.xlogy(target, target).sum(-1), target)


def atoms_of(logits: jax.Array, v_min: float, v_max: float) -> jax.Array:
    return jnp.asarray(v_min + (v_max - v_min) * np.linspace(0, 1, logits.shape[-1]), logits.dtype)


def expected_values(logits: jax.Array, v_min: float, v_max: float) -> jax.Array:
    return (jax.nn.softmax(logits) * atoms_of(logits, v_min, v_max)).sum(axis=-1)
