"""The kinds of environment that qfleet takes: a table, and an adapter module for each row.

To add a kind, write a module here with the functions of `Adapter` that it needs, and add a row to
`KINDS`. A row's tests are cheap, and its module is imported only once one of them has passed, so no
run or worker process loads a library that its environment does not use.
"""

import functools
import importlib
import importlib.util
import sys
from collections.abc import Callable
from typing import Any, NamedTuple, cast

# Not `import gymnasium`: in this package, that name becomes the adapter module.
from gymnasium import Env as SingleEnv
from gymnasium import registry as gymnasium_registry
from gymnasium.vector import VectorEnv

from qfleet.config import references
from qfleet.config.settings import Config, is_atari
from qfleet.envs.adapters.interface import (
    Adapter,
    AdapterOptions,
    Env,
    Maker,
    import_without_drawing,
    old_gym_error,
)
from qfleet.errors import InputError, by_caller


class Kind(NamedTuple):
    """One kind of environment: how to recognise it, and which module adapts it."""

    name: str  # As a message lists it.
    module: str  # In this package.
    has_object: Callable[[Any], bool]  # Whether what a callable returned is of this kind.
    has_id: Callable[[str, Config], bool] | None = None  # Whether the text in `env` may be its id.
    has_turns: bool = False  # Whether one seat of it can be played.

    @property
    def adapter(self) -> Adapter:
        return cast(Adapter, importlib.import_module(f"{__name__}.{self.module}"))


def _is_instance(module: str, name: str, env: Any) -> bool:
    """Imports nothing: a class whose module was never imported has no instances."""
    return isinstance(env, getattr(sys.modules.get(module), name, ()))


def _is_gymnasium(env: Any) -> bool:
    return isinstance(env, SingleEnv | VectorEnv)


def _is_gymnax(env: Any) -> bool:
    if isinstance(env, tuple) and len(env) == 2:  # With its parameters, as `gymnax.make` gives it.
        env = env[0]
    return hasattr(env, "step_env") and not _is_gymnasium(env)


def _is_envpool(env: Any) -> bool:
    if not isinstance(env, VectorEnv):
        return False
    return hasattr(env.unwrapped, "async_reset") or getattr(env.unwrapped, "is_async", False)


def _is_atari_vector(env: Any) -> bool:
    if not isinstance(env, VectorEnv):
        return False
    return any(kind.__module__ == "ale_py.vector_env" for kind in type(env.unwrapped).__mro__)


def _is_pettingzoo(env: Any) -> bool:
    return hasattr(env, "possible_agents") or hasattr(type(env), "max_num_agents")


def _is_dm_env(env: Any) -> bool:
    return hasattr(env, "observation_spec") and hasattr(env, "action_spec")


def _is_gymnax_id(env: str, config: Config) -> bool:
    """Where Gymnasium has the same id, gymnax's version is meant only by `launch=compiled`."""
    if ":" in env:
        return False
    if config.launch == "compiled":
        return True
    if "/" in env or env in gymnasium_registry or not importlib.util.find_spec("gymnax"):
        return False
    return env in import_without_drawing("gymnax", "compiled").registered_envs


def _is_id_in(library: str, env: str, config: Config) -> bool:
    """Whether `env` is `library:id`, and not `module:callable` with that library as the module."""
    prefix, _, name = env.partition(":")
    if prefix != library or not name:
        return False
    member = getattr(references.import_module(library), name.partition(".")[0], None)
    # Once pgx has made a game, it has a module by that name, which is no callable.
    return member is None or not ("." in name or callable(member))


# The first row that matches is taken, so Gymnasium comes after those that are built on it.
KINDS = (
    Kind("gymnax", "gymnax", _is_gymnax, _is_gymnax_id),
    Kind("EnvPool", "envpool", _is_envpool, functools.partial(_is_id_in, "envpool")),
    Kind(
        "pgx",
        "pgx",
        functools.partial(_is_instance, "pgx", "Env"),
        functools.partial(_is_id_in, "pgx"),
        has_turns=True,
    ),
    Kind(
        "Jumanji",
        "jumanji",
        functools.partial(_is_instance, "jumanji", "Environment"),
        functools.partial(_is_id_in, "jumanji"),
    ),
    Kind("ale-py", "atari", _is_atari_vector, lambda env, config: is_atari(env)),
    Kind("Gymnasium", "gymnasium", _is_gymnasium, lambda env, config: True),
    Kind("PettingZoo", "pettingzoo", _is_pettingzoo, has_turns=True),
    Kind("dm-env", "dm", _is_dm_env),
)


def find_maker(config: Config) -> Maker:
    """What the setting `env` names: an id of some kind, or else the user's callable."""
    env = config.env
    if env == references.GIVEN_IN_PYTHON:
        how = by_caller(command="--env module:callable", python="env=make_env")
        raise InputError(
            "This run's environment was a Python callable that a config file cannot name. "
            f"Give it again, as in {how}."
        )
    if isinstance(env, str):
        kind = next(kind for kind in KINDS if kind.has_id and kind.has_id(env, config))
        if maker := kind.adapter.find(env, config):
            return maker
    return Maker(references.resolve(env, "env"), is_users=True)


def adapt(env: Any, options: AdapterOptions) -> Env:
    """What a maker returned, behind Gymnasium's interface."""
    for kind in KINDS:
        if kind.has_object(env):
            return kind.adapter.adapt(env, options)
    raise _unknown_kind_error(env)


def as_turns(env: Any) -> Any:
    """What a maker returned, behind PettingZoo's AEC interface, so that one seat can be played."""
    for kind in KINDS:
        if kind.has_turns and kind.has_object(env):
            return kind.adapter.as_turns(env)
    raise InputError("seat is for a game of turns, or another of PettingZoo. Leave it out.")


def is_jax(env: Env) -> bool:
    """Whether an adapted environment is a `JaxEnv`. It does not import JAX to find out."""
    return _is_instance(f"{__name__}.in_jax", "JaxEnv", env)


def is_simulation(env: Any) -> bool:
    return _is_instance("qfleet.envs.simulation", "SimulationEnv", getattr(env, "unwrapped", None))


def _unknown_kind_error(env: Any) -> InputError:
    name = type(env).__name__
    packages = {base.__module__.partition(".")[0] for base in type(env).__mro__}
    if "gym" in packages:
        return old_gym_error(f"env returned {name}, which is written for")
    if "stable_baselines3" in packages:
        return InputError(
            f"env returned {name}, a vector of Stable-Baselines3. Name the function that makes one "
            "environment instead. qfleet makes the copies, and normalises as VecNormalize would."
        )
    *others, last = sorted((kind.name for kind in KINDS), key=str.lower)
    return InputError(
        f"env returned {name}, not an environment of {', '.join(others)} or {last}. "
        "The simplest is a subclass of gymnasium.Env."
    )
