"""dm-env's environments behind Gymnasium's interface, and the reverse for the Acme-style agents."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import dm_env
import gymnasium
import numpy as np
from dm_env import specs
from gymnasium import spaces

from qfleet.envs.adapters.interface import AdapterOptions, Env
from qfleet.envs.arrays import MASK, KeyPath
from qfleet.envs.spec import DISCOUNT, field_name
from qfleet.errors import InputError


def adapt(env: dm_env.Environment, options: AdapterOptions) -> Env:
    return DmAsGymnasium(env)


class EnvironmentSpec(NamedTuple):
    """An environment's dm-env specs, with the fields of Acme's class of this name."""

    observations: Any
    actions: Any
    rewards: Any
    discounts: Any


def make_environment_spec(environment: Any) -> EnvironmentSpec:
    """The specs of a dm-env or Gymnasium environment."""
    env = as_dm_env(environment)
    return EnvironmentSpec(
        env.observation_spec(), env.action_spec(), env.reward_spec(), env.discount_spec()
    )


def as_dm_env(environment: Any) -> dm_env.Environment:
    return _GymnasiumAsDm(environment) if isinstance(environment, gymnasium.Env) else environment


def space_of(spec: Any) -> spaces.Space[Any]:
    """The Gymnasium space of a nest of dm-env specs."""
    if isinstance(spec, Mapping):
        return spaces.Dict({key: space_of(part) for key, part in spec.items()})
    if isinstance(spec, tuple | list):
        return spaces.Tuple([space_of(part) for part in spec])
    if isinstance(spec, specs.DiscreteArray):
        return spaces.Discrete(spec.num_values)
    if spec.dtype.kind not in "biuf":
        raise InputError(f"The spec {spec} is not numeric.")
    if isinstance(spec, specs.BoundedArray):
        low, high = (np.broadcast_to(edge, spec.shape) for edge in (spec.minimum, spec.maximum))
    elif spec.dtype.kind == "f":
        low, high = np.full(spec.shape, -np.inf), np.full(spec.shape, np.inf)
    else:
        limits = np.iinfo(np.uint8 if spec.dtype.kind == "b" else spec.dtype)
        low, high = np.full(spec.shape, limits.min), np.full(spec.shape, limits.max)
    return spaces.Box(low.astype(spec.dtype), high.astype(spec.dtype), spec.shape, spec.dtype)


def action_space_of(spec: Any) -> spaces.Space[Any]:
    """As `space_of`, but bounded integers are choices."""
    space = space_of(spec)
    if not isinstance(spec, specs.BoundedArray) or spec.dtype.kind not in "iu":
        return space
    low = np.broadcast_to(spec.minimum, spec.shape).astype(np.int64)
    sizes = spec.maximum - low + 1
    if spec.shape:
        return spaces.MultiDiscrete(sizes, start=low)
    return spaces.Discrete(int(sizes), start=int(low))


def nest_like(spec: Any, flat: dict[str, Any], path: KeyPath = ()) -> Any:
    """A flat observation in the containers of its dm-env spec, named tuples included."""
    if isinstance(spec, Mapping):
        return {key: nest_like(part, flat, (*path, key)) for key, part in spec.items()}
    if isinstance(spec, tuple | list):
        parts = [nest_like(part, flat, (*path, index)) for index, part in enumerate(spec)]
        return getattr(spec, "_make", type(spec))(parts)
    return flat[MASK if path == (MASK,) else field_name(path)]


class DmAsGymnasium(gymnasium.Env[Any, Any]):
    """A dm-env environment. Its discount, which may lie between 0 and 1, goes in the info."""

    ignores_reset_seed = True  # It has no other seed than its constructor's.

    def __init__(self, env: dm_env.Environment) -> None:
        self.adapted = env
        self.observation_space = space_of(env.observation_spec())
        self.action_space = action_space_of(env.action_spec())
        self._action_dtype = getattr(env.action_spec(), "dtype", None)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        return self.adapted.reset().observation, {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        if self._action_dtype is not None:  # A nest of actions has none.
            action = np.asarray(action, self._action_dtype)[()]
        step = self.adapted.step(action)
        terminated = step.last() and step.discount == 0
        return step.observation, step.reward, terminated, step.last(), {DISCOUNT: step.discount}

    def close(self) -> None:
        self.adapted.close()


class _GymnasiumAsDm(dm_env.Environment):
    def __init__(self, env: gymnasium.Env[Any, Any]) -> None:
        self._env = env

    def reset(self) -> dm_env.TimeStep:
        observation, info = self._env.reset()
        if MASK in info:
            raise InputError(
                f"A local agent never sees info[{MASK!r}], so it would take forbidden actions. "
                "With a wrapper, move the mask into a Dict observation, or drop it from the info."
            )
        return dm_env.restart(observation)

    def step(self, action: Any) -> dm_env.TimeStep:
        observation, reward, terminated, truncated, _ = self._env.step(action)
        if terminated:
            return dm_env.termination(reward, observation)
        return (dm_env.truncation if truncated else dm_env.transition)(reward, observation)

    def observation_spec(self) -> Any:
        return _spec_of(self._env.observation_space)

    def action_spec(self) -> Any:
        return _spec_of(self._env.action_space)


def _spec_of(space: Any) -> Any:
    if isinstance(space, spaces.Dict):
        return {key: _spec_of(part) for key, part in space.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(_spec_of(part) for part in space)
    if isinstance(space, spaces.Discrete):
        if space.start == 0:
            return specs.DiscreteArray(int(space.n), space.dtype)
        return specs.BoundedArray((), space.dtype, space.start, space.start + space.n - 1)
    if isinstance(space, spaces.MultiDiscrete):
        highest = space.start + space.nvec - 1
        return specs.BoundedArray(space.shape, space.dtype, space.start, highest)
    if isinstance(space, spaces.MultiBinary):
        return specs.BoundedArray(space.shape, space.dtype, 0, 1)
    if isinstance(space, spaces.Box):
        return specs.BoundedArray(space.shape, space.dtype, space.low, space.high)
    raise InputError(f"The space {space} has no dm-env spec.")
