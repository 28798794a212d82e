"""The items that an agent learns from, and how they are cut from consecutive steps."""

from typing import Any, NamedTuple

import jax
import numpy as np

from qfleet.losses.returns import sum_window


class Trajectory(NamedTuple):
    """Consecutive one-step transitions, [batch, time, ...], in NumPy or JAX."""

    s_tm1: Any
    a_tm1: Any
    reward: Any
    discount: Any  # Gamma, or 0 on termination.
    ended: Any
    s_t: Any
    extras: Any = None


class Steps(NamedTuple):
    """The first steps of each item, [batch, time, ...].

    After an episode's end they stand still, with reward 0 and discount 1, so no return changes.
    """

    a_tm1: Any
    r_t: Any
    discount_t: Any
    s_t: Any


class Transitions(NamedTuple):
    s_tm1: Any
    a_tm1: Any
    r_t: Any
    discount_t: Any
    s_t: Any
    steps: Any = None  # `Steps`, if the agent asks for any.
    is_demo: Any = None  # If the run has demonstrations.
    extras: Any = None  # What the agent's `act` gave beside the action.


def n_step_transitions(
    trajectory: Trajectory, rows: Any, starts: Any, n_step: int, single_steps: int = 0
) -> Transitions:
    """One from each (row, start). A return stops where its episode or the trajectory ends."""

    def at(nest: Any, time: Any) -> Any:
        return jax.tree.map(lambda x: x[rows if time.ndim == 1 else rows[:, None], time], nest)

    end = trajectory.ended.shape[1] - 1
    times = (starts[:, None] + np.arange(n_step)).clip(max=end)
    reward, discount, ended = at(trajectory[2:5], times)
    window = sum_window(reward, discount, ended | (times == end))
    steps = None
    if single_steps:
        inside = window.steps[:, None] > np.arange(single_steps)
        each = starts[:, None] + (inside.cumsum(axis=1) - 1)
        a_tm1, reward, discount, _, s_t = at(trajectory[1:6], each)
        steps = Steps(a_tm1, reward * inside, discount * inside + ~inside, s_t)
    s_tm1, a_tm1, extras = at((trajectory.s_tm1, trajectory.a_tm1, trajectory.extras), starts)
    s_t = at(trajectory.s_t, starts + window.steps - 1)
    return Transitions(s_tm1, a_tm1, window.r_t, window.discount_t, s_t, steps, None, extras)
