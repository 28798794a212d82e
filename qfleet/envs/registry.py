"""Finds what the `env` setting names."""

import functools
import re
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import gymnasium
from gymnasium.envs.registration import EnvSpec
from gymnasium.vector import VectorEnv

from qfleet.config import references
from qfleet.config.declare import declarations
from qfleet.config.games import GameSettings, is_atari
from qfleet.config.settings import Config
from qfleet.envs.atari import AtariGame, AtariGames
from qfleet.envs.envpool import Pool, PoolOfOne
from qfleet.envs.in_jax import ids
from qfleet.errors import InputError, import_extra, unknown_name


class Makers(NamedTuple):
    """Both take the user's keywords."""

    single: Callable[..., Any]
    vector: Callable[..., VectorEnv | None] | None = None  # The native form; takes a count first.
    is_users: bool = False
    is_trusted: bool = False  # Its copies are known to be independent.
    has_masks_in_info: bool = False  # In its native form too.


def refuse_old_gym(cause: str) -> InputError:
    return InputError(
        f"{cause} the old gym package, and qfleet takes Gymnasium. Port it, which may only need "
        "`import gymnasium as gym`. Or install shimmy, and name a function that wraps it in "
        "GymV26CompatibilityV0, or in GymV21CompatibilityV0 if its step returns four values."
    )


def find(config: Config) -> Makers:
    env = config.env
    if env == references.GIVEN_IN_PYTHON:
        raise InputError(
            "This run's environment was a Python callable that a config file cannot name. "
            "Give it again: env=make_env in Python, or --env module:callable."
        )
    if isinstance(env, str) and _is_gymnax(env, config.launch):
        return Makers(functools.partial(ids.make_gymnax, env, config.sticky_actions))
    threads = 0 if config.launch == "local" else 1
    if isinstance(env, str) and (makers := _of_a_library(env, threads)):
        return makers
    # The registration itself is kept, since another process's registry may lack the user's ids.
    registered = _registration_of(env) if isinstance(env, str) else None
    if not registered:
        return Makers(references.resolve(env, "env"), is_users=True)
    if is_atari(env):
        game = registered.kwargs["game"]
        # Makers go to other processes, and the whole config may hold objects that cannot.
        rules = GameSettings(**{name: getattr(config, name) for name in declarations(GameSettings)})
        many = functools.partial(_atari_games, game, rules, threads)
        return Makers(functools.partial(AtariGame, game, rules), many, is_trusted=True)
    if registered.entry_point is None:
        count, mode = config.envs_per_actor, "vector_entry_point"
        return Makers(functools.partial(gymnasium.make_vec, registered, count, mode))
    single = functools.partial(gymnasium.make, registered, disable_env_checker=True)
    if registered.namespace == "MinAtar" and config.sticky_actions is not None:
        if "sticky_action_prob" in config.env_kwargs:
            raise InputError("sticky_actions and env_kwargs' sticky_action_prob clash. Give one.")
        single = functools.partial(single, sticky_action_prob=config.sticky_actions)
    # Gymnasium's vectors for phys2d drop a step of every other copy whenever one resets.
    is_sound = not registered.additional_wrappers and registered.namespace != "phys2d"
    vector = (
        functools.partial(_native, registered)
        if registered.vector_entry_point and is_sound
        else None
    )
    is_trusted = str(registered.entry_point).startswith(("gymnasium.", "minatar."))
    return Makers(single, vector, is_trusted=is_trusted)


def _of_a_library(env: str, threads: int) -> Makers | None:
    """For `library:id`, where the library keeps its own register."""
    library, _, name = env.partition(":")
    singles: dict[str, Any] = {
        "envpool": PoolOfOne,
        "jumanji": ids.make_jumanji,
        "pgx": ids.make_pgx,
    }
    if library not in singles or not name:
        return None
    # Once pgx has made a game, it has a module by that name.
    found = getattr(references.import_module(library), name.partition(".")[0], None)
    if found is not None and ("." in name or callable(found)):  # module:callable
        return None
    vector = functools.partial(Pool, name, threads) if library == "envpool" else None
    single = functools.partial(singles[library], name)
    return Makers(single, vector, is_trusted=True, has_masks_in_info=library == "envpool")


def _is_gymnax(env: str, launch: str) -> bool:
    """Where both have an id, the launcher decides."""
    if ":" in env or launch == "compiled":
        return ":" not in env
    return "/" not in env and env not in gymnasium.registry and env in ids.gymnax_ids()


def _registration_of(env: str) -> EnvSpec | None:
    """What Gymnasium has registered as `env`, or None if it is module:callable."""
    if is_atari(env):
        import_extra("ale_py", "atari")
        env = env.removeprefix("ale_py:")
    if env.startswith("MinAtar/") and "MinAtar/Breakout-v0" not in gymnasium.registry:
        ids.import_without_drawing("minatar.gym", "minatar").register_envs()
    module_name, colon, name = env.rpartition(":")
    if colon:  # Gymnasium's own `module:Id-v0` form imports the module to register the id.
        module = references.import_module(module_name)
        if hasattr(module, name):
            return None
        _refuse_id_of_old_gym(name)
        return gymnasium.registry.get(name)
    if env not in gymnasium.registry:
        if old := re.fullmatch(r"(\w+)(NoFrameskip|Deterministic)-v\d", env):
            raise InputError(f"For {env}, use ALE/{old[1]}-v5 with sticky_actions=0.")
        _refuse_id_of_old_gym(env)
        family = [name for name in gymnasium.registry if name.split("-v")[0] == env.split("-v")[0]]
        error = unknown_name("environment", env, family[-1:] or gymnasium.registry, "Check the id.")
        raise InputError(f"{error} If a module registers it, give env as module:{env}.")
    return gymnasium.registry[env]


def _refuse_id_of_old_gym(name: str) -> None:
    register = getattr(sys.modules.get("gym.envs"), "registry", {})
    if name not in gymnasium.registry and name in getattr(register, "env_specs", register):
        raise refuse_old_gym(f"{name} is registered with")


def _atari_games(
    game: str, rules: GameSettings, threads: int, count: int, /, **keywords: Any
) -> Any:
    keywords.pop("render_mode", None)  # Only a single game is ever filmed.
    return AtariGames(game, rules, count, threads, **keywords)


def _native(registered: EnvSpec, count: int, /, **keywords: Any) -> VectorEnv | None:
    if keywords.get("max_episode_steps", 1) in (-1, None):  # Only `make` knows what these mean.
        return None
    try:
        return gymnasium.make_vec(registered, count, "vector_entry_point", **keywords)
    except TypeError:  # The vector form takes fewer keywords than the single one.
        return None
