"""Makes environments from the `env` setting."""

import contextlib
import dataclasses
import functools
import inspect
import os
import signal
import threading
import time
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import gymnasium
from gymnasium.envs.registration import EnvSpec
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, VectorEnv

from qfleet.envs.batched import BatchedEnv, GymnasiumVectorEnvs, SyncEnvs, numbers
from qfleet.envs.dm import DmAsGymnasium
from qfleet.envs.spaces import actions_of, make_spec
from qfleet.envs.spec import Spec, SpecError
from qfleet.envs.team import Team
from qfleet.errors import InputError, unknown_name
from qfleet.seeds import derive_seed
from qfleet.settings import references
from qfleet.settings.files import restored_keywords


class EnvSource:
    """A Gymnasium id or a callable, with its keywords."""

    def __init__(self, env: Any, kwargs: Mapping[str, Any]) -> None:
        if env == references.GIVEN_IN_PYTHON:
            raise InputError(
                "This run's environment was a Python callable that a config file cannot name. "
                "Give it again: env=make_env in Python, or --env module:callable."
            )
        self._kwargs = restored_keywords(kwargs)
        # The registration itself, since another process's registry may lack the user's ids.
        self._registration = _registration_of(env) if isinstance(env, str) else None
        self._factory: Callable[..., Any] = (
            functools.partial(gymnasium.make, self._registration, disable_env_checker=True)
            if self._registration
            else references.resolve(env, "env")
        )

    def make(self, seed: int, **extra: Any) -> Any:
        """One Gymnasium environment, or the vector environment that the callable returns."""
        kwargs = self._kwargs | extra
        if not self._registration:
            signature = _signature(self._factory)
            if signature and "seed" in signature.parameters:  # dm-env has no other way to seed.
                kwargs = {"seed": seed} | kwargs
        try:
            env = self._factory(**kwargs)
        except gymnasium.error.DependencyNotInstalled as error:
            raise InputError(f"The environment needs another package. {_remedy(error)}") from None
        except TypeError as error:
            blamed = [key for key in kwargs if f"unexpected keyword argument '{key}'" in str(error)]
            if blamed:
                raise InputError(f"The environment takes no keyword {blamed[0]!r}.") from None
            raise
        if isinstance(env, gymnasium.Env | VectorEnv):
            return env
        if hasattr(env, "possible_agents"):
            return Team(env)
        if hasattr(env, "observation_spec") and hasattr(env, "action_spec"):
            return DmAsGymnasium(env)
        raise InputError(
            f"env returned {type(env).__name__}, not a Gymnasium, dm-env or PettingZoo environment."
        )

    def inspect(self, **choosing: Any) -> tuple[Spec, int | None]:
        """The spec, and the number of environments if the callable fixes it.

        `choosing` is for `actions_of`.
        """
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
            return spec, env.num_envs if is_vector else None

    def make_batched(self, spec: Spec, count: int, vectorization: str, seed: int) -> BatchedEnv:
        """`count` environments, unless the callable returns a vector of its own size."""
        if vectorization == "auto" and (native := self._native(count)):
            return GymnasiumVectorEnvs(native, spec)
        seeds = [derive_seed(seed, "make", index) for index in range(count)]
        first = self.make(seeds[0])
        if isinstance(first, VectorEnv):
            return GymnasiumVectorEnvs(first, spec)
        if vectorization != "subprocess":
            return SyncEnvs([first, *map(self.make, seeds[1:])], spec)
        first.close()
        makers = [functools.partial(_Checked, self, spec, seed, os.getpid()) for seed in seeds]
        with warnings.catch_warnings():
            # JAX warns of any fork, but these children only step environments.
            warnings.filterwarnings("ignore", message=".*fork.*")
            vector = AsyncVectorEnv(makers, autoreset_mode=AutoresetMode.NEXT_STEP)
        return GymnasiumVectorEnvs(vector, spec)

    def _native(self, count: int) -> VectorEnv | None:
        registered = self._registration
        if not registered or not registered.vector_entry_point or registered.additional_wrappers:
            return None
        try:
            return gymnasium.make_vec(registered, count, "vector_entry_point", **self._kwargs)
        except TypeError:  # The vector form takes fewer keywords than the single one.
            return None


class _Checked(gymnasium.Wrapper[Any, Any, Any, Any]):
    """Checks steps inside a subprocess, before shared memory hides which field was wrong."""

    def __init__(self, source: EnvSource, spec: Spec, seed: int, run_pid: int) -> None:
        if os.getpid() != run_pid:  # Gymnasium also makes one in the parent, for its spaces.
            # Ctrl-C reaches the whole process group; the parent decides when this child ends.
            signal.signal(signal.SIGINT, signal.SIG_IGN)
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            threading.Thread(target=_exit_with_parent, args=[os.getppid()], daemon=True).start()
        super().__init__(source.make(seed))
        self._checks = spec

    def step(self, action: Any) -> Any:
        result = self.env.step(action)
        self._checks.stack([result[0]], [result[4]])
        numbers([result[1]], "reward")
        return result


def _registration_of(env: str) -> EnvSpec | None:
    """What Gymnasium has registered as `env`, or None if it is module:callable."""
    module_name, colon, name = env.rpartition(":")
    if colon:  # Gymnasium's own `module:Id-v0` form imports the module to register the id.
        module = references.import_module(module_name)
        return None if hasattr(module, name) else gymnasium.registry.get(name)
    if env not in gymnasium.registry:
        family = [name for name in gymnasium.registry if name.split("-v")[0] == env.split("-v")[0]]
        error = unknown_name("environment", env, family[-1:] or gymnasium.registry, "Check the id.")
        raise InputError(f"{error} If a module registers it, give env as module:{env}.")
    return gymnasium.registry[env]


def _exit_with_parent(parent: int) -> None:
    """A stuck simulator would otherwise outlive a killed run, and hold its directory's lock."""
    while os.getppid() == parent:
        time.sleep(0.2)
    os._exit(1)


def _signature(function: Callable[..., Any]) -> inspect.Signature | None:
    try:
        return inspect.signature(function)
    except ValueError:  # Compiled callables may have none.
        return None


def _remedy(error: Exception) -> str:
    is_box2d = "Box2D" in str(error)
    return 'Install it with: pip install "gymnasium[box2d]"' if is_box2d else str(error)
