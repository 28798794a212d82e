"""Environments in JAX whose right values can be worked out by hand."""

import jax
import jax.numpy as jnp
from flax import struct
from gymnax.environments import environment, spaces


@struct.dataclass
class Params(environment.EnvParams):
    max_steps_in_episode: int = 100


class Ladder(environment.Environment):
    """Shows its step, and pays 1, 2, 3... It ends after `length` steps, or at its time limit."""

    def __init__(self, length=4, poison=None):
        self.length, self.poison = length, poison

    @property
    def default_params(self):
        return Params()

    def reset_env(self, key, params):
        return jnp.zeros(1), environment.EnvState(time=0)

    def step_env(self, key, state, action, params):
        time = state.time + 1
        done = (time >= self.length) | (time >= params.max_steps_in_episode)
        reward = jnp.where(time == (self.poison or -1), jnp.nan, time)
        return jnp.float32(time)[None], environment.EnvState(time=time), reward, done, {}

    def action_space(self, params):
        return spaces.Discrete(2)

    def observation_space(self, params):
        return spaces.Box(0, 100, (1,))


def cut_short():
    return Ladder(length=99), Params(max_steps_in_episode=4)


def as_long_as_its_seed(seed):
    return Ladder(length=seed + 2)


def without_a_limit():
    return _Ending(lambda time, _: time >= 4), environment.EnvParams()


def one_short():
    return _Ending(lambda time, limit: time >= limit - 1), Params(max_steps_in_episode=4)


class _Ending(Ladder):
    def __init__(self, is_done):
        super().__init__()
        self.is_done = is_done

    def step_env(self, key, state, action, params):
        observation, state, reward, _, info = super().step_env(key, state, action, params)
        return (
            observation,
            state,
            reward,
            self.is_done(state.time, params.max_steps_in_episode),
            info,
        )


class Doors(Ladder):
    """One step. Action i pays i, but only the first two of three are allowed."""

    def reset_env(self, key, params):
        shown = {"place": jnp.int32(1), "action_mask": jnp.array([1.0, 1.0, 0.0])}
        return shown, environment.EnvState(time=0)

    def step_env(self, key, state, action, params):
        return *self.reset_env(key, params), action, True, {}

    def action_space(self, params):
        return spaces.Discrete(3)

    def observation_space(self, params):
        return spaces.Dict({"place": spaces.Discrete(2), "action_mask": spaces.Box(0, 1, (3,))})


@struct.dataclass
class CueState(environment.EnvState):
    answer: int


class Cue(Ladder):
    """Shows -1 or 1, and pays 1 if the third action repeats it."""

    def reset_env(self, key, params):
        answer = jax.random.randint(key, (), 0, 2)
        return jnp.float32([2 * answer - 1]), CueState(time=0, answer=answer)

    def step_env(self, key, state, action, params):
        done = state.time == 2
        reward = jnp.float32(done & (action == state.answer))
        return jnp.zeros(1), state.replace(time=state.time + 1), reward, done, {}


class Aim(Ladder):
    """One step, which costs the distance from the action to (1, -1)."""

    def step_env(self, key, state, action, params):
        return jnp.zeros(1), state, -jnp.abs(action - jnp.array([1, -1])).sum(), True, {}

    def action_space(self, params):
        return spaces.Box(-1.0, 1.0, (2,))
