"""Sequences of steps, as recurrent agents learn from them (Kapturowski et al., 2019)."""

from typing import Any, NamedTuple

import jax
import numpy as np

from qfleet.replay.items import Trajectory, Transitions, n_step_transitions

_SHARE_OF_LARGEST = 0.9  # In a sequence's priority. The mean alone would hide one large error.


class Sequences(NamedTuple):
    """Each array is [batch, time, ...]. A sequence goes on through the ends of episodes.

    An episode's last observation has a place of its own, which is not a valid step.
    """

    s: Any  # The burn-in, then one observation for each step, then the one after the last.
    a_tm1: Any
    r_t: Any
    discount_t: Any
    ended: Any
    is_valid: Any  # False for padding.
    state: Any = None  # The actor's, before the first observation. It has no time axis.
    is_demo: Any = None
    extras: Any = None


def to_sequences(steps: Trajectory, taken: Any, burn_in: int, xp: Any = np) -> Sequences:
    """Last observations push the latest steps out. The next sequence, which overlaps, has them.

    `xp` is NumPy or JAX's version of it.
    """
    count, length = steps.ended.shape
    rows, time = np.arange(count)[:, None], np.arange(length)
    shows_s_t = (steps.ended & (time >= burn_in)) | (time == length - 1)
    ranks = xp.concatenate([2 * time + 0 * rows, xp.where(shows_s_t, 2 * time + 1, 2 * length)], 1)
    order = ranks.argsort(axis=1)[:, : length + 1]
    s = jax.tree.map(lambda *x: xp.concatenate(x, axis=1)[rows, order], steps.s_tm1, steps.s_t)
    trained = order[:, burn_in:-1]
    *columns, taken, extras = jax.tree.map(
        lambda x: x[rows, trained % length], (*steps[1:5], taken, steps.extras)
    )
    return Sequences._make([s, *columns, taken & (trained < length), None, None, extras])


def to_transitions(batch: Sequences, s: Any, n_step: int, single_steps: int = 0) -> Transitions:
    """One for each step: [batch * time, ...]. `s` stands for the observations after burn-in."""
    count, length = batch.r_t.shape
    s_tm1, s_t = (jax.tree.map(lambda x, i=i: x[:, i : i + length], s) for i in (0, 1))
    steps = Trajectory(None, *batch[1:5], s_t, batch.extras)
    rows, starts = np.divmod(np.arange(count * length), length)
    return n_step_transitions(steps, rows, starts, n_step, single_steps)._replace(
        s_tm1=jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), s_tm1),
        is_demo=None if batch.is_demo is None else batch.is_demo.repeat(length),
    )


def mixed_priority(errors: Any, is_valid: Any) -> Any:
    """From each step's priority, which is 0 where the step is not valid."""
    mean = errors.sum(axis=1) / is_valid.sum(axis=1).clip(min=1)
    return _SHARE_OF_LARGEST * errors.max(axis=1) + (1 - _SHARE_OF_LARGEST) * mean
