"""Makes environments from the `env` setting."""

import contextlib
import dataclasses
import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any

import gymnasium
from gymnasium.vector import VectorEnv

from qfleet.envs import registry
from qfleet.envs.arrays import SpecError
from qfleet.envs.batched import BatchedEnv, GymnasiumVectorEnvs, SyncEnvs
from qfleet.envs.dm import DmAsGymnasium
from qfleet.envs.spaces import actions_of, make_spec
from qfleet.envs.spec import Spec
from qfleet.envs.subprocesses import SubprocessEnvs
from qfleet.envs.team import Team
from qfleet.envs.worker_link import Limits
from qfleet.envs.workers import WorkerEnvs
from qfleet.errors import InputError
from qfleet.seeds import derive_seed
from qfleet.settings.config import Config
from qfleet.settings.stored import restored_keywords


class EnvSource:
    """A Gymnasium id or a callable, with its keywords."""

    def __init__(self, config: Config) -> None:
        self._makers = registry.find(config)
        self._kwargs = restored_keywords(config.env_kwargs)
        self.fixed_count: int | None = None  # Of a vector that the callable returns.
        self.is_jax = False
        at_once = 1 if config.launch == "local" else config.actors
        self._limits = Limits(config.step_timeout, config.max_restarts, at_once)

    @property
    def is_single(self) -> bool:
        """Whether each copy is made and stepped apart, so that `vectorization` has a say."""
        return not (self.fixed_count or self.is_jax)

    def make(self, seed: int, **extra: Any) -> Any:
        """One Gymnasium environment, or the vector environment that the callable returns."""
        kwargs = self._kwargs | extra
        if self._makers.is_users:
            signature = _signature(self._makers.single)
            if signature and "seed" in signature.parameters:  # dm-env has no other way to seed.
                # One JAX environment serves every copy and every seed, which differ by their keys.
                kwargs = {"seed": 0 if self.is_jax else seed} | kwargs
        try:
            env = self._makers.single(**kwargs)
        except gymnasium.error.DependencyNotInstalled as error:
            raise InputError(f"The environment needs another package. {_remedy(error)}") from None
        except TypeError as error:
            blamed = [key for key in kwargs if f"unexpected keyword argument '{key}'" in str(error)]
            if blamed:
                raise InputError(f"The environment takes no keyword {blamed[0]!r}.") from None
            raise
        if isinstance(env, gymnasium.Env | VectorEnv):
            return env
        parts = env if isinstance(env, tuple) and len(env) == 2 else (env,)  # With its parameters.
        if hasattr(parts[0], "step_env"):
            from qfleet.envs.jax_env import JaxEnv

            return JaxEnv(*parts)
        if hasattr(env, "possible_agents") or hasattr(type(env), "max_num_agents"):
            return Team(env)
        if hasattr(env, "observation_spec") and hasattr(env, "action_spec"):
            return DmAsGymnasium(env)
        raise InputError(
            f"env returned {type(env).__name__}, not a Gymnasium, dm-env, PettingZoo or gymnax "
            "environment."
        )

    def inspect(self, **choosing: Any) -> Spec:
        """Makes one environment, and sets the two attributes. `choosing` is for `actions_of`."""
        with contextlib.closing(self.make(0)) as env:
            is_vector = isinstance(env, VectorEnv)
            prefix = "single_" if is_vector else "member_" if isinstance(env, Team) else ""
            action_space = getattr(env, f"{prefix}action_space")
            actions_of(action_space, **choosing)  # Refuses a space before anything is stepped.
            first = env.reset(seed=0)
            if not (isinstance(first, tuple) and len(first) == 2 and isinstance(first[1], dict)):
                raise InputError("The environment's reset must return (observation, info).")
            observation_space = getattr(env, f"{prefix}observation_space")
            spec = make_spec(observation_space, action_space, first[1], **choosing)
            spec = dataclasses.replace(spec, agents=env.agents if isinstance(env, Team) else ())
            try:
                spec.flatten(*first) if is_vector else spec.stack([first[0]], [first[1]])
            except SpecError as error:
                raise InputError(f"The environment breaks its spec at reset: {error}") from None
            self.fixed_count = env.num_envs if is_vector else None
            self.is_jax = _is_jax(env)
            return spec

    def make_batched(self, spec: Spec, count: int, vectorization: str, seed: int) -> BatchedEnv:
        """`count` environments, unless the callable returns a vector of its own size."""
        if vectorization == "workers" and self.is_single:
            return WorkerEnvs(self.make, spec, count, seed, self._limits)
        make_native = self._makers.vector if vectorization == "auto" else None
        if make_native and (native := make_native(count, **self._kwargs)):
            return GymnasiumVectorEnvs(native, spec)
        seeds = [derive_seed(seed, "make", index) for index in range(count)]
        first = self.make(seeds[0])
        if isinstance(first, VectorEnv):
            return GymnasiumVectorEnvs(first, spec)
        if _is_jax(first):
            from qfleet.envs.jax_env import JaxEnvs

            return GymnasiumVectorEnvs(JaxEnvs(first, count), spec)
        if vectorization != "subprocess":
            return SyncEnvs([first, *map(self.make, seeds[1:])], spec)
        first.close()
        return SubprocessEnvs([functools.partial(self.make, seed) for seed in seeds], spec)


def _is_jax(env: Any) -> bool:
    """Without importing JAX, which would triple a worker's start and memory."""
    module = sys.modules.get("qfleet.envs.jax_env")
    return module is not None and isinstance(env, module.JaxEnv)


def _signature(function: Callable[..., Any]) -> inspect.Signature | None:
    try:
        return inspect.signature(function)
    except ValueError:  # Compiled callables may have none.
        return None


def _remedy(error: Exception) -> str:
    is_box2d = "Box2D" in str(error)
    return 'Install it with: pip install "gymnasium[box2d]"' if is_box2d else str(error)
