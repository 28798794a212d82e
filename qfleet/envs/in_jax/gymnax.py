"""Environments with gymnax's interface."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import spaces

from qfleet.envs.in_jax.base import EnvState, JaxEnv, Outcome
from qfleet.errors import InputError

_NO_LIMIT = 2**31 - 1


class _State(NamedTuple):
    own: Any
    time: jax.Array
    last_action: Any


class GymnaxEnv(JaxEnv):
    def __init__(self, env: Any, params: Any = None, sticky: float = 0, dtype: Any = None) -> None:
        """`dtype` replaces that of the observations."""
        if not hasattr(type(env), "step_env"):
            raise InputError(
                f"{type(env).__name__} has no step_env and reset_env of its own, and its step "
                "would hide the end of each episode. Give the environment without wrappers."
            )
        super().__init__()
        self._env = env
        self._params = env.default_params if params is None else params
        self._sticky, self._dtype = sticky, dtype
        self.observation_space = _space(env.observation_space(self._params), dtype)
        self.action_space = _space(env.action_space(self._params))

    def _reset(self, key: jax.Array) -> EnvState:
        observation, state = self._env.reset_env(key, self._params)
        nothing = np.zeros(self.action_space.shape or (), self.action_space.dtype)
        return EnvState(self._shown(observation), _State(state, jnp.int32(0), nothing))

    def _step(self, key: jax.Array, state: _State, action: jax.Array) -> tuple[Any, Outcome]:
        if self._sticky:
            key, sticky_key = jax.random.split(key)
            sticks = jax.random.bernoulli(sticky_key, self._sticky)
            action = jnp.where(sticks, state.last_action, action)
        observation, own, reward, done, _ = self._env.step_env(key, state.own, action, self._params)
        terminated, limit = done, _NO_LIMIT
        if hasattr(self._params, "max_steps_in_episode"):
            # Before 1.0, gymnax counts the time limit as an end like any other. XLA computes
            # what the two steps share only once.
            unlimited = self._params.replace(max_steps_in_episode=_NO_LIMIT)
            terminated = self._env.step_env(key, state.own, action, unlimited)[3]
            if (steps := float(self._params.max_steps_in_episode)) > 1:
                limit = int(min(steps, limit))  # gymnax's base class says 1, to no effect.
        time, terminated = state.time + 1, jnp.asarray(terminated, bool)
        truncated = (jnp.asarray(done, bool) & ~terminated) | (time >= limit)
        outcome = Outcome(self._shown(observation), reward, terminated, truncated)
        return _State(own, time, action), outcome

    def _shown(self, observation: Any) -> Any:
        return observation.astype(self._dtype) if self._dtype else observation


def _space(space: Any, dtype: Any = None) -> spaces.Space[Any]:
    if isinstance(space, spaces.Space):
        return space
    if hasattr(space, "n"):
        return spaces.Discrete(space.n)
    if hasattr(space, "low"):
        shape = tuple(np.atleast_1d(space.shape).astype(int).tolist())
        low, high = (np.broadcast_to(edge, shape) for edge in (space.low, space.high))
        dtype = np.dtype(dtype or space.dtype)
        return spaces.Box(low.astype(dtype), high.astype(dtype), shape, dtype.type)
    if isinstance(space.spaces, dict):
        return spaces.Dict({name: _space(part) for name, part in space.spaces.items()})
    return spaces.Tuple([_space(part) for part in space.spaces])
