"""The items that an agent learns from, and how they are cut from consecutive steps.

The items are typed as a loss sees them. On their way to the learner they hold NumPy's arrays.
"""

from types import ModuleType
from typing import NamedTuple

import jax
import numpy as np

from qfleet.actors.carry import Array
from qfleet.losses.returns import sum_window
from qfleet.networks.network import Frames, Nest

_SHARE_OF_LARGEST = 0.9  # In a sequence's priority. The mean alone would hide one large error.


class Trajectory(NamedTuple):
    """Consecutive one-step transitions, [batch, time, ...], in NumPy or JAX.

    Any nest may stand for the observations, such as their numbers. Items are cut with it in place.
    """

    s_tm1: Nest
    a_tm1: Array
    reward: Array
    discount: Array  # Gamma, or 0 on termination.
    ended: Array
    s_t: Nest
    extras: Nest = None


class Steps(NamedTuple):
    """The first steps of each item, [batch, time, ...].

    After an episode's end they stand still, with reward 0 and discount 1, so no return changes.
    """

    a_tm1: jax.Array
    r_t: jax.Array
    discount_t: jax.Array
    s_t: Frames


class Transitions(NamedTuple):
    """A batch of n-step transitions. `r_t` is the discounted sum, and `discount_t` holds gamma."""

    s_tm1: Frames
    a_tm1: jax.Array
    r_t: jax.Array
    discount_t: jax.Array
    s_t: Frames
    steps: Steps | None = None  # If the agent asks for any.
    is_demo: jax.Array | None = None  # If the run has demonstrations.
    extras: Nest = None  # What the agent's `act` gave beside the action.


class Sequences(NamedTuple):
    """A batch of sequences for a recurrent agent (Kapturowski et al., 2019), [batch, time, ...].

    A sequence goes on through the ends of episodes. An episode's last observation has a place of
    its own, which is not a valid step.
    """

    s: Frames  # The burn-in, then one observation for each step, then the one after the last.
    a_tm1: jax.Array
    r_t: jax.Array
    discount_t: jax.Array
    ended: jax.Array
    is_valid: jax.Array  # False for padding.
    state: Nest = None  # The actor's, before the first observation. It has no time axis.
    is_demo: jax.Array | None = None
    extras: Nest = None


class Rollouts(NamedTuple):
    """A block of steps that an agent without replay learns from, [environments, time, ...]."""

    s_tm1: Frames
    a_tm1: jax.Array
    r_t: jax.Array
    discount_t: jax.Array
    ended: jax.Array
    s_t: Frames  # Before any reset, so that a time limit can bootstrap.
    is_valid: jax.Array  # False for padding, and where an environment only reset.
    state: jax.Array | None = None  # The actor's, before each `s_tm1`.


def n_step_transitions(
    trajectory: Trajectory, rows: Array, starts: Array, n_step: int, single_steps: int = 0
) -> Transitions:
    """Cuts a transition at each (row, start). Its return stops where the episode or row ends."""

    def at(nest: Nest, time: Array) -> Nest:
        return jax.tree.map(lambda x: x[rows if time.ndim == 1 else rows[:, None], time], nest)

    end = trajectory.ended.shape[1] - 1
    times = (starts[:, None] + np.arange(n_step)).clip(max=end)
    reward, discount, ended = at((trajectory.reward, trajectory.discount, trajectory.ended), times)
    window = sum_window(reward, discount, ended | (times == end))
    steps = None
    if single_steps:
        inside = window.steps[:, None] > np.arange(single_steps)
        each = starts[:, None] + (inside.cumsum(axis=1) - 1)
        columns = (trajectory.a_tm1, trajectory.reward, trajectory.discount, trajectory.s_t)
        a_tm1, reward, discount, s_t = at(columns, each)
        steps = Steps(a_tm1, reward * inside, discount * inside + ~inside, s_t)
    s_tm1, a_tm1, extras = at((trajectory.s_tm1, trajectory.a_tm1, trajectory.extras), starts)
    s_t = at(trajectory.s_t, starts + window.steps - 1)
    return Transitions(s_tm1, a_tm1, window.r_t, window.discount_t, s_t, steps, None, extras)


def to_sequences(steps: Trajectory, taken: Array, burn_in: int, xp: ModuleType = np) -> Sequences:
    """Makes a sequence of each row of steps. `xp` is NumPy or JAX's version of it.

    Each episode's last observation takes a place, which pushes a step out of the sequence's end.
    The next sequence overlaps this one, and so has that step.
    """
    count, length = steps.ended.shape
    rows, time = np.arange(count)[:, None], np.arange(length)
    shows_s_t = (steps.ended & (time >= burn_in)) | (time == length - 1)
    ranks = xp.concatenate([2 * time + 0 * rows, xp.where(shows_s_t, 2 * time + 1, 2 * length)], 1)
    order = ranks.argsort(axis=1)[:, : length + 1]
    s = jax.tree.map(lambda *x: xp.concatenate(x, axis=1)[rows, order], steps.s_tm1, steps.s_t)
    trained = order[:, burn_in:-1]
    a_tm1, r_t, discount_t, ended, taken, extras = jax.tree.map(
        lambda x: x[rows, trained % length],
        (steps.a_tm1, steps.reward, steps.discount, steps.ended, taken, steps.extras),
    )
    is_valid = taken & (trained < length)
    return Sequences(s, a_tm1, r_t, discount_t, ended, is_valid, extras=extras)


def to_transitions(batch: Sequences, s: Nest, n_step: int, single_steps: int = 0) -> Transitions:
    """Cuts a transition at each step of each sequence: [batch * time, ...].

    `s` stands for the observations after burn-in, and may be features made from them.
    """
    count, length = batch.r_t.shape
    s_tm1 = jax.tree.map(lambda x: x[:, :length], s)
    s_t = jax.tree.map(lambda x: x[:, 1 : length + 1], s)
    steps = Trajectory(
        None, batch.a_tm1, batch.r_t, batch.discount_t, batch.ended, s_t, batch.extras
    )
    rows, starts = np.divmod(np.arange(count * length), length)
    return n_step_transitions(steps, rows, starts, n_step, single_steps)._replace(
        s_tm1=jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), s_tm1),
        is_demo=None if batch.is_demo is None else batch.is_demo.repeat(length),
    )


def mixed_priority(errors: Array, is_valid: Array) -> Array:
    """A sequence's priority, from those of its steps, which must be 0 where they are not valid."""
    mean = errors.sum(axis=1) / is_valid.sum(axis=1).clip(min=1)
    return _SHARE_OF_LARGEST * errors.max(axis=1) + (1 - _SHARE_OF_LARGEST) * mean
