"""Return estimators. Time is the last axis."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from qfleet.losses.shared import import_rlax, spread


class Window(NamedTuple):
    """Several steps summed into one reward and one discount."""

    steps: Any  # How many steps were summed.
    r_t: Any
    discount_t: Any


class NStep(NamedTuple):
    """A `Window`, and the return that it gives with the value after it."""

    steps: Any
    r_t: Any
    discount_t: Any
    returns: Any


def learned_reward(reward: Any, clip: float | None, scale: float) -> Any:
    """One step's reward as learning sees it, in NumPy or JAX."""
    return (reward.clip(-clip, clip) if clip else reward) * scale


def sum_window(rewards: Any, discounts: Any, ended: Any) -> Window:
    """Sums up to and including the first step that ended an episode, in NumPy or JAX.

    `discounts` holds gamma for each step, and 0 where the step terminated. A time limit ends the
    window too but leaves the discount, so its return still bootstraps.
    """
    inside = ended.cumsum(axis=-1) == ended
    through = (discounts * inside + ~inside).cumprod(axis=-1)
    rewards = rewards * inside
    r_t = rewards[..., 0] + (rewards[..., 1:] * through[..., :-1]).sum(axis=-1)
    return Window(inside.sum(axis=-1), r_t, through[..., -1])


def nstep_return(
    rewards: jax.Array, terminated: jax.Array, truncated: jax.Array, v_t: jax.Array, gamma: Any
) -> NStep:
    """The n-step return, cut at the first step with either flag. `gamma` may differ by item."""
    terminated, truncated = (jnp.asarray(flag, bool) for flag in (terminated, truncated))
    window = sum_window(rewards, spread(gamma, rewards) * ~terminated, terminated | truncated)
    return NStep(*window, returns=spread(window.r_t, v_t) + spread(window.discount_t, v_t) * v_t)


def discount_cumsum(rewards: jax.Array, gamma: Any) -> jax.Array:
    """The discounted sum of the rewards from each step on."""
    discounts = jnp.broadcast_to(spread(gamma, rewards), rewards.shape)
    return lambda_returns(rewards, discounts, jnp.zeros_like(rewards), 1.0)


def lambda_returns(
    r_t: jax.Array, discount_t: jax.Array, v_t: jax.Array, lambda_: Any
) -> jax.Array:
    """The lambda return from each step on.

    `v_t` is the value after each step. `lambda_` is a number, or one for each step.
    """
    dtype = jnp.result_type(r_t, discount_t, v_t, float)
    # What a team shares gets its axis for the agents before that of time.
    shared = (
        jnp.expand_dims(x, range(jnp.ndim(x) - 1, v_t.ndim - 1)) if jnp.ndim(x) else x
        for x in (r_t, discount_t, v_t, lambda_)
    )
    arrays = (x.astype(dtype) for x in jnp.broadcast_arrays(*shared))
    return jnp.vectorize(import_rlax().lambda_returns, signature="(t),(t),(t),(t)->(t)")(*arrays)
