"""The loop that runs on the device: blocks of acting, each followed by the learner's calls."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from qfleet.agents.algorithm import Algorithm
from qfleet.agents.assemble import make_layout
from qfleet.config.settings import Config
from qfleet.envs.adapters.in_jax import JaxEnv
from qfleet.launch.compiled.acting import Acting, CompiledActor
from qfleet.launch.compiled.device_table import Buffer, DeviceTable
from qfleet.learners.devices import fused_call
from qfleet.learners.update import LearnerState, RolloutUpdate, Update
from qfleet.losses.returns import learned_reward
from qfleet.replay.items import Rollouts, Trajectory, n_step_transitions, to_sequences
from qfleet.replay.table import ItemKind, Layout

Metrics = dict[str, jax.Array]


class LoopState(NamedTuple):
    """All that the loop keeps on the device between calls."""

    learner: LearnerState
    buffer: Buffer  # Replay, if there is any.
    acting: Acting
    key: jax.Array
    time: jax.Array  # Steps that each environment has taken.


class Schedule(NamedTuple):
    """What the host has worked out for each of the next `blocks` blocks. Later rows are unused."""

    blocks: np.int32
    epsilon: np.ndarray  # [blocks, environments]
    annealed: np.ndarray  # [blocks, 2], from `annealed_at`.
    calls: np.ndarray  # Of the learner, after each block.


class CallTotals(NamedTuple):
    """What has happened in some blocks."""

    episodes: jax.Array
    score: jax.Array  # The sum of their returns.
    reward_range: jax.Array
    is_broken: dict[str, jax.Array]  # For each thing that the environment gives: was it not finite?
    metrics: Metrics  # Of the last call.


class CompiledLoop:
    """Acting and learning as pure functions. A subclass says what becomes of a block's steps."""

    def __init__(self, config: Config, algorithm: Algorithm, env: JaxEnv, update: Update) -> None:
        self._config, self._algorithm, self.update = config, algorithm, update
        self._actor = CompiledActor(config, algorithm, env)
        self._call = fused_call(update)

    def begin(self, learner: LearnerState, seed: jax.Array) -> LoopState:
        key, reset_key = jax.random.split(jax.random.PRNGKey(seed))
        return LoopState(learner, None, self._actor.begin(reset_key), key, jnp.int32(0))

    def run(self, state: LoopState, schedule: Schedule) -> tuple[LoopState, CallTotals]:
        """Runs the scheduled blocks. How they are split among calls changes nothing."""

        @jax.jit  # So that it is traced once, though it is used twice.
        def block(index: Any, state: LoopState) -> tuple[LoopState, CallTotals]:
            state, steps, totals = self._collect(state, schedule.epsilon[index])
            state, metrics = self._learn_from(
                state, steps, schedule.annealed[index], schedule.calls[index]
            )
            return state, totals._replace(metrics=metrics)

        def add_block(
            index: Any, carry: tuple[LoopState, CallTotals]
        ) -> tuple[LoopState, CallTotals]:
            state, totals = block(index, carry[0])
            return state, _added(carry[1], totals, has_learned=schedule.calls[index] > 0)

        nothing = jax.tree.map(jnp.zeros_like, jax.eval_shape(block, jnp.int32(0), state)[1])
        return jax.lax.fori_loop(jnp.int32(0), schedule.blocks, add_block, (state, nothing))

    def _learn_from(
        self, state: LoopState, steps: Trajectory, annealed: jax.Array, calls: jax.Array
    ) -> tuple[LoopState, Metrics]:
        """The state after learning from a block, and the metrics of the last call."""
        raise NotImplementedError

    def _collect(
        self, state: LoopState, epsilon: jax.Array
    ) -> tuple[LoopState, Trajectory, CallTotals]:
        config = self._config
        key, block_key = jax.random.split(state.key)
        acting, (steps, scores) = self._actor.block(
            state.learner.params, state.acting, block_key, state.time, epsilon
        )
        given = {"reward": [steps.reward]} | {n: [x, steps.s_tm1[n]] for n, x in steps.s_t.items()}
        is_broken = {name: ~jnp.isfinite(jnp.stack(x)).all() for name, x in given.items()}
        reward_range = jnp.array([steps.reward.min(), steps.reward.max()])
        totals = CallTotals(steps.ended.sum(), scores.sum(), reward_range, is_broken, {})
        reward = learned_reward(steps.reward, config.reward_clip, config.reward_scale)
        rows = jax.tree.map(lambda x: x.swapaxes(0, 1), steps._replace(reward=reward))
        state = state._replace(acting=acting, key=key, time=state.time + config.block_steps)
        return state, rows, totals


class RolloutLoop(CompiledLoop):
    """The loop of an agent without replay, which learns from each block at once."""

    def __init__(self, config: Config, algorithm: Algorithm, env: JaxEnv, updates: int) -> None:
        super().__init__(config, algorithm, env, RolloutUpdate(algorithm, config, updates))

    def _learn_from(
        self, state: LoopState, steps: Trajectory, annealed: jax.Array, calls: jax.Array
    ) -> tuple[LoopState, Metrics]:
        rollouts = Rollouts._make([*steps[:6], jnp.ones_like(steps.ended), steps.extras[1]])
        rollouts = jax.tree.map(lambda x: x[None], rollouts)
        learner, output = self._call(state.learner, rollouts, None, annealed)
        return state._replace(learner=learner), output.metrics


def steps_per_item(config: Config, layout: Layout) -> int:
    """The consecutive steps of one environment from which an item is cut."""
    return config.burn_in + layout.length if layout.kind is ItemKind.SEQUENCE else config.n_step


class ReplayLoop(CompiledLoop):
    """The loop of an agent with replay, whose table is on the device too."""

    def __init__(
        self, config: Config, algorithm: Algorithm, env: JaxEnv, draws: int, platform: str = "cpu"
    ) -> None:
        """`draws` is the number of items in one call of the learner."""
        super().__init__(config, algorithm, env, Update(algorithm, config))
        layout = make_layout(algorithm)
        self._kind, self._single_steps = layout.kind, layout.single_steps
        self.table = DeviceTable(
            config.envs_per_actor,
            config.max_replay_size,
            steps_per_item(config, layout),
            config.priority_exponent,
            draws,
            layout.period,
            platform,
        )

    def begin(self, learner: LearnerState, seed: jax.Array) -> LoopState:
        state = super().begin(learner, seed)
        steps = jax.eval_shape(self._actor.step, learner.params, state.acting, state.key)[1][0]
        step = jax.tree.map(lambda x: jnp.zeros(x.shape[1:], x.dtype), steps)
        return state._replace(buffer=self.table.empty(step))

    def padded(self, state: LoopState) -> LoopState:
        """Fills the first burn-in of an empty table, so that the first steps are trained too."""
        if not self._config.burn_in:
            return state
        step = self._actor.step(state.learner.params, state.acting, state.key)[1][0]
        steps = jax.tree.map(lambda x: x[:, None].repeat(self._config.burn_in, axis=1), step)
        return state._replace(buffer=self.table.add(state.buffer, steps))

    def _learn_from(
        self, state: LoopState, steps: Trajectory, annealed: jax.Array, calls: jax.Array
    ) -> tuple[LoopState, Metrics]:
        state = state._replace(buffer=self.table.add(state.buffer, steps))
        learn = jax.jit(self._learn)
        metrics = jax.tree.map(jnp.zeros_like, jax.eval_shape(learn, state, annealed)[1])
        return jax.lax.fori_loop(0, calls, lambda _, x: learn(x[0], annealed), (state, metrics))

    def _learn(self, state: LoopState, annealed: jax.Array) -> tuple[LoopState, Metrics]:
        key, sample_key = jax.random.split(state.key)
        sample = self.table.sample(state.buffer, sample_key)
        # Dealt out like cards, so that each batch spans the whole table.
        keys, probabilities, batches = jax.tree.map(
            lambda x: x.reshape(self._config.batch_size, -1, *x.shape[1:]).swapaxes(0, 1),
            (sample.keys, sample.probabilities, self._items(sample.data)),
        )
        learner, output = self._call(state.learner, batches, probabilities, annealed)
        buffer = self.table.update_priorities(state.buffer, keys.ravel(), output.priorities)
        return state._replace(learner=learner, buffer=buffer, key=key), output.metrics

    def _items(self, steps: Trajectory) -> Any:
        steps, states = steps._replace(extras=steps.extras[0]), steps.extras[1]
        if self._kind is ItemKind.SEQUENCE:
            items = to_sequences(steps, jnp.ones_like(steps.ended), self._config.burn_in, jnp)
            return items._replace(state=None if states is None else states[:, 0])
        rows = jnp.arange(len(steps.ended))
        return n_step_transitions(steps, rows, rows * 0, self._config.n_step, self._single_steps)


def _added(old: CallTotals, new: CallTotals, has_learned: jax.Array) -> CallTotals:
    ends = jnp.concatenate([old.reward_range, new.reward_range])
    return CallTotals(
        old.episodes + new.episodes,
        old.score + new.score,
        jnp.array([ends.min(), ends.max()]),
        jax.tree.map(jnp.logical_or, old.is_broken, new.is_broken),
        jax.tree.map(lambda x, y: jnp.where(has_learned, y, x), old.metrics, new.metrics),
    )
