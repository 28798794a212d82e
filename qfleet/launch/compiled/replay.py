"""The compiled loop of an agent with replay."""

from typing import Any

import jax
import jax.numpy as jnp

from qfleet.agents.algorithm import Algorithm
from qfleet.agents.assemble import make_layout
from qfleet.config.settings import Config
from qfleet.envs.in_jax.base import JaxEnv
from qfleet.launch.compiled.loop import CompiledLoop, LoopState
from qfleet.launch.compiled.table import DeviceTable
from qfleet.learners.update import LearnerState, Update
from qfleet.replay.items import Trajectory, n_step_transitions
from qfleet.replay.sequences import to_sequences
from qfleet.replay.table import Layout


def steps_per_item(config: Config, layout: Layout) -> int:
    return config.burn_in + layout.length if "s" in layout.pointers else config.n_step


class ReplayLoop(CompiledLoop):
    def __init__(
        self, config: Config, algorithm: Algorithm, env: JaxEnv, draws: int, platform: str = "cpu"
    ) -> None:
        """`draws` is the number of items in one call of the learner."""
        super().__init__(config, algorithm, env, Update(algorithm, config))
        layout = make_layout(algorithm)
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
        self, state: LoopState, steps: Trajectory, annealed: Any, calls: Any
    ) -> tuple[LoopState, dict[str, Any]]:
        state = state._replace(buffer=self.table.add(state.buffer, steps))
        learn = jax.jit(self._learn)
        metrics = jax.tree.map(jnp.zeros_like, jax.eval_shape(learn, state, annealed)[1])
        return jax.lax.fori_loop(0, calls, lambda _, x: learn(x[0], annealed), (state, metrics))

    def _learn(self, state: LoopState, annealed: Any) -> tuple[LoopState, dict[str, Any]]:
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
        if self._algorithm.agent.items == "sequences":
            items = to_sequences(steps, jnp.ones_like(steps.ended), self._config.burn_in, jnp)
            return items._replace(state=None if states is None else states[:, 0])
        rows, single_steps = jnp.arange(len(steps.ended)), self._algorithm.agent.steps()
        return n_step_transitions(steps, rows, rows * 0, self._config.n_step, single_steps)
