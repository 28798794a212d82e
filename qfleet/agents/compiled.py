"""Acting, replay and learning as one function that JAX can compile."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from qfleet.actors.forward import STATE
from qfleet.agents.algorithm import Algorithm
from qfleet.agents.assemble import make_layout
from qfleet.envs.arrays import MASK
from qfleet.envs.jax_env import EnvState, JaxEnv
from qfleet.envs.spec import LAST_ACTION, LAST_REWARD
from qfleet.learners.dispatch import fused_call
from qfleet.learners.update import LearnerState, Update
from qfleet.losses.returns import learned_reward
from qfleet.messages import Params
from qfleet.replay.items import Trajectory, n_step_transitions
from qfleet.replay.on_device import Buffer, DeviceTable
from qfleet.replay.sequences import to_sequences
from qfleet.replay.table import Layout
from qfleet.settings.config import Config


class Acting(NamedTuple):
    """Each array has an axis for the environments first."""

    envs: EnvState
    frames: dict[str, jax.Array]
    score: jax.Array  # Of the episode so far.
    noise: jax.Array  # Random where the environment explores, and otherwise 0.
    state: Any  # The agent's.
    hides_rewards: jax.Array  # In this episode, as an actor's `Context` does.


class LoopState(NamedTuple):
    learner: LearnerState
    buffer: Buffer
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


def steps_per_item(config: Config, layout: Layout) -> int:
    return config.burn_in + layout.length if "s" in layout.pointers else config.n_step


class CompiledLoop:
    def __init__(
        self, config: Config, algorithm: Algorithm, env: JaxEnv, draws: int, platform: str = "cpu"
    ) -> None:
        """`draws` is the number of items in one call of the learner."""
        self._config = config
        self._algorithm = algorithm
        self._spec = algorithm.spec
        self._env = env
        self.update = Update(algorithm, config)
        self._call = fused_call(self.update)
        layout = make_layout(algorithm)
        self._has_sequences = algorithm.agent.items == "sequences"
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
        count = self._config.envs_per_actor
        key, reset_key = jax.random.split(jax.random.PRNGKey(seed))
        envs = jax.vmap(self._env.begin)(jax.random.split(reset_key, count))
        frames = {
            name: x[:, None].repeat(self._config.frame_stack, axis=1)
            for name, x in self._shown(envs.observation).items()
        }
        shape, odd = self._algorithm.state_shape, jnp.arange(count) % 2 == 1
        zeros = jnp.zeros(count), jnp.zeros((count, *self._spec.choices))
        acting = Acting(envs, frames, *zeros, shape and jnp.zeros((count, *shape)), odd)
        steps = jax.eval_shape(self._act, learner.params, acting, key)[1][0]
        step = jax.tree.map(lambda x: jnp.zeros(x.shape[1:], x.dtype), steps)
        return LoopState(learner, self.table.empty(step), acting, key, jnp.int32(0))

    def padded(self, state: LoopState) -> LoopState:
        """Fills the first burn-in of an empty table, so that the first steps are trained too."""
        if not self._config.burn_in:
            return state
        step = self._act(state.learner.params, state.acting, state.key)[1][0]
        steps = jax.tree.map(lambda x: x[:, None].repeat(self._config.burn_in, axis=1), step)
        return state._replace(buffer=self.table.add(state.buffer, steps))

    def run(self, state: LoopState, schedule: Schedule) -> tuple[LoopState, Totals]:
        """How blocks are split among runs changes nothing."""

        def block(index: jax.Array, carry: tuple[LoopState, Totals]) -> tuple[LoopState, Totals]:
            state, totals = self._collect(*carry, schedule.epsilon[index])
            annealed = schedule.annealed[index]
            state, metrics = jax.lax.fori_loop(
                0,
                schedule.calls[index],
                lambda _, carry: self._learn(carry[0], annealed),
                (state, totals.metrics),
            )
            return state, totals._replace(metrics=metrics)

        metrics = jax.tree.map(jnp.zeros_like, jax.eval_shape(self._learn, state, jnp.ones(2))[1])
        is_broken = dict.fromkeys(["reward", *state.acting.frames], False)
        return jax.lax.fori_loop(
            0, schedule.blocks, block, (state, Totals(0, 0.0, jnp.zeros(2), is_broken, metrics))
        )

    def _collect(self, state: LoopState, totals: Totals, epsilon: Any) -> tuple[LoopState, Totals]:
        config, length = self._config, self._config.block_steps
        key, explore_key, noise_key, act_key = jax.random.split(state.key, 4)
        shape = (length, *state.acting.noise.shape)
        epsilon = epsilon.reshape(-1, *[1] * (len(shape) - 3))  # Branches explore one by one.
        explores = jax.random.uniform(explore_key, shape[:-1]) < epsilon
        # As in the actor: random numbers drown the values, though not a mask's minus infinity.
        noise = jax.random.uniform(noise_key, shape) * explores[..., None] * 1e30
        redraws = (state.time + jnp.arange(length)) % config.exploration_hold == 0

        def step(acting: Acting, inputs: Any) -> Any:
            key, noise, redraw = inputs
            acting = acting._replace(noise=jnp.where(redraw, noise, acting.noise))
            return self._act(state.learner.params, acting, key)

        inputs = (jax.random.split(act_key, length), noise, redraws)
        acting, (steps, scores) = jax.lax.scan(step, state.acting, inputs)
        given = {"reward": [steps.reward]} | {n: [x, steps.s_tm1[n]] for n, x in steps.s_t.items()}
        low, high = totals.reward_range
        totals = Totals(
            totals.episodes + steps.ended.sum(),
            totals.score + scores.sum(),
            jnp.array(
                [jnp.minimum(low, steps.reward.min()), jnp.maximum(high, steps.reward.max())]
            ),
            {n: totals.is_broken[n] | ~jnp.isfinite(jnp.stack(x)).all() for n, x in given.items()},
            totals.metrics,
        )
        reward = learned_reward(steps.reward, config.reward_clip, config.reward_scale)
        rows = jax.tree.map(lambda x: x.swapaxes(0, 1), steps._replace(reward=reward))
        buffer = self.table.add(state.buffer, rows)
        return LoopState(state.learner, buffer, acting, key, state.time + length), totals

    def _act(self, params: Params, acting: Acting, key: jax.Array) -> Any:
        """Also gives the transitions, and the score of each episode that ended."""
        keys = jax.random.split(key, len(acting.score) + 1)
        given = acting.frames if acting.state is None else acting.frames | {STATE: acting.state}
        values, scores, state, extras = self._algorithm.choose(params, keys[0], given)
        actions = ((values if scores is None else scores) + acting.noise).argmax(-1).astype("int32")
        spec = self._spec.actions
        index = (jnp.arange(len(spec.sizes)), actions) if spec.branched else actions
        own_actions = jnp.asarray(spec.table)[index].reshape(len(actions), *spec.shape)
        envs, outcome = jax.vmap(self._env.advance)(keys[1:], acting.envs, own_actions)
        ended = outcome.terminated | outcome.truncated
        shown = self._shown(outcome.observation, actions, outcome.reward * ~acting.hides_rewards)
        s_t = jax.tree.map(_pushed, acting.frames, shown)
        frames = jax.tree.map(
            lambda stack, first: jax.vmap(jnp.where)(ended, first[:, None], stack),
            s_t,
            self._shown(envs.observation),
        )
        discount = jnp.float32(self._config.discount) * ~outcome.terminated
        extras = (extras, acting.state if self._has_sequences else None)
        step = Trajectory(acting.frames, actions, outcome.reward, discount, ended, s_t, extras)
        score, hides = acting.score + outcome.reward, acting.hides_rewards ^ ended
        return Acting(envs, frames, score * ~ended, acting.noise, state, hides), (
            step,
            score * ended,
        )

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
        if self._has_sequences:
            items = to_sequences(steps, jnp.ones_like(steps.ended), self._config.burn_in, jnp)
            return items._replace(state=None if states is None else states[:, 0])
        rows, single_steps = jnp.arange(len(steps.ended)), self._algorithm.agent.steps()
        return n_step_transitions(steps, rows, rows * 0, self._config.n_step, single_steps)

    def _shown(self, nest: Any, actions: Any = -1, rewards: Any = 0) -> dict[str, jax.Array]:
        flat = {field.name: field.pick(nest).astype(field.dtype) for field in self._spec.fields}
        count = self._config.envs_per_actor
        if self._spec.mask_source and self._spec.actions.branched:
            exists, given = self._spec.actions.exists, jnp.hstack(jax.tree.leaves(nest[MASK]))
            flat[MASK] = jnp.zeros((count, *exists.shape), bool).at[:, exists].set(given != 0)
        elif self._spec.mask_source:
            flat[MASK] = nest[MASK] != 0
        if self._algorithm.state_shape:
            flat[LAST_ACTION] = jnp.full((count, *self._spec.choices[:-1]), actions, jnp.int32)
            flat[LAST_REWARD] = jnp.full(count, rewards, jnp.float32)
        return flat


def _pushed(stack: jax.Array, frame: jax.Array) -> jax.Array:
    return jnp.concatenate([stack[:, 1:], frame[:, None]], axis=1)
