"""The compiled form of the acting loop."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from qfleet.actors.exploration import repeat_lengths
from qfleet.actors.visits import Visits
from qfleet.agents.algorithm import Algorithm
from qfleet.config.settings import Config
from qfleet.envs.arrays import MASK
from qfleet.envs.in_jax.base import EnvState, JaxEnv
from qfleet.envs.masks import from_array
from qfleet.envs.spec import LAST_ACTION, LAST_REWARD, STATE, VISITED
from qfleet.messages import Params
from qfleet.replay.items import Trajectory


class Acting(NamedTuple):
    """Each array has an axis for the environments first."""

    envs: EnvState
    frames: dict[str, jax.Array]
    score: jax.Array  # Of the episode so far.
    noise: jax.Array  # Random where the environment explores, and otherwise 0.
    state: Any  # The agent's.
    hides_rewards: jax.Array  # In this episode, as an actor's `Context` does.
    side: jax.Array  # In self-play, -1 while the second player is to move. `score` is the first's.
    steps_left: jax.Array  # For which ez-greedy repeats `noise`.
    visits: Visits | None  # With a novelty bonus.


class CompiledActor:
    def __init__(self, config: Config, algorithm: Algorithm, env: JaxEnv) -> None:
        self._config = config
        self._algorithm = algorithm
        self._spec = algorithm.spec
        self._env = env
        self._has_sequences = algorithm.agent.items == "sequences"

    def begin(self, key: jax.Array) -> Acting:
        count = self._config.envs_per_actor
        envs = jax.vmap(self._env.begin)(jax.random.split(key, count))
        first = self._flat(envs.observation)
        visits = Visits.begin(first, jnp) if self._config.novelty_bonus else None
        frames = {
            name: x[:, None].repeat(self._config.frame_stack, axis=1)
            for name, x in (first | self._context(visits)).items()
        }
        shape, odd = self._algorithm.state_shape, jnp.arange(count) % 2 == 1
        zeros = jnp.zeros(count), jnp.zeros((count, *self._spec.choices))
        state, left = shape and jnp.zeros((count, *shape)), zeros[1][..., :1].astype(jnp.int32)
        return Acting(envs, frames, *zeros, state, odd, jnp.ones(count), left, visits)

    def block(
        self, params: Params, acting: Acting, key: jax.Array, time: jax.Array, epsilon: Any
    ) -> tuple[Acting, tuple[Trajectory, jax.Array]]:
        """What `step` gives, with an axis for time first. `time` counts the steps before."""
        config, length = self._config, self._config.block_steps
        explore_key, noise_key, act_key = jax.random.split(key, 3)
        shape = (length, *acting.noise.shape)
        epsilon = epsilon.reshape(-1, *[1] * (len(shape) - 3))  # Branches explore one by one.
        explores = jax.random.uniform(explore_key, shape[:-1]) < epsilon
        # As in the actor: random numbers drown the values, though not a mask's minus infinity.
        noise = jax.random.uniform(noise_key, shape) * explores[..., None] * 1e30
        redraws = (time + jnp.arange(length)) % config.exploration_hold == 0
        lengths = None
        if config.ez_greedy:
            uniform = jax.random.uniform(jax.random.fold_in(explore_key, 1), shape[:-1])
            lengths = (repeat_lengths(uniform, jnp) * explores)[..., None]

        def step(acting: Acting, inputs: Any) -> Any:
            key, noise, redraw, length = inputs
            if length is not None:
                redraw = acting.steps_left <= 0
                acting = acting._replace(
                    steps_left=jnp.where(redraw, length, acting.steps_left) - 1
                )
            acting = acting._replace(noise=jnp.where(redraw, noise, acting.noise))
            return self.step(params, acting, key)

        inputs = (jax.random.split(act_key, length), noise, redraws, lengths)
        return jax.lax.scan(step, acting, inputs)

    def step(self, params: Params, acting: Acting, key: jax.Array) -> Any:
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
        newest = self._flat(envs.observation)
        visits = acting.visits and acting.visits.after(newest, ended, jnp)
        counted = jax.tree.map(lambda *x: jax.vmap(jnp.where)(ended, *x), acting.visits, visits)
        context = self._context(counted, actions, outcome.reward * ~acting.hides_rewards)
        s_t = jax.tree.map(_pushed, acting.frames, self._flat(outcome.observation) | context)
        frames = jax.tree.map(
            lambda stack, first: jax.vmap(jnp.where)(ended, first[:, None], stack),
            s_t,
            newest | self._context(visits),
        )
        goes_on = ~outcome.terminated if outcome.discount is None else outcome.discount
        discount = jnp.float32(self._config.discount) * goes_on
        extras = (extras, acting.state if self._has_sequences else None)
        step = Trajectory(acting.frames, actions, outcome.reward, discount, ended, s_t, extras)
        score, hides = acting.score + acting.side * outcome.reward, acting.hides_rewards ^ ended
        left = jax.vmap(jnp.multiply)(acting.steps_left, ~ended)
        side = jnp.where(ended, 1, jnp.where(goes_on < 0, -acting.side, acting.side))
        after = Acting(envs, frames, score * ~ended, acting.noise, state, hides, side, left, visits)
        return after, (step, score * ended)

    def _flat(self, nest: Any) -> dict[str, jax.Array]:
        flat = {field.name: field.pick(nest).astype(field.dtype) for field in self._spec.fields}
        if self._spec.mask_source:
            parts = jax.tree.leaves(nest[MASK])
            masks = jnp.hstack(parts) if parts[1:] else parts[0]
            layout = "dimensions" if parts[1:] else self._spec.mask_layout
            flat[MASK] = from_array(self._spec.actions, masks, layout)
        return flat

    def _context(self, visits: Visits | None, actions: Any = -1, rewards: Any = 0) -> Any:
        """What an actor's `Context` adds."""
        count, added = self._config.envs_per_actor, {VISITED: visits.distinct} if visits else {}
        if self._algorithm.state_shape:
            added[LAST_ACTION] = jnp.full((count, *self._spec.choices[:-1]), actions, jnp.int32)
            added[LAST_REWARD] = jnp.full(count, rewards, jnp.float32)
        return added


def _pushed(stack: jax.Array, frame: jax.Array) -> jax.Array:
    return jnp.concatenate([stack[:, 1:], frame[:, None]], axis=1)
