"""Losses on a distribution of returns: C51, HL-Gauss and quantile regression.

Logits have the shape [..., actions, atoms], and quantiles [..., actions, quantiles].
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from qfleet.losses.shared import import_rlax, of_action, spread


class Categorical(NamedTuple):
    """C51's loss, and the projected distribution that it aimed at."""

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
    """C51's loss, on atoms evenly spaced from `v_min` to `v_max` (Bellemare et al., 2017)."""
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


class Histogram(NamedTuple):
    """HL-Gauss's loss, and the histogram that it aimed at."""

    loss: jax.Array  # The cross-entropy.
    target_probs: jax.Array


def hl_gauss(
    q_logits_tm1: jax.Array,
    a_tm1: jax.Array,
    target: jax.Array,
    *,
    v_min: float,
    v_max: float,
    sigma: float = 0.75,
) -> Histogram:
    """The cross-entropy to a Gaussian around the target (Farebrother et al., 2024).

    Equal bins reach from `v_min` to `v_max`, and `sigma` is in their widths.
    """
    logits, bins = of_action(q_logits_tm1, a_tm1), q_logits_tm1.shape[-1]
    # A target far outside would leave no mass in any bin.
    place = ((spread(target, logits) - v_min) * bins / (v_max - v_min)).clip(0, bins)
    below = jax.scipy.special.erf((np.arange(bins + 1) - place) / (sigma * 2**0.5))
    probs = jax.lax.stop_gradient(jnp.diff(below) / (below[..., -1:] - below[..., :1]))
    return Histogram(-(probs * jax.nn.log_softmax(logits)).sum(axis=-1), probs)


def histogram_means(logits: jax.Array, v_min: float, v_max: float) -> jax.Array:
    """The mean of each histogram, whose outermost bins end at `v_min` and `v_max`."""
    half_a_bin = (v_max - v_min) / logits.shape[-1] / 2
    return expected_values(logits, v_min + half_a_bin, v_max - half_a_bin)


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
    levels = even_levels(dist_q_tm1.shape[-1])
    return iqn(
        dist_q_tm1,
        a_tm1,
        r_t,
        discount_t,
        dist_q_t,
        levels,
        q_t_selector,
        kappa=kappa,
        divide_by_kappa=divide_by_kappa,
    )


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
    """IQN's loss, at any levels `tau_tm1` (Dabney et al., 2018b).

    The loss is summed over the online quantiles and averaged over the target's. `kappa` must be a
    plain number.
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
    levels = midpoints(tau_tm1)
    selector = binned_mean(tau_t, dist_q_t_selector)
    return iqn(
        dist_q_tm1,
        a_tm1,
        r_t,
        discount_t,
        dist_q_t,
        levels,
        selector,
        kappa=kappa,
        divide_by_kappa=divide_by_kappa,
    )


def fqf_fraction(
    tau_tm1: jax.Array, a_tm1: jax.Array, dist_q_tm1: jax.Array, dist_q_at_tau: jax.Array
) -> jax.Array:
    """FQF's loss for the network that proposes the bins.

    Its gradient moves the inner edges down the 1-Wasserstein error. Its value means nothing.
    """
    middles, at_edges = of_action(dist_q_tm1, a_tm1), of_action(dist_q_at_tau, a_tm1)
    slopes = jax.lax.stop_gradient(2 * at_edges - middles[..., :-1] - middles[..., 1:])
    return (slopes * tau_tm1[..., 1:-1]).sum(axis=-1)


def even_levels(count: int) -> jax.Array:
    return (jnp.arange(count) + 0.5) / count


def midpoints(edges: jax.Array) -> jax.Array:
    return (edges[..., :-1] + edges[..., 1:]) / 2


def binned_mean(edges: jax.Array, quantiles: jax.Array) -> jax.Array:
    """The mean of each action's quantiles, weighted by the widths of their bins."""
    return (jnp.diff(edges)[..., None, :] * quantiles).sum(axis=-1)
