"""Environments written in JAX, with gymnax's interface."""

from typing import Any, NamedTuple

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, VectorEnv

from qfleet.errors import InputError
from qfleet.system.backends import host_cpu

_NO_LIMIT = 2**31 - 1


class EnvState(NamedTuple):
    observation: Any
    state: Any
    time: jax.Array
    last_action: Any


class Outcome(NamedTuple):
    observation: Any  # Before any reset.
    reward: jax.Array
    terminated: jax.Array
    truncated: jax.Array


class JaxEnv(gymnasium.Env[Any, Any]):
    """Pure functions for the compiled loop, and Gymnasium's methods for everything else."""

    def __init__(self, env: Any, params: Any = None, sticky: float = 0, dtype: Any = None) -> None:
        """`dtype` replaces that of the observations."""
        if not hasattr(type(env), "step_env"):
            raise InputError(
                f"{type(env).__name__} has no step_env and reset_env of its own, and its step "
                "would hide the end of each episode. Give the environment without wrappers."
            )
        self._env = env
        self._params = env.default_params if params is None else params
        self._sticky, self._dtype = sticky, dtype
        self._key: Any = _key_on_cpu(0)
        self._advance = jax.jit(self._advance_one)
        self.observation_space = _space(env.observation_space(self._params), dtype)
        self.action_space = _space(env.action_space(self._params))

    def begin(self, key: jax.Array) -> EnvState:
        observation, state = self._env.reset_env(key, self._params)
        nothing = np.zeros(self.action_space.shape or (), self.action_space.dtype)
        return _strongly_typed(EnvState(self._shown(observation), state, jnp.int32(0), nothing))

    def advance(self, key: jax.Array, now: EnvState, action: jax.Array) -> tuple[EnvState, Outcome]:
        """One step, and a reset if it ends the episode."""
        step_key, reset_key = jax.random.split(key)
        after, outcome = self._advance_one(step_key, now, action)
        ended = outcome.terminated | outcome.truncated
        fresh = self.begin(reset_key)
        after = jax.tree.map(lambda x, y: jnp.where(ended, x, y), fresh, after)
        return _strongly_typed(after), outcome

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        self._key, key = jax.random.split(self._key if seed is None else _key_on_cpu(seed))
        self._now = jax.jit(self.begin)(key)
        return jax.device_get(self._now.observation), {}

    def step(self, action: Any) -> Any:
        self._key, key = jax.random.split(self._key)
        self._now, outcome = self._advance(key, self._now, action)
        return *jax.device_get(outcome), {}

    def _advance_one(self, key: jax.Array, now: EnvState, action: Any) -> tuple[EnvState, Outcome]:
        action = jnp.asarray(action, now.last_action.dtype)
        if self._sticky:
            key, sticky_key = jax.random.split(key)
            sticks = jax.random.bernoulli(sticky_key, self._sticky)
            action = jnp.where(sticks, now.last_action, action)
        observation, state, reward, done, _ = self._env.step_env(
            key, now.state, action, self._params
        )
        terminated, limit = done, _NO_LIMIT
        if hasattr(self._params, "max_steps_in_episode"):
            # Before 1.0, gymnax counts the time limit as an end like any other. XLA computes
            # what the two steps share only once.
            unlimited = self._params.replace(max_steps_in_episode=_NO_LIMIT)
            terminated = self._env.step_env(key, now.state, action, unlimited)[3]
            if (steps := float(self._params.max_steps_in_episode)) > 1:
                limit = int(min(steps, limit))  # gymnax's base class says 1, to no effect.
        observation, time = self._shown(observation), now.time + 1
        reward = jnp.asarray(reward, jnp.float32).reshape(())
        terminated, done = (jnp.asarray(x, bool).reshape(()) for x in (terminated, done))
        outcome = Outcome(observation, reward, terminated, (done & ~terminated) | (time >= limit))
        return EnvState(observation, state, time, action), outcome

    def _shown(self, observation: Any) -> Any:
        return observation.astype(self._dtype) if self._dtype else observation


class JaxEnvs(VectorEnv):
    """Many copies, stepped by one call on the CPU."""

    def __init__(self, env: JaxEnv, count: int) -> None:
        def advance(key: jax.Array, now: EnvState, actions: Any) -> Any:
            keys = jax.random.split(key, count + 1)
            return keys[0], *jax.vmap(env.advance)(keys[1:], now, actions)

        def begin(key: jax.Array) -> Any:
            keys = jax.random.split(key, count + 1)
            return keys[0], jax.vmap(env.begin)(keys[1:])

        self._begin, self._advance = jax.jit(begin), jax.jit(advance)
        self.num_envs = count
        self.metadata = {"autoreset_mode": AutoresetMode.SAME_STEP}

    def reset(self, *, seed: Any = None, options: Any = None) -> Any:
        self._key, self._now = self._begin(_key_on_cpu(seed or 0))
        return jax.tree.map(np.asarray, self._now.observation), {}

    def step(self, actions: np.ndarray) -> Any:
        self._key, self._now, outcome = self._advance(self._key, self._now, actions)
        shown, (last, *results) = jax.tree.map(np.asarray, (self._now.observation, outcome))
        ended = np.flatnonzero(results[1] | results[2])
        finals = {i: jax.tree.map(lambda x, i=i: x[i], last) for i in ended}
        return shown, *results, {"final_obs": finals}


def _strongly_typed(nest: Any) -> Any:
    """A Python number in a state would otherwise have the next step compiled once more."""
    return jax.tree.map(lambda x: jax.lax.convert_element_type(x, jnp.result_type(x)), nest)


def _key_on_cpu(seed: int) -> jax.Array:
    """Computation follows its key, so stepping from Python never touches an accelerator."""
    return jax.device_put(np.array([0, seed], np.uint32), host_cpu())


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
