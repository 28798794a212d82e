"""Quantile regression, on quantiles of shape [..., actions, quantiles]."""

import functools

import jax
import jax.numpy as jnp

from qfleet.losses.axes import of_action, spread
from qfleet.losses.rlax_import import import_rlax


def quantile_q_learning(
    dist_q_tm1: jax.Array,
    a_tm1: jax.Array,
    r_t: jax.Array,
    discount_t: jax.Array,
    dist_q_t: jax.Array,
    q_t_selector: jax.Array | None = None,
    *,
    kappa: float = 1.0,
    divide_by_kappa: bool = False,
) -> jax.Array:
    """QR-DQN's loss, at evenly spaced levels (Dabney et al., 2018a)."""
    arrays = (dist_q_tm1, a_tm1, r_t, discount_t, dist_q_t, even_levels(dist_q_tm1.shape[-1]))
    return iqn(*arrays, q_t_selector, kappa=kappa, divide_by_kappa=divide_by_kappa)


def iqn(
    dist_q_tm1: jax.Array,
    a_tm1: jax.Array,
    r_t: jax.Array,
    discount_t: jax.Array,
    dist_q_t: jax.Array,
    tau_tm1: jax.Array,
    q_t_selector: jax.Array | None = None,
    *,
    kappa: float = 1.0,
    divide_by_kappa: bool = True,
) -> jax.Array:
    """The loss at any levels `tau_tm1` (Dabney et al., 2018b). `kappa` must be a plain number.

    It is summed over the online quantiles and averaged over the target's.
    """
    selector = dist_q_t.mean(axis=-1) if q_t_selector is None else q_t_selector
    dist_t = of_action(dist_q_t, selector.argmax(axis=-1))
    target = spread(r_t, dist_t) + spread(discount_t, dist_t) * dist_t
    levels = jnp.asarray(tau_tm1, dist_q_tm1.dtype)  # RLax would take a weak type to float32.
    regress = functools.partial(import_rlax().quantile_regression_loss, huber_param=kappa)
    loss = jnp.vectorize(regress, signature="(n),(n),(m)->()")(
        of_action(dist_q_tm1, a_tm1), *jax.lax.stop_gradient((levels, target))
    )
    return loss / kappa if divide_by_kappa and kappa else loss


def fqf(
    dist_q_tm1: jax.Array,
    a_tm1: jax.Array,
    r_t: jax.Array,
    discount_t: jax.Array,
    dist_q_t: jax.Array,
    tau_tm1: jax.Array,
    tau_t: jax.Array,
    dist_q_t_selector: jax.Array,
    *,
    kappa: float = 1.0,
    divide_by_kappa: bool = True,
) -> jax.Array:
    """FQF's quantile loss (Yang et al., 2019). Here each `tau` holds the edges of N bins.

    `dist_q_tm1` and `dist_q_t` are at the midpoints of `tau_tm1`, the selector at those of `tau_t`.
    """
    arrays = (dist_q_tm1, a_tm1, r_t, discount_t, dist_q_t, midpoints(tau_tm1))
    selector = binned_mean(tau_t, dist_q_t_selector)
    return iqn(*arrays, selector, kappa=kappa, divide_by_kappa=divide_by_kappa)


def fqf_fraction(
    tau_tm1: jax.Array, a_tm1: jax.Array, dist_q_tm1: jax.Array, dist_q_at_tau: jax.Array
) -> jax.Array:
    """Its gradient moves the inner edges down the 1-Wasserstein error. Its value means nothing."""
    middles, at_edges = of_action(dist_q_tm1, a_tm1), of_action(dist_q_at_tau, a_tm1)
    slopes = jax.lax.stop_gradient(2 * at_edges - middles[..., :-1] - middles[..., 1:])
    return (slopes * tau_tm1[..., 1:-1]).sum(axis=-1)


def even_levels(count: int) -> jax.Array:
    return (jnp.arange(count) + 0.5) / count


def midpoints(edges: jax.Array) -> jax.Array:
    return (edges[..., :-1] + edges[..., 1:]) / 2


def binned_mean(edges: jax.Array, quantiles: jax.Array) -> jax.Array:
    return (jnp.diff(edges)[..., None, :] * quantiles).sum(axis=-1)
