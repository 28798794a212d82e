"""PQN's update: several passes over fresh rollouts, towards their lambda returns."""

from typing import Any

import jax
import jax.numpy as jnp

from qfleet.config.learning import LearningSettings
from qfleet.envs.spec import STATE
from qfleet.learners.update import LearnerState, Prepared, Update
from qfleet.losses.returns import lambda_returns
from qfleet.messages import Params
from qfleet.replay.items import Transitions
from qfleet.replay.rollouts import Rollouts
from qfleet.replay.sequences import Sequences


class RolloutUpdate(Update):
    """A batch holds single steps or, for an agent with a state, whole rollouts."""

    def __init__(self, objective: Any, settings: LearningSettings, updates: int) -> None:
        """The objective also has `choose`, which gives the values, and `trace_decay`."""
        super().__init__(objective, settings)
        self._choose, self._trace_decay = objective.choose, objective.trace_decay
        self._updates = updates

    def init(self, key: jax.Array) -> LearnerState:
        return super().init(key)._replace(target_params={})

    def begin(
        self, state: LearnerState, batches: Any, probabilities: Any, annealed: Any
    ) -> tuple[LearnerState, Prepared]:
        """Takes `Rollouts` with one more axis in front, of size 1."""
        rollouts = jax.tree.map(lambda x: x[0], batches)
        state = state._replace(params=self.objective.observe(state.params, rollouts))
        is_valid = rollouts.is_valid.ravel()
        if rollouts.state is not None:  # Its loss leaves out what is not valid.
            is_valid = jnp.ones(len(rollouts.is_valid), bool)
        key = jax.random.fold_in(jax.random.wrap_key_data(state.key), ~state.steps)
        picks = _shuffled(key, len(is_valid), (self._updates, self._settings.batch_size))
        return state, Prepared(
            is_valid[picks], annealed[1], picks, self.returns(state.params, rollouts)
        )

    def returns(self, params: Params, rollouts: Rollouts) -> jax.Array:
        """They stop at an episode's end, and at the block's, with the value of what came next."""
        s_tm1, s_t, state = jax.tree.map(
            _joined_in_time, (rollouts.s_tm1, rollouts.s_t, rollouts.state)
        )
        if state is not None:
            s_t = s_t | {STATE: self._choose(params, None, s_tm1 | {STATE: state}).state}
        v_t = self._choose(params, None, s_t).values.max(axis=-1)
        v_t = v_t.reshape(*rollouts.r_t.shape, -1).mean(axis=-1)  # A team shares one return.
        decay = self._trace_decay * ~rollouts.ended
        return lambda_returns(rollouts.r_t, rollouts.discount_t, v_t, decay)

    def _batch(self, batches: Any, prepared: Prepared, index: jax.Array) -> Any:
        """With a discount of 0, so that no loss adds to the returns."""
        rollouts = jax.tree.map(lambda x: x[0], batches)._replace(r_t=prepared.returns)
        picks = prepared.picks[index]
        if rollouts.state is None:
            s, a_tm1, r_t = jax.tree.map(lambda x: _joined_in_time(x)[picks], rollouts[:3])
            return Transitions(s, a_tm1, r_t, jnp.zeros_like(r_t), s)
        s_tm1, a_tm1, r_t, _, ended, s_t, is_valid, state = jax.tree.map(
            lambda x: x[picks], rollouts
        )
        s = jax.tree.map(lambda x, y: jnp.concatenate([x, y[:, -1:]], axis=1), s_tm1, s_t)
        return Sequences(s, a_tm1, r_t, jnp.zeros_like(r_t), ended, is_valid, state[:, 0])

    def _next_target(self, params: Params, target: Params, steps: jax.Array) -> Params:
        return target


def _joined_in_time(x: jax.Array) -> jax.Array:
    return x.reshape(-1, *x.shape[2:])


def _shuffled(key: jax.Array, count: int, shape: tuple[int, int]) -> jax.Array:
    """Passes over `count` items, each in a new order, end to end."""
    wanted = shape[0] * shape[1]
    passes = jnp.tile(jnp.arange(count), (-(-wanted // count), 1))
    return jax.random.permutation(key, passes, 1, independent=True).ravel()[:wanted].reshape(shape)
