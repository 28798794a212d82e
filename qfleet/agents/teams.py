"""Makes each agent of a team an item of its own, so that no head needs to know of teams."""

from typing import Any

import jax
import jax.numpy as jnp

from qfleet.envs.spec import GAMMA, LAST_REWARD, PRESENT, VISITED

MEMBER = "member"  # An item's place in its team, or -1 once that agent has left.


def split_observation(observation: Any, size: int, axis: int = 2) -> Any:
    """From [batch, ..., agents, ...] with the agents at `axis`, to [batch * agents, ...]."""
    split = {
        name: x.repeat(size, axis=0) if name in (GAMMA, LAST_REWARD, VISITED) else _own(x, axis)
        for name, x in observation.items()
    }
    count, *inner = next(iter(observation.values())).shape[:axis]
    members = jnp.tile(jnp.arange(size), count).reshape(-1, *[1] * len(inner))
    members = jnp.broadcast_to(members, (count * size, *inner))
    if PRESENT in split:  # Or leaving would seem to lead to a state like any other.
        members = jnp.where(split.pop(PRESENT), members, -1)
    return split | {MEMBER: members}


def split_batch(batch: Any, size: int) -> Any:
    """Takes `Transitions`, `Steps` or `Sequences`. What has no axis for the agents is shared."""
    axis = batch.r_t.ndim

    def split(name: str, x: Any) -> Any:
        if name in ("s", "s_tm1", "s_t"):
            return split_observation(x, size, axis + 1)
        if name in ("a_tm1", "extras", "state"):
            return _own(x, 1 if name == "state" else axis)
        return split_batch(x, size) if name == "steps" else x.repeat(size, axis=0)

    return batch._replace(**{n: split(n, x) for n, x in batch._asdict().items() if x is not None})


def by_team(outputs: Any, size: int) -> Any:
    return jax.tree.map(lambda x: x.reshape(-1, size, *x.shape[1:]), outputs)


def _own(x: jax.Array, axis: int) -> jax.Array:
    x = jnp.moveaxis(x, axis, 1)
    return x.reshape(-1, *x.shape[2:])
