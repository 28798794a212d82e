"""The usual size of a reward, by which `normalize_rewards` divides them all."""

from typing import Any

import numpy as np

# `count` rewards have not been 0, and `paid` is their root mean square.
RewardSize = dict[str, Any]
NOTHING_SEEN: RewardSize = {
    "count": np.float32(0),
    "zeros": np.float32(0),
    "paid": np.float32(0),
    "size": np.float32(1),
}
_RAREST = 0.01  # Counting more zeros than this allows would make a rare reward huge.


def updated_size(old: RewardSize, rewards: Any, xp: Any = np, least: float = 0) -> RewardSize:
    """`size` is the running root mean square. That lifts a sparse task's small values out of the
    optimiser's noise.

    `xp` is NumPy or jax.numpy. Only numbers near 1 are squared, so that any units fit float32.
    """
    zeros = (rewards == 0).sum(dtype="float32")
    count, zeros = old["count"] + (rewards.size - zeros), old["zeros"] + zeros
    unit = xp.where(count > 0, xp.maximum(abs(rewards).max(initial=0), old["paid"]), 1)
    squares = old["count"] * (old["paid"] / unit) ** 2 + ((rewards / unit) ** 2).sum()
    paid = unit * xp.sqrt(squares / xp.maximum(count, 1))
    size = paid * xp.sqrt(xp.maximum(count / xp.maximum(count + zeros, 1), _RAREST))
    size = xp.maximum(size, least) if least else size
    return {"count": count, "zeros": zeros, "paid": paid, "size": xp.where(count > 0, size, 1)}
