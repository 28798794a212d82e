"""Two ways to learn from rewards of any size: value rescaling, and the usual size of a reward.

Actors use both, so NumPy arrays stay NumPy arrays here.
"""

from types import ModuleType
from typing import Any

import jax.numpy as jnp
import numpy as np

# Running statistics of rewards. `count` of them have not been 0, and `paid` is the root mean square
# of those. `normalize_rewards` divides every reward by `size`.
RewardSize = dict[str, Any]
NOTHING_SEEN: RewardSize = {
    "count": np.float32(0),
    "zeros": np.float32(0),
    "paid": np.float32(0),
    "size": np.float32(1),
}
_RAREST = 0.01  # Counting more zeros than this allows would make a rare reward huge.


def value_rescale(x: Any, rescale_eps: float = 1e-3) -> Any:
    """h(x) = sign(x) (sqrt(|x| + 1) - 1) + eps x, elementwise (Pohlen et al., 2018)."""
    return x / (_sqrt(abs(x) + 1) + 1) + rescale_eps * x  # With no sign, its slope at 0 is right.


def value_rescale_inverse(x: Any, rescale_eps: float = 1e-3) -> Any:
    """Undoes `value_rescale`. The usual closed form would lose two digits in float32."""
    c = abs(x) + 1 + rescale_eps
    root = 2 * c / (1 + _sqrt(1 + 4 * rescale_eps * c))  # sqrt(|result| + 1)
    return x / (1 / (root + 1) + rescale_eps)


def rescaled(values: Any, rescale_eps: float | None) -> Any:
    """`value_rescale`, or the values as they are if `rescale_eps` is None."""
    return values if rescale_eps is None else value_rescale(values, rescale_eps)


def unscaled(values: Any, rescale_eps: float | None) -> Any:
    """Undoes `rescaled`. A mask's minus infinity stays as it is."""
    if rescale_eps is None:
        return values
    return jnp.where(values == -jnp.inf, values, value_rescale_inverse(values, rescale_eps))


def _sqrt(x: Any) -> Any:
    return np.sqrt(x) if isinstance(x, np.ndarray) else jnp.sqrt(x)


def updated_size(
    old: RewardSize, rewards: Any, xp: ModuleType = np, least: float = 0
) -> RewardSize:
    """The statistics with these rewards merged in, whose `size` is no less than `least`.

    The size is the running root mean square, zeros included, which lifts a sparse task's small
    values out of the optimiser's noise. `xp` is NumPy or jax.numpy. Only numbers near 1 are
    squared, so that any units fit float32.
    """
    zeros = (rewards == 0).sum(dtype="float32")
    count, zeros = old["count"] + (rewards.size - zeros), old["zeros"] + zeros
    unit = xp.where(count > 0, xp.maximum(abs(rewards).max(initial=0), old["paid"]), 1)
    squares = old["count"] * (old["paid"] / unit) ** 2 + ((rewards / unit) ** 2).sum()
    paid = unit * xp.sqrt(squares / xp.maximum(count, 1))
    size = paid * xp.sqrt(xp.maximum(count / xp.maximum(count + zeros, 1), _RAREST))
    size = xp.maximum(size, least) if least else size
    return {"count": count, "zeros": zeros, "paid": paid, "size": xp.where(count > 0, size, 1)}
