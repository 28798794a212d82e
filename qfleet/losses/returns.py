"""Return estimators. They use array methods only, so they take NumPy and JAX arrays alike."""

from typing import Any, NamedTuple


class NStep(NamedTuple):
    steps: Any  # How many steps were summed.
    r_t: Any
    discount_t: Any


def n_step_return(rewards: Any, discounts: Any, ended: Any) -> NStep:
    """Sums windows of shape [..., n] up to and including the first step that ended an episode.

    `discounts` holds gamma for each step, and 0 where the step terminated. A time limit ends the
    window too but leaves the discount, so its return still bootstraps.
    """
    inside = ended.cumsum(axis=-1) == ended
    through = (discounts * inside + ~inside).cumprod(axis=-1)
    rewards = rewards * inside
    r_t = rewards[..., 0] + (rewards[..., 1:] * through[..., :-1]).sum(axis=-1)
    return NStep(inside.sum(axis=-1), r_t, through[..., -1])
