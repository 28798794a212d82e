"""C51 (Bellemare et al., 2017), on logits of shape [..., actions, atoms]."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from qfleet.losses.rlax_import import import_rlax


class CategoricalLoss(NamedTuple):
    loss: jax.Array  # The cross-entropy.
    kl: jax.Array  # Rainbow's priority: unlike the loss, it is 0 for a perfect prediction.
    target_probs: jax.Array


def expected_values(atoms: jax.Array, logits: jax.Array) -> jax.Array:
    return (jax.nn.softmax(logits) * atoms).sum(axis=-1)


def categorical_q_learning(
    atoms: jax.Array,
    q_logits_tm1: jax.Array,
    a_tm1: jax.Array,
    r_t: jax.Array,
    discount_t: jax.Array,
    q_logits_t: jax.Array,
    q_t_selector: jax.Array,
) -> CategoricalLoss:
    project = jnp.vectorize(import_rlax().categorical_l2_project, signature="(k),(k),(k)->(k)")
    probs_t = jax.nn.softmax(_of_action(q_logits_t, q_t_selector.argmax(axis=-1)))
    shifted_atoms = r_t[..., None] + discount_t[..., None] * atoms
    target = jax.lax.stop_gradient(project(shifted_atoms, probs_t, atoms))
    loss = -(target * jax.nn.log_softmax(_of_action(q_logits_tm1, a_tm1))).sum(axis=-1)
    return CategoricalLoss(loss, loss + jax.scipy.special.xlogy(target, target).sum(-1), target)


def _of_action(logits: jax.Array, action: jax.Array) -> jax.Array:
    # Not a gather, whose gradient is a scatter: that is slow on a CPU.
    chosen = action[..., None, None] == jnp.arange(logits.shape[-2])[:, None]
    return jnp.where(chosen, logits, 0).sum(axis=-2)
