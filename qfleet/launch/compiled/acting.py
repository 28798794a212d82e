"""The acting loop as a JAX program, for environments that are written in JAX."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from qfleet.actors.carry import Arrays, Carry, Tally, pushed, where_rows
from qfleet.actors.exploration import for_each_choice, repeat_lengths
from qfleet.agents.algorithm import Algorithm
from qfleet.config.settings import Config
from qfleet.envs.actions import from_array
from qfleet.envs.adapters.in_jax import EnvState, JaxEnv
from qfleet.envs.arrays import MASK
from qfleet.messages import Params
from qfleet.replay.items import Trajectory

# A step of each environment, and the return of each episode that it ended, or else 0.
Played = tuple[Trajectory, jax.Array]


class Acting(NamedTuple):
    """The state of a `CompiledActor`. Each array has an axis for the environments first."""

    envs: EnvState
    carry: Carry
    tally: Tally
    noise: jax.Array  # Random where the environment explores, and otherwise 0.
    steps_left: jax.Array  # For which ez-greedy repeats `noise`.


class CompiledActor:
    """Explores as an `Actor` does, in pure functions."""

    def __init__(self, config: Config, algorithm: Algorithm, env: JaxEnv) -> None:
        self._config = config
        self._algorithm = algorithm
        self._spec = algorithm.spec
        self._inputs = algorithm.inputs
        self._env = env
        self._has_sequences = algorithm.learns_from_sequences

    def begin(self, key: jax.Array) -> Acting:
        count, choices = self._config.envs_per_actor, self._spec.choices
        envs = jax.vmap(self._env.begin)(jax.random.split(key, count))
        return Acting(
            envs,
            Carry.begin(self._inputs, self._flat(envs.observation), hides_rewards=True, xp=jnp),
            Tally.begin(count, jnp),
            noise=jnp.zeros((count, *choices)),
            steps_left=jnp.zeros((count, *choices[:-1], 1), jnp.int32),
        )

    def block(
        self, params: Params, acting: Acting, key: jax.Array, time: jax.Array, epsilon: jax.Array
    ) -> tuple[Acting, Played]:
        """Plays a block of steps, which get an axis for time first. `time` counts those before."""
        config, length = self._config, self._config.block_steps
        explore_key, noise_key, act_key = jax.random.split(key, 3)
        shape = (length, *acting.noise.shape)
        epsilon = for_each_choice(epsilon, acting.noise.shape)
        explores = jax.random.uniform(explore_key, shape[:-1]) < epsilon
        # As in the actor: random numbers drown the values, though not a mask's minus infinity.
        noise = jax.random.uniform(noise_key, shape) * explores[..., None] * 1e30
        redraws = (time + jnp.arange(length)) % config.exploration_hold == 0
        repeats = None
        if config.ez_greedy:
            uniform = jax.random.uniform(jax.random.fold_in(explore_key, 1), shape[:-1])
            repeats = (repeat_lengths(uniform, jnp) * explores)[..., None]

        def step(acting: Acting, drawn: tuple[Any, ...]) -> tuple[Acting, Played]:
            key, noise, redraw, repeat = drawn
            if repeat is not None:
                redraw = acting.steps_left <= 0
                steps_left = jnp.where(redraw, repeat, acting.steps_left) - 1
                acting = acting._replace(steps_left=steps_left)
            acting = acting._replace(noise=jnp.where(redraw, noise, acting.noise))
            return self.step(params, acting, key)

        drawn = (jax.random.split(act_key, length), noise, redraws, repeats)
        return jax.lax.scan(step, acting, drawn)

    def step(self, params: Params, acting: Acting, key: jax.Array) -> tuple[Acting, Played]:
        before = acting.carry
        keys = jax.random.split(key, len(acting.noise) + 1)
        choice = self._algorithm.choose(params, keys[0], before.shown)
        scores = choice.values if choice.scores is None else choice.scores
        actions = (scores + acting.noise).argmax(-1).astype(jnp.int32)
        envs, outcome = jax.vmap(self._env.advance)(keys[1:], acting.envs, self._own(actions))
        reward, ended = outcome.reward, outcome.terminated | outcome.truncated
        goes_on = ~outcome.terminated if outcome.discount is None else outcome.discount

        # An environment that has ended already shows its next episode.
        newest = self._flat(envs.observation)
        amounts = jnp.array([outcome.info[key] for key in self._env.measured]).T
        carry, at_end = before.counting(amounts, ended, xp=jnp).advance(
            self._inputs, actions, reward, newest, ended, choice.state, jnp
        )
        reached = self._flat(outcome.observation)
        for name, final in at_end.items():
            reached[name] = where_rows(ended, final, carry.kept[name], jnp)
        s_t = {name: pushed(before.frames[name], x, xp=jnp) for name, x in reached.items()}
        discount = jnp.float32(self._config.discount) * goes_on
        if self._config.truncation_ends:
            discount *= ~ended
        extras = (choice.extras, before.state if self._has_sequences else None)
        step = Trajectory(before.frames, actions, reward, discount, ended, s_t, extras)

        tally = acting.tally.after(reward, goes_on, jnp)
        steps_left = where_rows(ended, 0, acting.steps_left, jnp)
        after = Acting(envs, carry, tally.restarted(ended, jnp), acting.noise, steps_left)
        return after, (step, tally.earned * ended)

    def _own(self, indices: jax.Array) -> jax.Array:
        """The environment's own actions."""
        actions = self._spec.actions
        place = (jnp.arange(len(actions.sizes)), indices) if actions.branched else indices
        return jnp.asarray(actions.table)[place].reshape(len(indices), *actions.shape)

    def _flat(self, nest: Any) -> Arrays:
        flat = {field.name: field.pick(nest).astype(field.dtype) for field in self._spec.fields}
        if self._spec.mask_source:
            parts = jax.tree.leaves(nest[MASK])
            if len(parts) > 1:
                flat[MASK] = from_array(self._spec.actions, jnp.hstack(parts), "dimensions")
            else:
                flat[MASK] = from_array(self._spec.actions, parts[0], self._spec.mask_layout)
        return flat
