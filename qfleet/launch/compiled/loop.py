"""Blocks of acting, each followed by the learner's calls."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from qfleet.agents.algorithm import Algorithm
from qfleet.config.settings import Config
from qfleet.envs.in_jax.base import JaxEnv
from qfleet.launch.compiled.acting import Acting, CompiledActor
from qfleet.learners.dispatch import fused_call
from qfleet.learners.rollouts import RolloutUpdate
from qfleet.learners.update import LearnerState, Update
from qfleet.losses.returns import learned_reward
from qfleet.replay.items import Trajectory
from qfleet.replay.rollouts import Rollouts


class LoopState(NamedTuple):
    learner: LearnerState
    buffer: Any  # Replay, if there is any.
    acting: Acting
    key: jax.Array
    time: jax.Array  # Steps that each environment has taken.


class Schedule(NamedTuple):
    """What the first `blocks` blocks of a run of the loop use."""

    blocks: Any
    epsilon: Any  # [blocks, environments]
    annealed: Any  # [blocks, 2], from `annealed_at`.
    calls: Any  # Of the learner, after each block.


class Totals(NamedTuple):
    episodes: Any
    score: Any  # Their sum.
    reward_range: Any
    is_broken: dict[str, Any]  # For each thing that the environment gives: was it not finite?
    metrics: dict[str, Any]  # Of the last call.


class CompiledLoop:
    """A subclass says what becomes of a block's steps."""

    def __init__(self, config: Config, algorithm: Algorithm, env: JaxEnv, update: Update) -> None:
        self._config, self._algorithm, self.update = config, algorithm, update
        self._actor = CompiledActor(config, algorithm, env)
        self._call = fused_call(update)

    def begin(self, learner: LearnerState, seed: jax.Array) -> LoopState:
        key, reset_key = jax.random.split(jax.random.PRNGKey(seed))
        return LoopState(learner, None, self._actor.begin(reset_key), key, jnp.int32(0))

    def run(self, state: LoopState, schedule: Schedule) -> tuple[LoopState, Totals]:
        """How blocks are split among runs changes nothing."""

        @jax.jit  # So that it is traced once, though it is used twice.
        def block(index: Any, state: LoopState) -> tuple[LoopState, Totals]:
            state, steps, totals = self._collect(state, schedule.epsilon[index])
            state, metrics = self._learn_from(
                state, steps, schedule.annealed[index], schedule.calls[index]
            )
            return state, totals._replace(metrics=metrics)

        def add_block(index: Any, carry: tuple[LoopState, Totals]) -> tuple[LoopState, Totals]:
            state, totals = block(index, carry[0])
            return state, _added(carry[1], totals, has_learned=schedule.calls[index] > 0)

        nothing = jax.tree.map(jnp.zeros_like, jax.eval_shape(block, jnp.int32(0), state)[1])
        return jax.lax.fori_loop(jnp.int32(0), schedule.blocks, add_block, (state, nothing))

    def _learn_from(
        self, state: LoopState, steps: Trajectory, annealed: Any, calls: Any
    ) -> tuple[LoopState, dict[str, Any]]:
        """Also gives the metrics of the last call."""
        raise NotImplementedError

    def _collect(self, state: LoopState, epsilon: Any) -> tuple[LoopState, Trajectory, Totals]:
        config, (key, block_key) = self._config, jax.random.split(state.key)
        acting, (steps, scores) = self._actor.block(
            state.learner.params, state.acting, block_key, state.time, epsilon
        )
        given = {"reward": [steps.reward]} | {n: [x, steps.s_tm1[n]] for n, x in steps.s_t.items()}
        is_broken = {name: ~jnp.isfinite(jnp.stack(x)).all() for name, x in given.items()}
        reward_range = jnp.array([steps.reward.min(), steps.reward.max()])
        totals = Totals(steps.ended.sum(), scores.sum(), reward_range, is_broken, {})
        reward = learned_reward(steps.reward, config.reward_clip, config.reward_scale)
        rows = jax.tree.map(lambda x: x.swapaxes(0, 1), steps._replace(reward=reward))
        state = state._replace(acting=acting, key=key, time=state.time + config.block_steps)
        return state, rows, totals


class RolloutLoop(CompiledLoop):
    """Learns from each block at once."""

    def __init__(self, config: Config, algorithm: Algorithm, env: JaxEnv, updates: int) -> None:
        super().__init__(config, algorithm, env, RolloutUpdate(algorithm, config, updates))

    def _learn_from(
        self, state: LoopState, steps: Trajectory, annealed: Any, calls: Any
    ) -> tuple[LoopState, dict[str, Any]]:
        rollouts = Rollouts._make([*steps[:6], jnp.ones_like(steps.ended), steps.extras[1]])
        rollouts = jax.tree.map(lambda x: x[None], rollouts)
        learner, output = self._call(state.learner, rollouts, None, annealed)
        return state._replace(learner=learner), output.metrics


def _added(old: Totals, new: Totals, has_learned: jax.Array) -> Totals:
    ends = jnp.concatenate([old.reward_range, new.reward_range])
    return Totals(
        old.episodes + new.episodes,
        old.score + new.score,
        jnp.array([ends.min(), ends.max()]),
        jax.tree.map(jnp.logical_or, old.is_broken, new.is_broken),
        jax.tree.map(lambda x, y: jnp.where(has_learned, y, x), old.metrics, new.metrics),
    )
