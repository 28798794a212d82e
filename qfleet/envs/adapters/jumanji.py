"""Jumanji's environments."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import jumanji
import numpy as np
from gymnasium import spaces
from jumanji import wrappers
from jumanji.specs import jumanji_specs_to_gym_spaces

from qfleet.config.settings import Config
from qfleet.envs.adapters.in_jax import EnvState, JaxEnv, JaxStep
from qfleet.envs.adapters.interface import AdapterOptions, Env, Maker
from qfleet.errors import InputError, unknown_name

_MOST_CATEGORIES = 200


def find(env_id: str, config: Config) -> Maker:
    return Maker(functools.partial(_make, env_id.partition(":")[2]), is_trusted=True)


def adapt(env: Any, options: AdapterOptions) -> Env:
    return JumanjiEnv(env)


def _make(name: str, /, **keywords: Any) -> Any:
    if name not in jumanji.registered_environments():
        raise unknown_name("Jumanji environment", name, sorted(jumanji.registered_environments()))
    keywords.pop("render_mode", None)
    return jumanji.make(name, **keywords)


class JumanjiEnv(JaxEnv):
    """A Jumanji environment. Several agents share one action, and their rewards are summed."""

    def __init__(self, env: Any) -> None:
        if _resets_itself(env):
            raise InputError(
                "Jumanji's wrappers that reset or batch would hide the end of each episode. Give "
                "the environment without them."
            )
        super().__init__()
        self._env = env
        self.observation_space = _widened(jumanji_specs_to_gym_spaces(env.observation_spec))
        self.action_space = jumanji_specs_to_gym_spaces(env.action_spec)

    def _reset(self, key: jax.Array) -> EnvState:
        state, timestep = self._env.reset(key)
        return EnvState(_as_dicts(timestep.observation, self.observation_space), state)

    def _step(self, key: jax.Array, state: Any, action: jax.Array) -> tuple[Any, JaxStep]:
        state, timestep = self._env.step(state, action)
        observation = _as_dicts(timestep.observation, self.observation_space)
        is_last, goes_on = timestep.last(), jnp.any(timestep.discount != 0)
        reward = jnp.sum(timestep.reward)
        ends = is_last & ~goes_on, is_last & goes_on
        return state, JaxStep(observation, reward, *ends, info=timestep.extras or {})


def _widened(space: spaces.Space[Any]) -> spaces.Space[Any]:
    """Adds the -1 for "none yet" and the n at a time limit. Long ranges become plain counters."""
    if isinstance(space, spaces.Dict):
        return spaces.Dict({name: _widened(part) for name, part in space.items()})
    if not isinstance(space, spaces.Discrete):
        return space
    if space.n > _MOST_CATEGORIES:
        return spaces.Box(-1, int(space.n), (), np.int32)
    return spaces.Discrete(space.n + 2, start=-1)


def _as_dicts(observation: Any, space: spaces.Space[Any]) -> Any:
    if not isinstance(space, spaces.Dict):
        return observation
    return {name: _as_dicts(getattr(observation, name), part) for name, part in space.items()}


def _resets_itself(env: Any) -> bool:
    kinds = wrappers.AutoResetWrapper, wrappers.VmapWrapper, wrappers.VmapAutoResetWrapper
    is_wrapper = isinstance(env, wrappers.Wrapper)
    return is_wrapper and (isinstance(env, kinds) or _resets_itself(env._env))
