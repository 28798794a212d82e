"""Makes each agent of a team an item of its own, so that no head needs to know of teams."""

from typing import Any

import jax
import jax.numpy as jnp

from qfleet.envs.spec import GAMMA, LAST_REWARD
from qfleet.replay.items import Steps, Transitions

MEMBER = "member"  # An item's place in its team.


def split_observation(observation: Any, size: int, axis: int = 2) -> Any:
    """From [batch, ..., agents, ...] with the agents at `axis`, to [batch * agents, ...]."""
    split = {
        name: x.repeat(size, axis=0) if name in (GAMMA, LAST_REWARD) else _own(x, axis)
        for name, x in observation.items()
    }
    count, *inner = next(iter(observation.values())).shape[:axis]
    members = jnp.tile(jnp.arange(size), count).reshape(-1, *[1] * len(inner))
    return split | {MEMBER: jnp.broadcast_to(members, (count * size, *inner))}


def split_batch(batch: Transitions, size: int) -> Transitions:
    def shared(x: Any) -> Any:
        return None if x is None else x.repeat(size, axis=0)

    steps = batch.steps and Steps(
        _own(batch.steps.a_tm1, axis=2),
        shared(batch.steps.r_t),
        shared(batch.steps.discount_t),
        split_observation(batch.steps.s_t, size, axis=3),
    )
    return Transitions(
        split_observation(batch.s_tm1, size),
        _own(batch.a_tm1, axis=1),
        shared(batch.r_t),
        shared(batch.discount_t),
        split_observation(batch.s_t, size),
        steps,
        shared(batch.is_demo),
        None if batch.extras is None else _own(batch.extras, axis=1),
    )


def by_team(outputs: Any, size: int) -> Any:
    return jax.tree.map(lambda x: x.reshape(-1, size, *x.shape[1:]), outputs)


def _own(x: jax.Array, axis: int) -> jax.Array:
    x = jnp.moveaxis(x, axis, 1)
    return x.reshape(-1, *x.shape[2:])
