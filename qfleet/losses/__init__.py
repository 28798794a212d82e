"""Losses and return estimators, as pure functions for `jit`, `vmap` and `grad`.

Names follow RLax: `_tm1` marks the state that was left, and `_t` the one reached. `r_t` and
`discount_t` already hold gamma. Losses are per item and unweighted, and take any leading axes.
Only the prediction gets a gradient. See docs/losses.md.
"""

from qfleet.losses.distributional import (
    categorical_q_learning,
    fqf,
    fqf_fraction,
    hl_gauss,
    iqn,
    quantile_q_learning,
)
from qfleet.losses.returns import discount_cumsum, lambda_returns, nstep_return
from qfleet.losses.scaling import value_rescale, value_rescale_inverse
from qfleet.losses.td import (
    bcq_selector,
    branching_q_learning,
    cloning,
    discrete_sac,
    double_q_learning,
    dqfd,
    munchausen,
    q_learning,
    q_v_learning,
    rescaled_q_learning,
    soft_q_learning,
    td_lambda,
    td_learning,
)

__all__ = [
    "bcq_selector",
    "branching_q_learning",
    "categorical_q_learning",
    "cloning",
    "discount_cumsum",
    "discrete_sac",
    "double_q_learning",
    "dqfd",
    "fqf",
    "fqf_fraction",
    "hl_gauss",
    "iqn",
    "lambda_returns",
    "munchausen",
    "nstep_return",
    "q_learning",
    "q_v_learning",
    "quantile_q_learning",
    "rescaled_q_learning",
    "soft_q_learning",
    "td_lambda",
    "td_learning",
    "value_rescale",
    "value_rescale_inverse",
]
