"""Acting, replay and learning as one function that JAX can compile."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from qfleet.agents.algorithm import Algorithm
from qfleet.envs.arrays import MASK
from qfleet.envs.jax_env import EnvState, JaxEnv
from qfleet.learners.dispatch import fused_call
from qfleet.learners.update import LearnerState, Transitions, Update
from qfleet.losses.returns import learned_reward, sum_window
from qfleet.messages import Params
from qfleet.replay.on_device import Buffer, DeviceTable, StoredSteps
from qfleet.settings.config import Config


class Acting(NamedTuple):
    """Each array has an axis for the environments first."""

    envs: EnvState
    frames: dict[str, jax.Array]
    score: jax.Array  # Of the episode so far.
    bonus: jax.Array  # Random where the environment explores, and otherwise 0.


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
    importance_exponent: Any
    calls: Any  # Of the learner, after each block.


class Totals(NamedTuple):
    episodes: Any
    score: Any  # Their sum.
    is_broken: dict[str, Any]  # For each thing that the environment gives: was it not finite?
    metrics: dict[str, Any]  # Of the last call.


class CompiledLoop:
    def __init__(self, config: Config, algorithm: Algorithm, env: JaxEnv, draws: int) -> None:
        """`draws` is the number of samples in one call of the learner."""
        self._config = config
        self._algorithm = algorithm
        self._spec = algorithm.spec
        self._env = env
        self.update = Update(algorithm, config)
        self._call = fused_call(self.update)
        self.table = DeviceTable(
            config.envs_per_actor,
            config.max_replay_size,
            config.n_step,
            config.priority_exponent,
            draws,
        )

    def begin(self, learner: LearnerState, seed: jax.Array) -> LoopState:
        count = self._config.envs_per_actor
        key, reset_key = jax.random.split(jax.random.PRNGKey(seed))
        envs = jax.vmap(self._env.begin)(jax.random.split(reset_key, count))
        frames = {
            name: x[:, None].repeat(self._config.frame_stack, axis=1)
            for name, x in self._flat(envs.observation).items()
        }
        acting = Acting(envs, frames, jnp.zeros(count), jnp.zeros((count, *self._spec.choices)))
        stack, number = jax.tree.map(lambda x: x[0], frames), jnp.float32(0)
        step = StoredSteps(stack, jnp.int32(0), number, number, jnp.bool_(False), stack)
        return LoopState(learner, self.table.empty(step), acting, key, jnp.int32(0))

    def run(self, state: LoopState, schedule: Schedule) -> tuple[LoopState, Totals]:
        """How blocks are split among runs changes nothing."""

        def block(index: jax.Array, carry: tuple[LoopState, Totals]) -> tuple[LoopState, Totals]:
            state, totals = self._collect(*carry, schedule.epsilon[index])
            exponent = schedule.importance_exponent[index]
            state, metrics = jax.lax.fori_loop(
                0,
                schedule.calls[index],
                lambda _, carry: self._learn(carry[0], exponent),
                (state, totals.metrics),
            )
            return state, totals._replace(metrics=metrics)

        metrics = jax.tree.map(jnp.zeros_like, jax.eval_shape(self._learn, state, 0.0)[1])
        is_broken = dict.fromkeys(["reward", *state.acting.frames], False)
        return jax.lax.fori_loop(
            0, schedule.blocks, block, (state, Totals(0, 0.0, is_broken, metrics))
        )

    def _collect(self, state: LoopState, totals: Totals, epsilon: Any) -> tuple[LoopState, Totals]:
        config, length = self._config, self._config.block_steps
        key, explore_key, bonus_key, act_key = jax.random.split(state.key, 4)
        shape = (length, *state.acting.bonus.shape)
        explores = jax.random.uniform(explore_key, shape[:2]) < epsilon
        # As in the actor: random numbers drown the values, though not a mask's minus infinity.
        bonuses = jax.random.uniform(bonus_key, shape) * explores[..., None] * 1e30
        redraws = (state.time + jnp.arange(length)) % config.exploration_hold == 0

        def step(acting: Acting, inputs: Any) -> Any:
            key, bonus, redraw = inputs
            acting = acting._replace(bonus=jnp.where(redraw, bonus, acting.bonus))
            return self._act(state.learner.params, acting, key)

        inputs = (jax.random.split(act_key, length), bonuses, redraws)
        acting, (steps, scores) = jax.lax.scan(step, state.acting, inputs)
        given = {"reward": [steps.reward]} | {n: [x, steps.s_tm1[n]] for n, x in steps.s_t.items()}
        totals = Totals(
            totals.episodes + steps.ended.sum(),
            totals.score + scores.sum(),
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
        values, scores = self._algorithm.choose(params, keys[0], acting.frames)
        actions = ((values if scores is None else scores) + acting.bonus).argmax(axis=-1)
        own_actions = jnp.asarray(self._spec.actions.table)[actions]
        envs, outcome = jax.vmap(self._env.advance)(keys[1:], acting.envs, own_actions)
        ended = outcome.terminated | outcome.truncated
        s_t = jax.tree.map(_pushed, acting.frames, self._flat(outcome.observation))
        frames = jax.tree.map(
            lambda stack, first: jax.vmap(jnp.where)(ended, first[:, None], stack),
            s_t,
            self._flat(envs.observation),
        )
        discount = jnp.float32(self._config.discount) * ~outcome.terminated
        step = StoredSteps(
            acting.frames, actions.astype(jnp.int32), outcome.reward, discount, ended, s_t
        )
        score = acting.score + outcome.reward
        return Acting(envs, frames, score * ~ended, acting.bonus), (step, score * ended)

    def _learn(self, state: LoopState, exponent: Any) -> tuple[LoopState, dict[str, Any]]:
        key, sample_key = jax.random.split(state.key)
        sample = self.table.sample(state.buffer, sample_key)
        # Dealt out like cards, so that each batch spans the whole table.
        keys, probabilities, batches = jax.tree.map(
            lambda x: x.reshape(self._config.batch_size, -1, *x.shape[1:]).swapaxes(0, 1),
            (sample.keys, sample.probabilities, _n_step(StoredSteps(**sample.data))),
        )
        learner, output = self._call(state.learner, batches, probabilities, exponent)
        buffer = self.table.update_priorities(state.buffer, keys.ravel(), output.priorities)
        return state._replace(learner=learner, buffer=buffer, key=key), output.metrics

    def _flat(self, nest: Any) -> dict[str, jax.Array]:
        flat = {field.name: field.pick(nest).astype(field.dtype) for field in self._spec.fields}
        return flat | ({MASK: nest[MASK] != 0} if self._spec.mask_source else {})


def _n_step(steps: StoredSteps) -> Transitions:
    """From sequences, [batch, n, ...], each cut at the end of its episode."""
    window, rows = (
        sum_window(steps.reward, steps.discount, steps.ended),
        jnp.arange(len(steps.ended)),
    )
    s_tm1, a_tm1 = jax.tree.map(lambda x: x[:, 0], (steps.s_tm1, steps.a_tm1))
    s_t = jax.tree.map(lambda x: x[rows, window.steps - 1], steps.s_t)
    return Transitions(s_tm1, a_tm1, window.r_t, window.discount_t, s_t)


def _pushed(stack: jax.Array, frame: jax.Array) -> jax.Array:
    return jnp.concatenate([stack[:, 1:], frame[:, None]], axis=1)
