"""`JaxEnv`, the one form to which the adapters of gymnax, pgx and Jumanji bring their kinds."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv

from qfleet.envs.spec import DISCOUNT
from qfleet.system.backends import host_cpu
from qfleet.system.xla import jit_for_one_thread, jit_for_rare_calls


class EnvState(NamedTuple):
    """What one copy shows now, and the library's own state of it."""

    observation: Any
    state: Any


class JaxStep(NamedTuple):
    """The outcome of one action in one copy."""

    observation: Any  # Before any reset.
    reward: jax.Array
    terminated: jax.Array
    truncated: jax.Array
    discount: jax.Array | None = None  # In self-play: -1 if the turn passes, and 0 at the end.
    info: Mapping[str, Any] = {}


class JaxEnv(gymnasium.Env[Any, Any]):
    """An environment written in JAX.

    `begin` and `advance` are pure functions for the compiled loop, and Gymnasium's methods serve
    everything else. A subclass gives the spaces, `_reset` and `_step`.
    """

    players: tuple[str, ...] = ()  # In self-play.
    measured: tuple[str, ...] = ()  # The entries of a step's info that are passed on.

    def __init__(self) -> None:
        self._key: Any = key_on_cpu(0)
        self._jitted_begin = jax.jit(splitting(self.begin))
        self._jitted_step = jax.jit(splitting(self._typed_step))

    def begin(self, key: jax.Array) -> EnvState:
        return _strongly_typed(self._reset(key))

    def advance(self, key: jax.Array, now: EnvState, action: jax.Array) -> tuple[EnvState, JaxStep]:
        """One step, and a reset if it ends the episode."""
        step_key, reset_key = jax.random.split(key)
        after, outcome = self._typed_step(step_key, now, action)
        ended = outcome.terminated | outcome.truncated
        fresh = self.begin(reset_key)
        after = jax.tree.map(lambda x, y: jnp.where(ended, x, y), fresh, after)
        return _strongly_typed(after), outcome

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        self._key, self._now = self._jitted_begin(self._key if seed is None else key_on_cpu(seed))
        return jax.device_get(self._now.observation), {}

    def step(self, action: Any) -> Any:
        self._key, (self._now, outcome) = self._jitted_step(self._key, self._now, action)
        *results, discount, info = jax.device_get(outcome)
        return *results, _info(discount) | info

    def _reset(self, key: jax.Array) -> EnvState:
        raise NotImplementedError

    def _step(self, key: jax.Array, state: Any, action: jax.Array) -> tuple[Any, JaxStep]:
        raise NotImplementedError

    def _typed_step(self, key: jax.Array, now: EnvState, action: Any) -> tuple[EnvState, JaxStep]:
        dtype = jax.dtypes.canonicalize_dtype(self.action_space.dtype)
        state, outcome = self._step(key, now.state, jnp.asarray(action, dtype))
        observation, reward, *ends, discount, info = outcome
        info = {key: jnp.asarray(info[key], jnp.float32) for key in self.measured if key in info}
        reward = jnp.asarray(reward, jnp.float32).reshape(())
        terminated, truncated = (jnp.asarray(x, bool).reshape(()) for x in ends)
        outcome = JaxStep(observation, reward, terminated, truncated, discount, info)
        return _strongly_typed(EnvState(observation, state)), outcome


class JaxEnvs(VectorEnv):
    """Many copies, stepped by one call on the CPU."""

    def __init__(self, env: JaxEnv, count: int) -> None:
        def advance(key: jax.Array, now: EnvState, actions: Any) -> Any:
            keys = jax.random.split(key, count + 1)
            return keys[0], *jax.vmap(env.advance)(keys[1:], now, actions)

        def begin(key: jax.Array) -> Any:
            keys = jax.random.split(key, count + 1)
            return keys[0], jax.vmap(env.begin)(keys[1:])

        self._begin, self._advance = jit_for_rare_calls(begin), jit_for_one_thread(advance)
        self.num_envs = count
        self.metadata = {"autoreset_mode": AutoresetMode.SAME_STEP}

    def reset(self, *, seed: Any = None, options: Any = None) -> Any:
        self._key, self._now = self._begin(key_on_cpu(seed or 0))
        return jax.tree.map(np.asarray, self._now.observation), {}

    def step(self, actions: np.ndarray) -> Any:
        self._key, self._now, outcome = self._advance(self._key, self._now, actions)
        shown, outcome = jax.tree.map(np.asarray, (self._now.observation, outcome))
        last, *results, discount, info = outcome
        ended = np.flatnonzero(results[1] | results[2])
        finals = {i: jax.tree.map(lambda x, i=i: x[i], last) for i in ended}
        return shown, *results, {"final_obs": finals, **_info(discount), **info}


def _info(discount: Any) -> dict[str, Any]:
    return {} if discount is None else {DISCOUNT: discount}


def splitting(function: Callable[..., Any]) -> Callable[..., Any]:
    """Makes a function also return the next key, which would otherwise need its own program."""

    def split_and_call(key: jax.Array, *arguments: Any) -> Any:
        next_key, key = jax.random.split(key)
        return next_key, function(key, *arguments)

    return split_and_call


def _strongly_typed(nest: Any) -> Any:
    """Fixes each leaf's type, or a Python number in a state would compile the next step again."""
    return jax.tree.map(lambda x: jax.lax.convert_element_type(x, jnp.result_type(x)), nest)


def key_on_cpu(seed: int) -> jax.Array:
    """A key on the CPU. Computation follows it, so Python's steps never touch an accelerator."""
    return jax.device_put(np.array([0, seed], np.uint32), host_cpu())
