"""HL-Gauss, on logits of shape [..., actions, bins]."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from qfleet.losses.axes import of_action, spread
from qfleet.losses.categorical import expected_values


class Histogram(NamedTuple):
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
    half_a_bin = (v_max - v_min) / logits.shape[-1] / 2
    return expected_values(logits, v_min + half_a_bin, v_max - half_a_bin)
