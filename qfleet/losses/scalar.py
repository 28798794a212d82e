"""Losses on state values, and on action values of shape [..., actions].

With `rescale_eps`, every `q_` input is a rescaled value, and so is the error.
"""

from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp

from qfleet.errors import unknown_name
from qfleet.losses.axes import of_action, spread
from qfleet.losses.penalty import TD, Penalty, penalised
from qfleet.losses.rescaling import rescaled, unscaled
from qfleet.losses.returns import lambda_returns
from qfleet.losses.rlax_import import import_rlax


class DQfD(NamedTuple):
    loss: jax.Array
    td_error: jax.Array
    td_error_1: jax.Array
    margin_loss: jax.Array


def td_learning(
    v_tm1: jax.Array,
    r_t: jax.Array,
    discount_t: jax.Array,
    v_t: jax.Array,
    *,
    td_loss: Penalty = "half_squared",
    huber_delta: float = 1.0,
) -> TD:
    """TD(0) on state values (Sutton, 1988)."""
    shared = (spread(x, v_tm1).astype(v_tm1.dtype) for x in (r_t, discount_t))
    error = jnp.vectorize(import_rlax().td_learning)(v_tm1, *shared, v_t)
    return penalised(error, td_loss, huber_delta)


def td_lambda(
    v: jax.Array,
    r_t: jax.Array,
    discount_t: jax.Array,
    lambda_: Any,
    *,
    td_loss: Penalty = "half_squared",
    huber_delta: float = 1.0,
) -> TD:
    """TD(lambda) on the T + 1 values along T steps. The loss is the mean over time."""
    targets = jax.lax.stop_gradient(lambda_returns(r_t, discount_t, v[..., 1:], lambda_))
    loss, error = penalised(targets - v[..., :-1], td_loss, huber_delta)
    return TD(loss.mean(axis=-1), error)


def q_v_learning(
    q_tm1: jax.Array,
    a_tm1: jax.Array,
    r_t: jax.Array,
    discount_t: jax.Array,
    v_t: jax.Array,
    *,
    td_loss: Penalty = "half_squared",
    huber_delta: float = 1.0,
    rescale_eps: float | None = None,
) -> TD:
    """Moves an action's value towards `r_t + discount_t * v_t`. `v_t` is never rescaled."""
    prediction = of_action(q_tm1, a_tm1)
    target = spread(r_t, prediction) + spread(discount_t, prediction) * v_t
    error = jax.lax.stop_gradient(rescaled(target, rescale_eps)) - prediction
    return penalised(error, td_loss, huber_delta)


def q_learning(
    q_tm1: jax.Array,
    a_tm1: jax.Array,
    r_t: jax.Array,
    discount_t: jax.Array,
    q_t: jax.Array,
    **options: Any,
) -> TD:
    """DQN's loss (Mnih et al., 2015). The options are those of `q_v_learning`."""
    return double_q_learning(q_tm1, a_tm1, r_t, discount_t, q_t, q_t, **options)


def double_q_learning(
    q_tm1: jax.Array,
    a_tm1: jax.Array,
    r_t: jax.Array,
    discount_t: jax.Array,
    q_t_value: jax.Array,
    q_t_selector: jax.Array,
    **options: Any,
) -> TD:
    """One network picks the next action and another values it (van Hasselt et al., 2016)."""
    v_t = selected_value(q_t_value, q_t_selector, options.get("rescale_eps"))
    return q_v_learning(q_tm1, a_tm1, r_t, discount_t, v_t, **options)


def rescaled_q_learning(
    q_tm1: jax.Array,
    a_tm1: jax.Array,
    r_t: jax.Array,
    discount_t: jax.Array,
    q_t_value: jax.Array,
    q_t_selector: jax.Array,
    *,
    rescale_eps: float = 1e-3,
    **options: Any,
) -> TD:
    """Double Q-learning on rescaled values (Kapturowski et al., 2019)."""
    arrays = (q_tm1, a_tm1, r_t, discount_t, q_t_value, q_t_selector)
    return double_q_learning(*arrays, rescale_eps=rescale_eps, **options)


def branching_q_learning(
    q_tm1: jax.Array,
    a_tm1: jax.Array,
    r_t: jax.Array,
    discount_t: jax.Array,
    q_t_value: jax.Array,
    q_t_selector: jax.Array,
    *,
    branch_target: Literal["mean", "per_branch"] = "mean",
    **options: Any,
) -> TD:
    """On values [..., branches, actions] (Tavakoli et al., 2018). The error is per branch."""
    if branch_target not in ("mean", "per_branch"):
        raise unknown_name("branch_target", str(branch_target), ["mean", "per_branch"])
    v_t = selected_value(q_t_value, q_t_selector, options.get("rescale_eps"))
    if branch_target == "mean":
        v_t = v_t.mean(axis=-1, keepdims=True)
    loss, error = q_v_learning(q_tm1, a_tm1, r_t, discount_t, v_t, **options)
    return TD(loss.mean(axis=-1), error)


def dqfd(
    q_tm1: jax.Array,
    a_tm1: jax.Array,
    r_t: jax.Array,
    discount_t: jax.Array,
    q_t_value: jax.Array,
    q_t_selector: jax.Array,
    r_1: jax.Array,
    discount_1: jax.Array,
    q_1_value: jax.Array,
    q_1_selector: jax.Array,
    is_demo: jax.Array,
    *,
    margin: float = 0.8,
    one_step_weight: float = 1.0,
    n_step_weight: float = 1.0,
    margin_weight: float = 1.0,
    **options: Any,
) -> DQfD:
    """Deep Q-learning from demonstrations (Hester et al., 2018), less the optimiser's L2 term.

    The `_1` inputs are of the first step alone.
    """
    n_step = double_q_learning(q_tm1, a_tm1, r_t, discount_t, q_t_value, q_t_selector, **options)
    one_step = double_q_learning(q_tm1, a_tm1, r_1, discount_1, q_1_value, q_1_selector, **options)
    rivals = q_tm1 + margin * (jnp.arange(q_tm1.shape[-1]) != jnp.expand_dims(a_tm1, -1))
    shortfall = spread(is_demo, a_tm1) * (rivals.max(axis=-1) - of_action(q_tm1, a_tm1))
    loss = one_step_weight * one_step.loss + n_step_weight * n_step.loss + margin_weight * shortfall
    return DQfD(loss, n_step.td_error, one_step.td_error, shortfall)


def selected_value(
    q_value: jax.Array, q_selector: jax.Array, rescale_eps: float | None
) -> jax.Array:
    return unscaled(of_action(q_value, q_selector.argmax(axis=-1)), rescale_eps)
