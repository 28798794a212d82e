"""Environments with gymnax's interface. Its ids include some of Gymnasium's and MinAtar's."""

import dataclasses
import functools
import re
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import spaces

from qfleet.config.settings import Config, is_minatar
from qfleet.envs.adapters.in_jax import EnvState, JaxEnv, JaxStep
from qfleet.envs.adapters.interface import AdapterOptions, Env, Maker, import_without_drawing
from qfleet.errors import InputError, unknown_name

_NO_LIMIT = 2**31 - 1
_MINATAR_STICKY_ACTIONS = 0.1  # As in MinAtar itself; gymnax leaves them out.


def find(env_id: str, config: Config) -> Maker:
    return Maker(functools.partial(_make, env_id, config.sticky_actions))


def adapt(env: Any, options: AdapterOptions) -> Env:
    """Takes an environment, or a pair of one and its parameters."""
    return GymnaxEnv(*env) if isinstance(env, tuple) else GymnaxEnv(env)


def _make(name: str, sticky: float | None, /, **keywords: Any) -> "GymnaxEnv":
    """A keyword sets the environment's parameter of that name, or else goes to its class."""
    gymnax = import_without_drawing("gymnax", "compiled")
    own_name, options = name, {}
    if found := re.fullmatch(r"MinAtar/(\w+)-v([01])", name):
        own_name, options = f"{found[1]}-MinAtar", {"use_minimal_action_set": found[2] == "1"}
    if own_name not in gymnax.registered_envs:
        error = unknown_name("gymnax environment", name, gymnax.registered_envs)
        raise InputError(f"{error} Others need launch=local.")
    keywords.pop("render_mode", None)  # A video shows the observations, if they are images.
    names = {field.name for field in dataclasses.fields(gymnax.make(own_name, **options)[1])}
    options |= {key: x for key, x in keywords.items() if key not in names}
    env, params = gymnax.make(own_name, **options)
    params = params.replace(**{key: x for key, x in keywords.items() if key in names})
    if is_minatar(name):
        return GymnaxEnv(env, params, _MINATAR_STICKY_ACTIONS if sticky is None else sticky, bool)
    return GymnaxEnv(env, params)


class _GymnaxState(NamedTuple):
    own: Any
    time: jax.Array
    last_action: Any


class GymnaxEnv(JaxEnv):
    """A gymnax environment, with time limits told from ends, and with optional sticky actions."""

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
        return EnvState(self._shown(observation), _GymnaxState(state, jnp.int32(0), nothing))

    def _step(self, key: jax.Array, state: _GymnaxState, action: jax.Array) -> tuple[Any, JaxStep]:
        if self._sticky:
            key, sticky_key = jax.random.split(key)
            sticks = jax.random.bernoulli(sticky_key, self._sticky)
            action = jnp.where(sticks, state.last_action, action)
        observation, own, reward, done, info = self._env.step_env(
            key, state.own, action, self._params
        )
        terminated, limit = done, _NO_LIMIT
        if hasattr(self._params, "max_steps_in_episode"):
            # Before 1.0, gymnax counts the time limit as an end like any other. XLA computes
            # what the two steps share only once.
            unlimited = self._params.replace(max_steps_in_episode=_NO_LIMIT)
            terminated = self._env.step_env(key, state.own, action, unlimited)[3]
            steps = float(self._params.max_steps_in_episode)
            if steps > 1:
                limit = int(min(steps, limit))  # gymnax's base class says 1, to no effect.
        time, terminated = state.time + 1, jnp.asarray(terminated, bool)
        truncated = (jnp.asarray(done, bool) & ~terminated) | (time >= limit)
        outcome = JaxStep(self._shown(observation), reward, terminated, truncated, None, info)
        return _GymnaxState(own, time, action), outcome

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
