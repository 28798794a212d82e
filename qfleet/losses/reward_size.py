"""The usual size of a reward, by which `normalize_rewards` divides them all."""

from typing import Any

import numpy as np

RewardSize = dict[str, Any]
NOTHING_SEEN: RewardSize = {"count": np.float32(0), "size": np.float32(1)}


def updated_size(old: RewardSize, rewards: Any, xp: Any = np) -> RewardSize:
    """The running root mean square. Zeros do not count, or a sparse reward would come out huge.

    `xp` is NumPy or jax.numpy. Only numbers near 1 are squared, so that any units fit float32.
    """
    count = old["count"] + xp.count_nonzero(rewards).astype("float32")
    known = xp.where(old["count"] > 0, old["size"], 0)
    unit = xp.where(count > 0, xp.maximum(abs(rewards).max(initial=0), known), 1)
    squares = old["count"] * (known / unit) ** 2 + ((rewards / unit) ** 2).sum()
    size = unit * xp.sqrt(squares / xp.maximum(count, 1))
    return {"count": count, "size": xp.where(count > 0, size, 1)}
