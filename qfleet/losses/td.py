"""Temporal-difference losses on state values, and on action values of shape [..., actions].

With `rescale_eps`, every `q_` input is a rescaled value, and so is the error. Minus infinity, in
a target value or a logit, rules an action out. `options` are the keywords of `q_v_learning`.
"""

from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp

from qfleet.errors import unknown_name
from qfleet.losses.returns import lambda_returns
from qfleet.losses.scaling import rescaled, unscaled
from qfleet.losses.shared import import_rlax, of_action, spread

Penalty = Literal["half_squared", "squared", "huber"]


class TD(NamedTuple):
    """A loss for each item, and the error that it penalises."""

    loss: jax.Array
    td_error: jax.Array  # Target minus prediction.


def penalised(error: jax.Array, td_loss: Penalty, huber_delta: float) -> TD:
    """Turns a TD error into a loss."""
    if td_loss == "huber":
        # RLax's gradient adds delta in and out, which drowns a small error. A delta near the
        # error gives the same loss.
        near_error = jnp.minimum(huber_delta, 2 * jnp.abs(jax.lax.stop_gradient(error)))
        return TD(import_rlax().huber_loss(error, near_error), error)
    if td_loss in ("half_squared", "squared"):
        return TD(error**2 * (1 if td_loss == "squared" else 0.5), error)
    raise unknown_name("td_loss", str(td_loss), ["half_squared", "squared", "huber"])


class DQfD(NamedTuple):
    """DQfD's whole loss, its n-step and one-step errors, and its margin term."""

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
    r_t, discount_t = (spread(x, v_tm1).astype(v_tm1.dtype) for x in (r_t, discount_t))
    error = jnp.vectorize(import_rlax().td_learning)(v_tm1, r_t, discount_t, v_t)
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
    """DQN's loss (Mnih et al., 2015)."""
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
    return double_q_learning(
        q_tm1, a_tm1, r_t, discount_t, q_t_value, q_t_selector, rescale_eps=rescale_eps, **options
    )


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
    """Double Q-learning on values [..., branches, actions] (Tavakoli et al., 2018).

    The error is per branch.
    """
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
    """The value, less any rescaling, of the action that is best by `q_selector`."""
    return unscaled(of_action(q_value, q_selector.argmax(axis=-1)), rescale_eps)


class SoftTD(NamedTuple):
    """A `TD` with the soft value that it bootstrapped from."""

    loss: jax.Array
    td_error: jax.Array
    v_t: jax.Array


class Munchausen(NamedTuple):
    """A `TD` with the Munchausen bonus, and two measures of its effect."""

    loss: jax.Array
    td_error: jax.Array
    bonus: jax.Array  # As it was added to the reward.
    action_gap: jax.Array  # The best value's lead over the second, as a mean over the batch.
    clipfrac: jax.Array  # The share of the batch whose log-policy was clipped.


def soft_q_learning(
    q_tm1: jax.Array,
    a_tm1: jax.Array,
    r_t: jax.Array,
    discount_t: jax.Array,
    q_t: jax.Array,
    *,
    temperature: Any,
    **options: Any,
) -> SoftTD:
    """Bootstraps from the soft maximum (Haarnoja et al., 2017)."""
    q_t = unscaled(q_t, options.get("rescale_eps"))
    v_t = temperature * jax.nn.logsumexp(q_t / temperature, axis=-1)
    return SoftTD(*q_v_learning(q_tm1, a_tm1, r_t, discount_t, v_t, **options), v_t)


def discrete_sac(
    q_tm1: jax.Array,
    a_tm1: jax.Array,
    r_t: jax.Array,
    discount_t: jax.Array,
    q1_t: jax.Array,
    q2_t: jax.Array,
    policy_logits_t: jax.Array,
    *,
    temperature: Any,
    **options: Any,
) -> SoftTD:
    """One critic's loss in soft actor-critic (Christodoulou, 2019)."""
    q_t = unscaled(jnp.minimum(q1_t, q2_t), options.get("rescale_eps"))
    v_t = soft_expectation(policy_logits_t, q_t, temperature)
    return SoftTD(*q_v_learning(q_tm1, a_tm1, r_t, discount_t, v_t, **options), v_t)


def munchausen(
    q_tm1: jax.Array,
    a_tm1: jax.Array,
    r_t: jax.Array,
    discount_t: jax.Array,
    q_tm1_target: jax.Array,
    q_t: jax.Array,
    *,
    temperature: float = 0.03,
    alpha: float = 0.9,
    clip_min: float = -1.0,
    **options: Any,
) -> Munchausen:
    """Soft Q-learning that adds the log-policy to the reward (Vieillard et al., 2020)."""
    earlier = unscaled(q_tm1_target, options.get("rescale_eps"))
    log_policy = temperature * of_action(jax.nn.log_softmax(earlier / temperature), a_tm1)
    bonus = alpha * jnp.clip(log_policy, clip_min, 0)
    reward = spread(r_t, bonus) + bonus
    soft = soft_q_learning(
        q_tm1, a_tm1, reward, discount_t, q_t, temperature=temperature, **options
    )
    clipfrac = jnp.mean(log_policy < clip_min, dtype=bonus.dtype)
    return Munchausen(soft.loss, soft.td_error, bonus, _action_gap(earlier).mean(), clipfrac)


def soft_expectation(logits: jax.Array, values: Any, temperature: Any) -> jax.Array:
    """The policy's expected value, plus its entropy times the temperature."""
    log_policy = jax.nn.log_softmax(logits)
    gains = jnp.where(logits == -jnp.inf, 0, values - temperature * log_policy)
    return (jnp.exp(log_policy) * gains).sum(axis=-1)


def _action_gap(values: jax.Array) -> jax.Array:
    is_best = jnp.arange(values.shape[-1]) == values.argmax(axis=-1, keepdims=True)
    second = jnp.where(is_best, -jnp.inf, values).max(axis=-1)
    return jnp.where(second == -jnp.inf, 0, values.max(axis=-1) - second)


def cloning(logits_tm1: jax.Array, a_tm1: jax.Array) -> jax.Array:
    """The cross-entropy of the logged action. On values, it is CQL's term (Kumar et al., 2020)."""
    return jax.nn.logsumexp(logits_tm1, axis=-1) - of_action(logits_tm1, a_tm1)


def bcq_selector(q_t: jax.Array, logits_t: jax.Array, threshold: float = 0.3) -> jax.Array:
    """The values, with minus infinity for actions that are seldom logged (Fujimoto et al., 2019).

    An action stays if the logger takes it at least `threshold` times as often as its likeliest.
    """
    odds = jnp.exp(logits_t - logits_t.max(axis=-1, keepdims=True))
    return jnp.where((odds >= threshold) & (logits_t > -jnp.inf), q_t, -jnp.inf)
